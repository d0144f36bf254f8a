"""These functions store one layer of all experts as QMoE takes it: in planes of 4 bits, which add up to the weight."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import ancestry, aten, shape_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._affine import pack
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets.onnxruntime._blocks import in_blocks
from torch_onnx_q._targets.onnxruntime._matching import Mismatch
from torch_onnx_q._targets.onnxruntime._planes import MIDDLE, InPlanes, can_be_split

_UNLIKE = "its experts are not all quantized in the same way"


class Plane(NamedTuple):
    """A `Plane` has a row for each output of each expert."""

    packed: fx.Node
    scale: fx.Node
    zero_point: int | Tensor  # One for all, or one for each block.
    bits: int = 4


def joined(weights: Sequence[Weight], order: Tensor, name: str) -> Weight:
    """Join matrices of one kind along their rows, and put the rows in this order."""
    if len({(each.element.name, each.sizes, each.block, each.packed_width) for each in weights}) > 1:
        raise Mismatch(_UNLIKE)
    first = weights[0]
    if len(first.sizes) != 2 or first.reshaped_to or any(each.order is not None for each in weights):
        raise Mismatch("its weights are not in plain groups along their rows")

    def rows(parts: Sequence[Tensor | Weight | None]) -> Tensor | None:
        tensors = [part for part in parts if isinstance(part, Tensor)]
        if len({(part.shape, part.dtype) for part in tensors}) > 1 or any(isinstance(part, Weight) for part in parts):
            raise Mismatch(_UNLIKE)
        if not tensors:
            return None
        height = first.sizes[0]
        filled = (part if isinstance(part, Tensor) else torch.zeros_like(tensors[0]) for part in parts)
        by_row = (
            part.expand(height, -1) if len(part) == 1 else part.repeat_interleave(first.block[0], 0) for part in filled
        )
        return torch.cat([part[:height] for part in by_row])[order]

    def parameter(parts: Sequence[Tensor | Weight | None], suffix: str) -> Tensor | Weight | None:
        nested = [part for part in parts if isinstance(part, Weight)]
        return (
            joined(nested, order, f"{name}_{suffix}")
            if len(nested) == len(parts) and first.block[0] == 1
            else rows(parts)
        )

    return dataclasses.replace(
        first,
        name=name,
        stored=torch.cat([each.stored for each in weights])[order],
        block=(1, first.block[1]),
        scale=cast(Tensor | Weight, parameter([each.scale for each in weights], "scale")),
        zero_point=rows([each.zero_point for each in weights]),
        offset=parameter([each.offset for each in weights], "offset"),
    )


def planes_of(program: Program, anchor: fx.Node, weight: Weight, block: int, takes_8_bits: bool) -> list[Plane]:
    """Return one plane if the weight fits that. The runtime computes any others as it loads the file."""
    blocks = in_blocks(weight, is_table=True, block=block) if weight.is_affine else None
    if blocks is not None and (blocks.bits == 4 or takes_8_bits):
        zeros = 2 ** (blocks.bits - 1) if blocks.zero_point is None else blocks.zero_point
        stored = program.constant(blocks.packed, weight.name), program.constant(blocks.scale, weight.part("scale"))
        return [Plane(*stored, zeros, blocks.bits)]
    if not can_be_split(weight):
        raise Mismatch("its weights are no whole numbers that planes of 4 bits can hold")
    add, split = functools.partial(program.call, anchor), InPlanes(program, anchor, weight)
    (rows, width), group = weight.sizes, weight.block[1]

    def by_block(parameter: fx.Node) -> fx.Node:
        repeated = add(aten.expand.default, add(aten.unsqueeze.default, parameter, 2), [rows, -1, group // block])
        return add(aten.reshape.default, repeated, [rows, width // block])

    planes = [
        Plane(add(aten.reshape.default, packed, [rows, -1]), by_block(split.times(split.scale, factor)), zero_point)
        for packed, zero_point, factor in split.planes()
    ]
    if (offsets := split.offsets()) is not None:  # They are the scales of a plane of ones.
        planes.append(Plane(_filled(program, anchor, MIDDLE + 1, [rows, width // 2]), by_block(offsets), MIDDLE))
    return planes


def _filled(program: Program, anchor: fx.Node, code: int, sizes: Sequence[int]) -> fx.Node:
    pair = program.constant(torch.tensor([[17 * code]], dtype=torch.uint8), f"codes_{code}")
    return program.call(anchor, aten.expand.default, pair, sizes)


def side_by_side(
    program: Program, anchor: fx.Node, planes: Sequence[Plane], count: int, experts: int, axis: int
) -> list[fx.Node | None]:
    """Join this many planes as `[experts, outputs, inputs]`, along the inputs or the outputs, with zeros for the rest.

    Return the codes, the scales and the zero points.
    """
    add, first = functools.partial(program.call, anchor), planes[0]
    rows, blocks = shape_of(first.scale)
    if len(planes) < count:
        nothing = Plane(
            _filled(program, anchor, MIDDLE, shape_of(first.packed)), add(aten.zeros_like.default, first.scale), MIDDLE
        )
        planes = [*planes, *[nothing] * (count - len(planes))]

    def join(parts: Sequence[fx.Node]) -> fx.Node:
        if (stored := program.value(parts[0])) is not None and count == 1:
            return program.constant(stored.unflatten(0, (experts, -1)), program.name(parts[0]))
        return add(
            aten.cat.default, [add(aten.reshape.default, part, [experts, rows // experts, -1]) for part in parts], axis
        )

    codes, scale = join([plane.packed for plane in planes]), join([plane.scale for plane in planes])
    if all(isinstance(plane.zero_point, int) and plane.zero_point == 2 ** (plane.bits - 1) for plane in planes):
        return [codes, scale, None]
    is_uniform = all(isinstance(plane.zero_point, int) for plane in planes)
    sizes = (1 if is_uniform else experts, 1 if is_uniform and axis == 2 else rows // experts, blocks)
    zeros = pack(torch.cat([_zero_points(plane, sizes) for plane in planes], axis), first.bits)
    stored = program.constant(zeros, f"{program.name(next(ancestry(scale)))}_zero_point")
    return [codes, scale, add(aten.expand.default, stored, [*shape_of(scale)[:2], -1]) if is_uniform else stored]


def _zero_points(plane: Plane, sizes: tuple[int, int, int]) -> Tensor:
    if isinstance(plane.zero_point, int):
        return torch.full(sizes, plane.zero_point, dtype=torch.uint8)
    return _ops.unpack(plane.zero_point, plane.bits, sizes[2], torch.uint8).view(sizes)
