"""These functions find attention in a graph: as one call, or spelled out, as it is with sinks or a soft cap."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import cast

from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Transpose
from torch_onnx_q._graph._fx_nodes import aten, behind_casts, calls, rank_of, shape_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._targets.onnxruntime._matching import joined_along, operands_of

_SOFTMAX = (aten.softmax.int, aten._softmax.default)


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    node: fx.Node  # It has the result.
    query: fx.Node
    key: fx.Node
    value: fx.Node
    mask: fx.Node | None  # None if that alone does not say what a token sees.
    scale: float | None
    soft_cap: float = 0  # The scores are `soft_cap * tanh(scores / soft_cap)`, unless it is 0.
    sinks: Tensor | None = None  # One more score for each head, whose share is dropped.


def attention_calls(context: Context) -> Iterator[AttentionCall]:
    for node in context.nodes(_ops.attention, aten.scaled_dot_product_attention.default, aten.matmul.default):
        given = named_arguments(node)
        if not calls(node, aten.matmul.default):
            is_plain = not (given.get("causal") or given.get("is_causal") or given.get("dropout_p"))
            mask = (given.get("mask") or given.get("attn_mask")) if is_plain else None
            yield AttentionCall(node, given["query"], given["key"], given["value"], mask, given["scale"])
        elif rank_of(node) == 4 and (call := _spelled_out(context.program, node)) is not None:
            yield call


def _spelled_out(program: Program, node: fx.Node) -> AttentionCall | None:
    """Match softmax(cat(cap(query @ key.T * scale) + mask, sinks))[..., :-1] @ value, with or without those two."""
    shares, sinks = _behind_dropout(source_of(node)), None
    drops_the_last = calls(shares, aten.slice.Tensor) and _slices(shares) in ((0, -1, 1), (None, -1, 1))
    softmax = _behind_dropout(source_of(shares)) if drops_the_last else shares
    if not calls(softmax, *_SOFTMAX) or named_arguments(softmax)["dim"] % 4 != 3:
        return None
    scores = _before_subtracting_the_largest(behind_casts(source_of(softmax)))
    if drops_the_last:
        parts = joined_along(scores, 3)
        if len(parts) != 2 or (sinks := _for_each_head(program, parts[1])) is None:
            return None
        scores = behind_casts(parts[0])
    for unmasked, mask in operands_of(scores, aten.add.Tensor):
        product, factor = _before_scaling(unmasked)
        cap = factor if calls(product, aten.tanh.default) else 0
        product, inner = _before_scaling(source_of(cast(fx.Node, product))) if cap else (product, 1)
        if calls(product, aten.matmul.default) and isinstance(mask, fx.Node) and cap >= 0:
            query, turned = cast(tuple[fx.Node, fx.Node], product.args)
            if (swap := Transpose.match(turned)) and {swap.first_axis % 4, swap.second_axis % 4} == {2, 3}:
                value = named_arguments(node)["other"]
                return AttentionCall(node, query, swap.x, value, mask, factor * inner, cap, sinks)
    return None


def _behind_dropout(node: fx.Node) -> fx.Node:
    node = behind_casts(node)
    is_off = calls(node, aten.dropout.default) and not named_arguments(node)["train"]
    return behind_casts(source_of(node)) if is_off else node


def _slices(node: fx.Node) -> tuple[object, ...] | None:
    given = named_arguments(node)
    return (given["start"], given["end"], given["step"]) if given["dim"] % 4 == 3 else None


def _before_subtracting_the_largest(node: fx.Node) -> fx.Node:
    """Look through `x - x.max(-1, keepdim=True)`. A softmax is the same for any shift of a whole row."""
    for x, shift in operands_of(node, aten.sub.Tensor)[:1]:
        largest = source_of(shift) if calls(shift, operator.getitem) else shift
        if calls(largest, aten.max.dim, aten.amax.default) and shape_of(shift)[3:] == (1,):
            return x
    return node


def _for_each_head(program: Program, column: fx.Node) -> Tensor | None:
    stored = program.computed(source_of(column)) if calls(column, aten.expand.default) else None
    if stored is None or stored.shape != (1, shape_of(column)[1], 1, 1) or shape_of(column)[3] != 1:
        return None
    return stored.flatten()


def _before_scaling(node: object) -> tuple[object, float]:
    """Return x and the factor, if `node` is x times or over any numbers."""
    factor = 1.0
    while isinstance(node, fx.Node):
        node = behind_casts(node)
        pairs = operands_of(node, aten.mul.Tensor, aten.div.Tensor)
        if not pairs or not isinstance(number := pairs[0][1], (int, float)) or not number:
            break
        node, factor = pairs[0][0], factor * number if calls(node, aten.mul.Tensor) else factor / number
    return node, factor
