"""This pass fuses rotary position embeddings."""

import sys

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import (
    RESHAPES,
    aten,
    calls,
    dtype_of,
    only_user,
    rank_of,
    same_sizes,
    shape_of,
    source_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import Rotate, named_arguments
from torch_onnx_q._targets.onnxruntime._matching import Mismatch, columns_of, joined_along, noting_mismatch, operands_of


def fuse_rotations(context: Context) -> None:
    """Fuse rotations, also of a head's first columns only: x * cos + cat(-x2, x1) * sin  ->  rotate(x, cos, sin)"""
    program = context.program
    for node in context.nodes(aten.add.Tensor):
        for straight, crossed in operands_of(node, aten.add.Tensor):
            for swapped, sin in operands_of(crossed, aten.mul.Tensor):
                if (found := _before_swapping(swapped)) is not None:
                    with noting_mismatch(context, "a rotary embedding", node):
                        _take_in_the_rest(program, _replace(program, node, straight, sin, *found))


def _before_swapping(node: object) -> tuple[fx.Node, bool] | None:
    """Return x and whether its pairs are neighbours, if `node` swaps each pair of x and negates the new first."""
    is_stacked = calls(node, *RESHAPES) and calls(source_of(node), aten.stack.default)
    if calls(node, *RESHAPES) and is_stacked:
        given = named_arguments(source_of(node))
        is_flattened = same_sizes(shape_of(node)[:-1], shape_of(source_of(node))[:-2])
        parts = given["tensors"] if is_flattened and given["dim"] in (-1, rank_of(node)) else []
    else:
        parts = joined_along(node, -1)
    if len(parts) != 2 or not calls(parts[0], aten.neg.default):
        return None
    second, first = columns_of(source_of(parts[0])), columns_of(parts[1])
    if first is None or second is None or first[0] is not second[0]:
        return None
    columns = range(shape_of(first[0])[-1])
    half = len(columns) // 2
    wanted = (columns[::2], columns[1::2]) if is_stacked else (columns[:half], columns[half:])
    return (first[0], is_stacked) if (first[1], second[1]) == wanted and len(columns) == 2 * half else None


def _replace(program: Program, node: fx.Node, straight: object, sin: object, x: fx.Node, interleaved: bool) -> fx.Node:
    cos = next((factor for values, factor in operands_of(straight, aten.mul.Tensor) if values is x), None)
    if not isinstance(cos, fx.Node) or not isinstance(sin, fx.Node):
        raise Mismatch("its two terms turn different tensors")
    if rank_of(x) != 4 or not isinstance(shape_of(x)[1], int) or dtype_of(x) == torch.float64:
        raise Mismatch("its input is not [batch, heads, length, width] in 16 or 32 bits")
    for table in (cos, sin):
        fits = isinstance(table.meta["val"], Tensor) and rank_of(table) == 4 and dtype_of(table) == dtype_of(x)
        if not fits or not same_sizes(shape_of(table)[1:], (1, *shape_of(x)[2:])):
            raise Mismatch("its rotary tables are not one row for each token, of the input's type")
        if not _is_equal_within_pairs(program, table, interleaved):
            raise Mismatch("the two columns of a pair may have different angles")
    if not same_sizes(shape_of(cos), shape_of(sin)) or not same_sizes(shape_of(node), shape_of(x)):
        raise Mismatch("its operands are broadcast over the batch")
    columns = (0, sys.maxsize, 2) if interleaved else (0, shape_of(x)[-1] // 2, 1)
    halves = [program.call(node, aten.slice.Tensor, table, 3, *columns) for table in (cos, sin)]
    program.replace(node, rotated := program.call(node, _ops.rotate, x, *halves, interleaved))
    return rotated


def _is_equal_within_pairs(program: Program, node: fx.Node, interleaved: bool) -> bool:
    """Tell whether both columns of each pair are equal, by walking back to where the table was doubled."""
    while True:
        if (table := program.value(node)) is not None:
            return torch.equal(*((table[..., ::2], table[..., 1::2]) if interleaved else table.chunk(2, -1)))
        if parts := joined_along(node, -1):
            return not interleaved and len(parts) == 2 and parts[0] is parts[1]
        if calls(node, aten.repeat_interleave.self_int):
            given = named_arguments(node)
            return interleaved and given["repeats"] == 2 and given["dim"] in (-1, rank_of(node) - 1)
        if not _treats_columns_alike(node):
            return False
        node = source_of(node)


def _treats_columns_alike(node: fx.Node) -> bool:
    if calls(node, aten.cos.default, aten.sin.default, aten._to_copy.default, aten.embedding.default):
        return True
    if calls(node, aten.mul.Tensor):
        return len(node.all_input_nodes) == 1
    if calls(node, aten.index.Tensor):
        return len(named_arguments(node)["indices"]) < rank_of(source_of(node))
    moves_rows = calls(node, aten.unsqueeze.default, aten.expand.default, aten.slice.Tensor, *RESHAPES)
    return moves_rows and same_sizes(shape_of(node)[-1:], shape_of(source_of(node))[-1:])


def _take_in_the_rest(program: Program, rotated: fx.Node) -> None:
    """Absorb the columns that are not rotated: cat(rotate(x[..., :n]), x[..., n:])  ->  rotate(x)"""
    call, joined = Rotate.of(rotated), only_user(rotated)
    parts = joined_along(joined, -1)
    if joined is None or len(parts) != 2 or parts[0] is not rotated:
        return
    turned, rest = columns_of(call.x), columns_of(parts[1])
    if rest and not rest[1]:
        program.replace(joined, rotated)
    elif turned and rest and turned[0] is rest[0] and [*turned[1], *rest[1]] == list(range(shape_of(rest[0])[-1])):
        program.replace(joined, program.call_on(joined, rotated, turned[0]))
