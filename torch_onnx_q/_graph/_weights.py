"""A quantized weight, whichever flow it came from, and how to find one in a graph."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import arguments, calls, module_path
from torch_onnx_q._graph._program import Program

aten = torch.ops.aten
CONVOLUTIONS = (
    *(aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
)


@dataclasses.dataclass(frozen=True)
class Weight:
    """The values `(codes - zero_point) * scale + offset`. Parameters have the rank of `codes`, one per block."""

    name: str
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    offset: Tensor | None = None

    @classmethod
    def of(cls, name: str, codes: Tensor, scale: Any, zero_point: Any = None, offset: Any = None) -> Weight:
        """Give parameters the rank of `codes` and compact types, and drop those that are all zero."""

        def shaped(parameter: Any) -> Tensor:
            tensor = torch.as_tensor(parameter).detach()
            tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
            return tensor.reshape([1] * codes.dim()) if tensor.numel() == 1 else tensor

        zero_point, offset = (None if p is None or not shaped(p).any() else shaped(p) for p in (zero_point, offset))
        if not shaped(scale).isfinite().all():
            raise Unsupported(f"'{name}' has a scale that is not finite. Calibrate on finite data and quantize again.")
        if zero_point is not None and torch.equal(zero_point.to(codes.dtype).to(zero_point.dtype), zero_point):
            zero_point = zero_point.to(codes.dtype)
        return cls(name, codes.detach(), shaped(scale), zero_point, offset)

    @classmethod
    def from_quantized(cls, name: str, tensor: Tensor) -> Weight:
        if tensor.qscheme() == torch.per_tensor_affine:
            scale, zero_point = torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point())
        else:
            shape = along(tensor.q_per_channel_axis(), tensor.dim())
            scale = tensor.q_per_channel_scales().reshape(shape)
            zero_point = tensor.q_per_channel_zero_points().reshape(shape)
        if tensor.dtype in (torch.quint4x2, torch.quint2x4):
            bits = 4 if tensor.dtype == torch.quint4x2 else 2
            codes = _ops.unpack(tensor.int_repr().flatten(), bits, tensor.numel(), torch.uint8).reshape(tensor.shape)
        else:
            codes = tensor.int_repr()
        return cls.of(name, codes.contiguous(), scale, zero_point)

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.scale, self.zero_point, self.offset

    def map(self, function: Callable[[Tensor], Tensor]) -> Weight:
        tensors = (None if tensor is None else function(tensor) for tensor in (self.codes, *self.parameters))
        return Weight(self.name, *tensors)  # type: ignore[arg-type]

    def permute(self, order: Sequence[int]) -> Weight:
        return self.map(lambda tensor: tensor.permute(tuple(order)))

    def fits_integer_kernels(self, axis: int = 0) -> bool:
        """8-bit codes, with one scale and one integer zero point per slice along `axis`, or for all."""
        return (
            self.codes.dtype in (torch.int8, torch.uint8)
            and self.offset is None
            and (self.zero_point is None or self.zero_point.dtype == self.codes.dtype)
            and all(p is None or p.numel() == p.shape[axis] for p in self.parameters)
            and self.scale.shape[axis] in (1, self.codes.shape[axis])
        )

    def vectors(self) -> tuple[Tensor, Tensor | None]:
        """Scale and zero point as scalars or as vectors, the form that ONNX's integer operators take."""
        if self.zero_point is None:
            return self.scale.float().squeeze(), None
        scale, zero_point = torch.broadcast_tensors(self.scale.float(), self.zero_point)
        return scale.squeeze().contiguous(), zero_point.squeeze().contiguous()

    def part(self, suffix: str) -> str:
        return f"{self.name}_{suffix}"

    @property
    def bias_name(self) -> str:
        return bias_name(self.name)

    def stored_by(self, store: Callable[[Tensor, str], Any]) -> list[Any]:
        """The arguments of `dequantize_blocks`."""
        named = zip(self.parameters, map(self.part, ("scale", "zero_point", "offset")))
        return [store(self.codes, self.name), *(None if p is None else store(p, name) for p, name in named)]

    def stored_as_vectors(self, store: Callable[[Tensor, str], Any]) -> list[Any]:
        scale, zero_point = self.vectors()
        zeros = None if zero_point is None else store(zero_point, self.part("zero_point"))
        return [store(self.codes, self.name), store(scale, self.part("scale")), zeros]


def along(axis: int, rank: int) -> list[int]:
    """The shape that lays a vector along one axis."""
    return [-1 if index == axis % rank else 1 for index in range(rank)]


def qualified(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def bias_name(weight_name: str) -> str:
    head, found, tail = weight_name.rpartition("weight")
    return f"{head}bias{tail}" if found else f"{weight_name}_bias"


def narrowest_bits(codes: Tensor) -> int:
    """2 or 4 if all codes fit in that many bits, otherwise the width of their type."""
    if codes.dtype in (torch.int8, torch.uint8) and codes.numel():
        low, high = map(int, torch.aminmax(codes))
        for bits in (2, 4):
            lowest = -(2 ** (bits - 1)) if codes.dtype == torch.int8 else 0
            if lowest <= low and high < lowest + 2**bits:
                return bits
    return 8 * codes.element_size()


def find_weight(program: Program, node: Any, user: torch.fx.Node) -> Weight | None:
    """The quantized constant that `node` dequantizes, through any transposes."""
    if calls(node, aten.t.default, aten.permute.default, aten.transpose.int):
        weight = find_weight(program, node.args[0], user)
        return weight and weight.map(lambda tensor: node.target(tensor, *node.args[1:]))
    if not calls(node, _ops.dequantize, _ops.dequantize_blocks):
        return None
    parts = arguments(node)
    values: list[Any] = [program.value(part) if isinstance(part, torch.fx.Node) else part for part in parts]
    if any(value is None and part is not None for value, part in zip(values, parts)):
        return None
    name = program.name(parts[0])
    if re.search(
        r"_frozen_param|constant|lifted_tensor", name
    ):  # PT2E numbers its weights, and frozen archives leave them unnamed.
        name = qualified(module_path(user), "weight")
    return Weight.of(name, *values)


def is_transposed(layer: torch.fx.Node) -> bool:
    """Whether a call is a transposed convolution, whose weight has its outputs along axis 1."""
    return "transpose" in str(layer.target) or (layer.target is aten.convolution.default and bool(layer.args[6]))
