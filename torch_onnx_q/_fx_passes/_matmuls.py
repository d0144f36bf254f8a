"""This pass brings every matmul with a quantized matrix into one form, the linear layer."""

import re
from collections.abc import Sequence

from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import AddMM, Einsum, MatMul, axis_order
from torch_onnx_q._graph._fx_nodes import aten, rank_of, same_sizes, shape_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight, store_weight
from torch_onnx_q._ops._views import DequantizeBlocks
from torch_onnx_q._ops._weight import Weight


def rewrite_matmuls_as_linear(context: Context) -> None:
    """Rewrite each matmul with a quantized w as a linear layer, so that one pattern serves all.

    addmm(b, x, w), x @ w  ->  linear(x, w.T, b)
    w @ x, einsum(x, w)    ->  permute(linear(permute(x), w))
    """
    program = context.program
    for node in context.nodes(*AddMM.operators, *MatMul.operators, *Einsum.operators):
        if einsum := Einsum.match(node):
            linear = _from_einsum(program, einsum)
        elif matmul := MatMul.match(node):
            linear = _with_weight_on_the_right(program, matmul, None) or _with_weight_on_the_left(program, matmul)
        else:
            added = AddMM.of(node)
            is_plain = rank_of(added.bias) == 1 and added.alpha == added.beta == 1
            linear = _with_weight_on_the_right(program, added, added.bias) if is_plain else None
        if linear is not None:
            program.replace(node, linear)


def _matrix(program: Program, operand: fx.Node, user: fx.Node) -> Weight | None:
    weight = find_weight(program, operand, user)
    return weight if weight is not None and len(weight.sizes) == 2 else None


def _with_weight_on_the_right(program: Program, matmul: MatMul | AddMM, bias: fx.Node | None) -> fx.Node | None:
    node = matmul.node
    if (weight := _matrix(program, matmul.right, node)) is None:
        return None
    values = store_weight(program, node, weight.permute((1, 0)))
    return program.call(node, aten.linear.default, matmul.left, values, bias)


def _with_weight_on_the_left(program: Program, matmul: MatMul) -> fx.Node | None:
    node, rank = matmul.node, rank_of(matmul.right)
    if (weight := _matrix(program, matmul.left, node)) is None:
        return None
    swap = [*range(rank - 2), *reversed(range(max(rank - 2, 0), rank))]
    return _linear_between(program, node, matmul.right, swap, weight, swap)


def _from_einsum(program: Program, einsum: Einsum) -> fx.Node | None:
    """Rewrite an einsum that sums over one axis of the weight and keeps all other axes."""
    parts = re.fullmatch(r"([\w.]+),([\w.]+)->([\w.]*)", einsum.equation.replace(" ", ""))
    if parts is None:
        return None
    *operands, result = parts.groups()
    named = list(zip(operands, einsum.tensors))
    for (letters, x), (weight_letters, values) in (named, named[::-1]):
        weight = _matrix(program, values, einsum.node)
        summed = [letter for letter in weight_letters if letter not in result]
        if weight is None or len(weight_letters) != 2 or len(summed) != 1:
            continue
        spelled_out = "0123456789"[: rank_of(x) - len(letters.replace("...", ""))]
        before, after = letters.replace("...", spelled_out), result.replace("...", spelled_out)
        kept = before.replace(summed[0], "")
        made = kept + weight_letters.replace(summed[0], "")
        if len(kept) != len(before) - 1 or len(set(made)) != len(made) or sorted(made) != sorted(after):
            continue
        weight = weight if weight_letters[1] == summed[0] else weight.permute((1, 0))
        if same_sizes([shape_of(x)[before.index(summed[0])]], weight.sizes[1:]):  # Or one of them is broadcast.
            order = [before.index(letter) for letter in kept + summed[0]]
            return _linear_between(program, einsum.node, x, order, weight, [made.index(letter) for letter in after])
    return None


def _linear_between(
    program: Program, anchor: fx.Node, x: fx.Node, before: Sequence[int], weight: Weight, after: Sequence[int]
) -> fx.Node:
    operands = _permuted(program, anchor, x, before), store_weight(program, anchor, weight)
    return _permuted(program, anchor, program.call(anchor, aten.linear.default, *operands, None), after)


def _permuted(program: Program, anchor: fx.Node, x: fx.Node, order: Sequence[int]) -> fx.Node:
    """Permute `x`. Codes are moved before they are dequantized, so that the layer stands next to them."""
    while (earlier := axis_order(x)) is not None:
        x, order = source_of(x), [earlier[axis] for axis in order]
    if list(order) == sorted(order):
        return x
    if (source := DequantizeBlocks.match(x)) is None:
        return program.call(anchor, aten.permute.default, x, list(order))
    parts = (source.codes, source.scale, source.zero_point, source.offset)
    moved = [_permuted(program, anchor, part, order) if part and rank_of(part) else part for part in parts]
    return program.call(anchor, _ops.dequantize_blocks, *moved)
