"""This module describes a quantized weight, whichever library it came from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import bits_of, pack
from torch_onnx_q._ops._elements import Element, Int, element_of, packed_form
from torch_onnx_q._text._paths import bias_name

Stored = TypeVar("Stored")  # A traced tensor during capture, and a node in a pass.


@dataclasses.dataclass(frozen=True)
class Weight:
    """A `Weight` stands for the values `(element(code) - zero_point) * scale + offset`.

    Each parameter has the rank of the codes, and along each axis one value per block, or one for all.
    """

    name: str
    stored: Tensor  # The codes. With `packed_width`, several share a byte as `pack` lays them out.
    element: Element  # An `Int` of any width, a `Float` such as e4m3, or a `LookupTable` such as NF4.
    block: tuple[int, ...]  # The codes that share parameters. The last block of an axis may be short.
    scale: Tensor | Weight  # A Weight, if the scales are quantized too.
    zero_point: Tensor | None = None
    offset: Tensor | Weight | None = None
    order: Tensor | None = None  # The block of each column, where blocks are not runs of columns.
    packed_width: int | None = None  # The codes in a row.
    reshaped_to: tuple[int, ...] | None = None  # The shape of the values, where blocks run across their rows.

    @classmethod
    def of(
        cls,
        name: str,
        codes: Tensor,
        scale: Tensor | float,
        zero_point: Tensor | float | None = None,
        offset: Tensor | float | None = None,
    ) -> Weight:
        """Return an affine weight in even blocks. Parameters get compact types, and all-zero ones are dropped."""

        def shaped(parameter: Tensor | float) -> Tensor:
            tensor = torch.as_tensor(parameter).detach()
            tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
            return tensor.reshape([1] * codes.dim()) if tensor.numel() == 1 else tensor

        def unless_zero(parameter: Tensor | float | None) -> Tensor | None:
            return shaped(parameter) if parameter is not None and shaped(parameter).any() else None

        if not shaped(scale).isfinite().all():
            raise Unsupported(f"'{name}' has a scale that is not finite. Calibrate on finite data and quantize again.")
        zeros = unless_zero(zero_point)
        if zeros is not None and torch.equal(zeros.to(codes.dtype).to(zeros.dtype), zeros):
            zeros = zeros.to(codes.dtype)
        return cls.affine(name, codes.detach(), shaped(scale), zeros, unless_zero(offset))

    @classmethod
    def affine(
        cls, name: str, codes: Tensor, scale: Tensor, zero_point: Tensor | None, offset: Tensor | None = None
    ) -> Weight:
        """Return an affine weight like `of`, with the parameters just as they are."""
        shapes = [parameter.shape for parameter in (scale, zero_point, offset) if parameter is not None]
        block = tuple(size // max(1, *counts) for size, *counts in zip(codes.shape, *shapes))
        return cls(name, codes, element_of(codes.dtype), block, scale, zero_point, offset)

    @property
    def sizes(self) -> tuple[int, ...]:
        """Return the shape of the unpacked codes."""
        if self.packed_width is None:
            return tuple(self.stored.shape)
        return (*self.stored.shape[:-1], self.packed_width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reshaped_to or self.sizes

    @property
    def code_type(self) -> torch.dtype:
        return self.stored.dtype if self.packed_width is None else packed_form(self.element)[1]

    @property
    def codes(self) -> Tensor:
        """Return one code per element. Packed ones are unpacked on each read, and not kept."""
        if self.packed_width is None:
            return self.stored
        return _ops.unpack(self.stored, packed_form(self.element)[0], self.packed_width, self.code_type)

    @property
    def scales(self) -> Tensor:
        return self.scale.values() if isinstance(self.scale, Weight) else self.scale

    @property
    def offsets(self) -> Tensor | None:
        return self.offset.values() if isinstance(self.offset, Weight) else self.offset

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.scales, self.zero_point, self.offsets

    @property
    def is_nested(self) -> bool:
        """Tell whether its scales or its offsets are quantized too."""
        return isinstance(self.scale, Weight) or isinstance(self.offset, Weight)

    def values(self) -> Tensor:
        return self.dequantized(lambda tensor, name: tensor, lambda operator, *arguments: operator(*arguments))

    def packed(self, bits: int) -> Weight:
        """Return the same integers, which must fit this many bits, several to a byte."""
        element = Int(bits, self.code_type.is_signed)
        stored = pack(self.codes, packed_form(element)[0])
        return dataclasses.replace(self, stored=stored, element=element, packed_width=self.sizes[-1])

    def compact(self) -> Weight:
        """Return the weight packed, if its codes fit half a byte."""
        if self.packed_width is not None or self.code_type not in (torch.int8, torch.uint8):
            return self
        if self.element.levels is None:
            return self.packed(bits) if (bits := bits_of(self.stored)) <= 4 else self
        if self.element.bits > 4:
            return self
        stored = pack(self.stored, packed_form(self.element)[0])
        return dataclasses.replace(self, stored=stored, packed_width=self.sizes[-1])

    @property
    def is_affine(self) -> bool:
        """Tell whether it is numbers times plain scales, in even blocks. Passes may move and rewrite such a weight."""
        is_even = all(step == 0 or size % step == 0 for size, step in zip(self.sizes, self.block))
        is_in_place = self.order is None and self.reshaped_to is None
        return is_even and is_in_place and self.element.levels is None and not self.is_nested

    def map(self, function: Callable[[Tensor], Tensor]) -> Weight:
        """Move the codes and each parameter of an affine weight alike."""
        assert self.is_affine
        zero_point, offset = (None if part is None else function(part) for part in (self.zero_point, self.offsets))
        moved = Weight.affine(self.name, function(self.codes), function(self.scales), zero_point, offset)
        return moved if self.packed_width is None else moved.packed(self.element.bits)

    def permute(self, order: Sequence[int]) -> Weight:
        return self.map(lambda tensor: tensor.permute(tuple(order)))

    def fits_integer_kernels(self, axis: int = 0) -> bool:
        """Tell whether codes fit a byte, with a scale and integer zero point per tensor or per slice along `axis`."""
        return (
            self.is_affine
            and self.code_type in (torch.int8, torch.uint8)
            and self.offset is None
            and (self.zero_point is None or self.zero_point.dtype == self.code_type)
            and all(parameter is None or parameter.numel() == parameter.shape[axis] for parameter in self.parameters)
            and self.scales.shape[axis] in (1, self.sizes[axis])
        )

    def vectors(self) -> tuple[Tensor, Tensor | None]:
        """Return scale and zero point as scalars or as vectors, the form that ONNX's integer operators take."""
        if self.zero_point is None:
            return self.scales.float().squeeze(), None
        scale, zero_point = torch.broadcast_tensors(self.scales.float(), self.zero_point)
        return scale.squeeze().contiguous(), zero_point.squeeze().contiguous()

    def part(self, suffix: str) -> str:
        return f"{self.name}_{suffix}"

    @property
    def bias_name(self) -> str:
        return bias_name(self.name)

    def stored_by(self, store: Callable[[Tensor, str], Stored]) -> tuple[Stored, Stored, Stored | None, Stored | None]:
        """Store an affine weight, and return the arguments of `dequantize_blocks`."""
        return (
            store(self.codes, self.name),
            store(self.scales, self.part("scale")),
            self._store_part(store, self.zero_point, "zero_point"),
            self._store_part(store, self.offsets, "offset"),
        )

    def stored_as_vectors(self, store: Callable[[Tensor, str], Stored]) -> tuple[Stored, Stored, Stored | None]:
        """Store a weight that fits integer kernels, and return codes, scale and zero point as those take them."""
        scale, zero_point = self.vectors()
        zeros = self._store_part(store, zero_point, "zero_point")
        return store(self.codes, self.name), store(scale, self.part("scale")), zeros

    def _store_part(self, store: Callable[[Tensor, str], Stored], tensor: Tensor | None, part: str) -> Stored | None:
        return None if tensor is None else store(tensor, self.part(part))

    def dequantized(self, store: Callable[[Tensor, str], Stored], call: Callable[..., Stored]) -> Stored:
        """Return its values as a call of a primitive, which `call(operator, *arguments)` makes."""
        if self.is_affine and self.packed_width is None:
            return call(_ops.dequantize_blocks, *self.stored_by(store))
        levels = self.element.levels
        return call(
            _ops.decode_weight,
            store(self.stored, self.name),
            self.element.name,
            None if levels is None else store(levels, f"{self.element.name}_levels"),
            self.packed_width,
            self.scale.dequantized(store, call)
            if isinstance(self.scale, Weight)
            else store(self.scale, self.part("scale")),
            self._store_part(store, self.zero_point, "zero_point"),
            self.offset.dequantized(store, call)
            if isinstance(self.offset, Weight)
            else self._store_part(store, self.offset, "offset"),
            list(self.block),
            self._store_part(store, self.order, "order"),
            list(self.shape),
        )

    def scheme(self) -> str:
        """Describe the quantization in the user's words, such as "int4 in groups of 32"."""
        element = self.element
        if isinstance(element, Int) and element.bits == 8:
            bits = bits_of(self.stored)
            element = Int(8 if bits == 7 else bits, element.signed)  # A reduced range is still called int8.
        order = ", in activation order" if self.order is not None else ""
        scales = f", with {self.scale.element.name} scales" if isinstance(self.scale, Weight) else ""
        return f"{element.name} {self._granularity()}{order}{scales}"

    def _granularity(self) -> str:
        block = [min(step, size) for step, size in zip(self.block, self.sizes)]
        divided = [step for step, size in zip(block, self.sizes) if step < size]
        if not divided:
            return "per tensor"
        if self.reshaped_to is not None:
            is_a_row = math.prod(block) == math.prod(self.reshaped_to[1:])
            return "per channel" if is_a_row else f"in groups of {math.prod(block)}"
        if divided == [1]:
            return "per channel"
        if sum(step > 1 for step in divided) > 1:
            return f"in blocks of {' by '.join(map(str, block))}"
        return f"in groups of {math.prod(block)}"
