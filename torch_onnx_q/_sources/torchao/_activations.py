"""These functions choose scales and quantize a layer's input as torchao does."""

import dataclasses
import enum
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import is_always_one
from torch_onnx_q._ops._elements import Int
from torch_onnx_q._recording._ranges import choose_affine, choose_symmetric
from torch_onnx_q._recording._values import to_codes
from torch_onnx_q._sources._small_floats import rounded_to_16_bits


@dataclasses.dataclass(frozen=True)
class ActivationRecipe:
    mapping: str
    per_token: bool
    low: int = -128
    high: int = 127
    eps: float | None = None
    scale: float | None = None  # Set, with the zero point, if they were calibrated.
    zero_point: int = 0
    scale_type: torch.dtype | None = None  # A 16-bit type that a scale and its reciprocal are rounded to.

    def round_trip(self, x: Tensor) -> Tensor:
        """Quantize and dequantize `x`. Later passes join that with the weight into an integer matmul."""
        if self.scale is not None:
            codes = to_codes(x, self.scale, self.zero_point, self.low, self.high, torch.int8)
            return _ops.dequantize(codes, self.scale, self.zero_point)
        block = [*[1] * (x.dim() - 1), x.shape[-1]] if self.per_token else x.shape
        scale, chosen = choose(x, self.mapping, block, self.low, self.high, self.eps)
        zero_point = chosen.to(torch.int8) if self.mapping == "ASYMMETRIC" else None
        divisor = scale
        if self.scale_type is not None:
            scale = rounded_to_16_bits(scale, self.scale_type)
            divisor = rounded_to_16_bits(scale.reciprocal(), self.scale_type).reciprocal()
        codes = _ops.quantize_blocks(x, divisor, zero_point, self.low, self.high, torch.int8)
        return _ops.dequantize_blocks(codes, scale, zero_point, None)


_INTEGERS = {
    getattr(torch, element.name): element
    for bits in (*range(1, 9), 16, 32)
    for element in (Int(bits, signed=True), Int(bits, signed=False))
}


def code_limits(dtype: torch.dtype | enum.Enum, low: int | None = None, high: int | None = None) -> tuple[int, int]:
    """Return the given limits, or those of `torch.int4` and its kin, or of torchao's enum, whose value is a width."""
    element = Int(dtype.value, signed=True) if isinstance(dtype, enum.Enum) else _INTEGERS[dtype]
    lowest = -(2 ** (element.bits - 1)) if element.signed else 0
    return lowest if low is None else low, lowest + 2**element.bits - 1 if high is None else high


def block_counts(x: Tensor, block: Sequence[int]) -> list[int]:
    def count(size: int, step: int) -> int:
        if is_always_one(step):
            return size
        return 1 if statically_known_true(size == step) else size // step

    return list(map(count, x.shape, block))


def _block_ranges(x: Tensor, block: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the smallest and largest value of each block, with the rank of `x`."""
    counts = block_counts(x, block)
    whole = [axis for axis, count in enumerate(counts) if is_always_one(count)]
    if all(axis in whole or statically_known_true(step == 1) for axis, step in enumerate(block)):
        return (x.amin(whole, keepdim=True), x.amax(whole, keepdim=True)) if whole else (x, x)
    split, inner = x.reshape([n for pair in zip(counts, block) for n in pair]), list(range(1, 2 * x.dim(), 2))
    return split.amin(inner), split.amax(inner)


def choose(
    x: Tensor, mapping: str, block: Sequence[int], low: int, high: int, eps: float | None
) -> tuple[Tensor, Tensor]:
    eps = torch.finfo(x.dtype).smallest_normal if eps is None else eps
    smallest, largest = _block_ranges(x, block)
    if mapping == "ASYMMETRIC":
        return choose_affine(smallest, largest, low, high, eps)
    if mapping == "SYMMETRIC":
        scale = choose_symmetric(smallest, largest, low, high, eps)
    else:
        scale = torch.maximum(smallest / float(low), largest / float(high)).clamp(min=eps)
    return scale, torch.scalar_tensor(int((low + high + 1) / 2))
