"""This pass brings more weights onto ONNX Runtime's 4-bit kernel, its only one that is both exact and fast.

1. Codes of more than 4 bits become a low and a high plane of 4 bits, and the results of the two are added.
2. Codes in a table of whole numbers, as MXFP4 has, become the two planes of those numbers.
3. Offsets are multiplied with the sum of each block of the input, in a float matmul that is so many times smaller.

The file keeps the weight's own width and its quantized scales. The runtime computes the rest as it loads.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._runs import BLOCK_SIZES, sums_of_runs
from torch_onnx_q._graph._aten_views import Embedding, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_any_weight, store_weight
from torch_onnx_q._ops._affine import bits_of, pack
from torch_onnx_q._ops._weight import Weight

MIDDLE = 8  # The kernel's own zero point.


class _Plane(NamedTuple):
    packed: fx.Node  # As [rows, blocks, bytes].
    zero_point: int
    factor: float


def use_four_bit_planes(context: Context) -> None:
    """Keep wider codes packed: linear(x, dequantize(w))  ->  block_matmul(x, low) + block_matmul(16 * x, high)"""
    program = context.program
    for node in (*context.nodes(*WeightedLayer.operators), *context.nodes(*Embedding.operators)):
        layer = Embedding.match(node) or WeightedLayer.of(node)
        if isinstance(layer, WeightedLayer) and not layer.is_linear:
            continue
        weight = find_any_weight(program, layer.table if isinstance(layer, Embedding) else layer.weight, node)
        fits = weight is not None and can_be_split(weight) and weight.block[1] in BLOCK_SIZES
        if weight is None or not fits or not _needs_planes(weight, node, context.options.exact):
            continue
        stored = InPlanes(program, node, weight)
        if isinstance(layer, Embedding):
            result = stored.rows(layer.indices)
        else:
            result = stored.linear(layer.x, layer.bias, context.options.exact)
            if not context.options.exact:
                context.note_inexact(node, "exact=False: MatMulNBits quantizes its input to int8.")
        program.replace(node, program.cast(node, result, dtype_of(node)))


def can_be_split(weight: Weight) -> bool:
    if len(weight.sizes) != 2 or weight.reshaped_to or weight.order is not None or weight.zero_point is not None:
        return False
    (rows, width), (height, group) = weight.sizes, weight.block
    if height != 1 or not group or width % group or not weight.stored.numel():
        return False
    has_one_for_each_block = all(
        part is None or tuple(part.shape) == (rows, width // group) for part in (weight.scale, weight.offset)
    )
    if weight.element.levels is not None:
        return has_one_for_each_block and weight.offset is None and _whole_levels(weight.element.levels) is not None
    is_centred = weight.code_type == torch.int8 or (weight.code_type == torch.uint8 and weight.offset is not None)
    return has_one_for_each_block and is_centred


def _needs_planes(weight: Weight, layer: fx.Node, exact: bool) -> bool:
    """Tell whether one plain kernel would not do. Those of float16 models run on other providers, at any width."""
    if weight.is_nested or weight.element.levels is not None:
        return True
    if dtype_of(layer) == torch.float16 or weight.block[1] == weight.sizes[1]:
        return False
    bits = _bits(weight)
    return weight.offset is not None or 4 < bits <= 6 or (bits > 6 and exact)


def _bits(weight: Weight) -> int:
    return weight.element.bits if weight.packed_width else bits_of(weight.stored)


def _whole_levels(levels: Tensor) -> tuple[Tensor, float] | None:
    """Return 16 levels as whole numbers that two planes can hold, and the unit that they count."""
    for unit in (1.0, 0.5) if len(levels) == 16 else ():
        if torch.equal(whole := (levels / unit).round().clamp(-17 * MIDDLE, 17 * (MIDDLE - 1)), levels / unit):
            return whole.long(), unit
    return None


@dataclasses.dataclass
class InPlanes:
    """This stores one weight's planes before a layer, and computes the layer from them."""

    program: Program
    layer: fx.Node
    weight: Weight

    def __post_init__(self) -> None:
        self.add = functools.partial(self.program.call, self.layer)
        (self.count, self.width), self.group = self.weight.sizes, self.weight.block[1]
        self.by_block = [self.count, self.width // self.group, self.group // 2]
        self.scale = self._parameter(self.weight.scale, "scale")

    def linear(self, x: fx.Node, bias: fx.Node | None, exact: bool) -> fx.Node:
        x = self.program.cast(self.layer, x, torch.float32)
        terms = [
            self.add(
                _ops.block_matmul, self.times(x, factor), packed, self.scale, self._zeros(zero_point), None, 4, exact
            )
            for packed, zero_point, factor in self.planes()
        ]
        if (offsets := self.offsets()) is not None:
            sums = sums_of_runs(self.program, self.layer, x, self.weight)
            terms.append(self.add(aten.matmul.default, sums, self.add(aten.permute.default, offsets, [1, 0])))
        return self._sum(terms if bias is None else [*terms, self.program.cast(self.layer, bias, torch.float32)])

    def rows(self, indices: fx.Node) -> fx.Node:
        terms = [
            self.times(self.add(_ops.block_gather, packed, indices, self.scale, self._zeros(zero_point), 4), factor)
            for packed, zero_point, factor in self.planes()
        ]
        if (offsets := self.offsets()) is not None:
            blocks = self.program.constant(torch.arange(self.width) // self.group, "block_of_column")
            terms.append(self.add(aten.index_select.default, self._look_up(offsets, indices), -1, blocks))
        return self._sum(terms)

    def planes(self) -> list[_Plane]:
        weight = self.weight
        if weight.element.levels is not None:
            return self._planes_of_table(weight.element.levels)
        if weight.packed_width and weight.element.bits > 2:  # It is laid out as the kernel takes it.
            return [_Plane(self._constant(weight.stored, weight.name), MIDDLE, 1)]
        bits = max(_bits(weight), 2)
        codes = weight.codes.view(torch.uint8) + (2 ** (bits - 1) if weight.code_type == torch.int8 else 0)
        if bits <= 4:
            return [self._plane(codes, bits, weight.name, 2 ** (bits - 1), 1)]
        high = self._plane(codes >> 4, bits - 4, weight.part("high"), 2 ** (bits - 5), 16)
        return [self._plane(codes & 15, 4, weight.name, 0, 1), high]

    def _middle(self) -> int:
        """Return the code that the planes take for zero, beyond the weight's own zero."""
        if self.weight.code_type == torch.int8:
            return 0
        is_as_stored = self.weight.packed_width and self.weight.element.bits > 2
        return MIDDLE if is_as_stored else 2 ** (max(_bits(self.weight), 2) - 1)

    def _plane(self, codes: Tensor, bits: int, name: str, zero_point: int, factor: int) -> _Plane:
        if bits > 2:
            packed = self._constant(pack(codes, 4), name)
        else:
            widened = pack(_ops.unpack(_all_bytes(), bits, 8 // bits, torch.uint8), 4)
            packed = self._by_byte(self.program.constant(pack(codes, bits), name), widened, f"widened_{bits}_bits")
        return _Plane(packed, zero_point, factor)

    def _zeros(self, zero_point: int) -> fx.Node | None:
        if zero_point == MIDDLE:
            return None
        pair = self.program.constant(torch.tensor([[17 * zero_point]], dtype=torch.uint8), f"zero_points_{zero_point}")
        return self.add(aten.expand.default, pair, [self.count, (self.by_block[1] + 1) // 2])

    def _planes_of_table(self, levels: Tensor) -> list[_Plane]:
        whole, unit = _whole_levels(levels) or (levels, 1.0)
        pairs = (whole + 17 * MIDDLE).to(torch.uint8)[_ops.unpack(_all_bytes(), 4, 2, torch.uint8).long()]
        stored, name = self.program.constant(self.weight.compact().stored, self.weight.name), self.weight.element.name
        return [
            _Plane(self._by_byte(stored, pack(pairs & 15, 4), f"{name}_low"), MIDDLE, unit),
            _Plane(self._by_byte(stored, pack(pairs >> 4, 4), f"{name}_high"), MIDDLE, 16 * unit),
        ]

    def offsets(self) -> fx.Node | None:
        if self.weight.offset is None:
            return None
        offsets, middle = self._parameter(self.weight.offset, "offset"), self._middle()
        return self.add(aten.add.Tensor, offsets, self.times(self.scale, middle)) if middle else offsets

    def _parameter(self, parameter: Tensor | Weight, part: str) -> fx.Node:
        if isinstance(parameter, Weight):
            return store_weight(self.program, self.layer, parameter)
        return self.program.cast(self.layer, self.program.constant(parameter, self.weight.part(part)), torch.float32)

    def _constant(self, packed: Tensor, name: str) -> fx.Node:
        return self.program.constant(packed.reshape(self.by_block), name)

    def _by_byte(self, stored: fx.Node, table: Tensor, name: str) -> fx.Node:
        """Return a plane in which a row of the table stands for each stored byte."""
        rows = self._look_up(self.program.constant(table, name), self.program.cast(self.layer, stored, torch.int32))
        return self.add(aten.view.default, rows, self.by_block)

    def _look_up(self, table: fx.Node, indices: fx.Node) -> fx.Node:
        return self.add(aten.embedding.default, table, indices)

    def times(self, value: fx.Node, factor: float) -> fx.Node:
        return value if factor == 1 else self.add(aten.mul.Tensor, value, float(factor))

    def _sum(self, terms: list[fx.Node]) -> fx.Node:
        return functools.reduce(functools.partial(self.add, aten.add.Tensor), terms)


def _all_bytes() -> Tensor:
    return torch.arange(256, dtype=torch.uint8)[:, None]
