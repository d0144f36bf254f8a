"""These passes write attention with as few extra operators as its mask allows."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Transpose, Unsqueeze
from torch_onnx_q._graph._fx_nodes import RESHAPES, aten, calls, dtype_of, rank_of, same_sizes, shape_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import Attention

_LOWEST = torch.finfo(torch.float32).min


@dataclasses.dataclass(frozen=True)
class BiasedAttention:
    """A `BiasedAttention` is an attention call whose mask has become a finite bias."""

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    scale: float
    bias: fx.Node | None  # What to add to the scores.
    seen: fx.Node | None  # 1 for each query that may see something, and 0 for the others.


AttentionForm = Callable[[Program, BiasedAttention], fx.Node | None]  # It gives the result, or None to decline.


def lower_attention(context: Context, preferred: AttentionForm | None = None) -> None:
    """Replace attention(q, k, v, mask) by attention(q, k, v, finite bias) * seen, or by the target's preferred form.

    PyTorch gives zeros for a query that may see nothing. torchlib gets them by testing every probability for NaN.
    A finite bias makes no NaN, and `seen` is computed once for all layers.
    """
    program = context.program
    for call in context.views(Attention):
        key, value = before_repeating_heads(call.key), before_repeating_heads(call.value)
        if key is None or value is None or shape_of(key)[1] != shape_of(value)[1]:
            key, value = call.key, call.value
        bias, seen = _bias_and_seen(program, dataclasses.replace(call, key=key))
        biased = BiasedAttention(call.node, call.query, key, value, call.scale, bias, seen)
        result = None if preferred is None else preferred(program, biased)
        program.replace(call.node, result or _in_plain_operators(program, biased))


def _in_plain_operators(program: Program, call: BiasedAttention) -> fx.Node:
    y = program.call(call.node, _ops.attention, call.query, call.key, call.value, call.bias, False, call.scale)
    return y if call.seen is None else program.call(call.node, aten.mul.Tensor, y, call.seen)


def _bias_and_seen(program: Program, attention: Attention) -> tuple[fx.Node | None, fx.Node | None]:
    """Return the `bias` and `seen` of a `BiasedAttention`. Either is None where it would be a no-op."""
    call = functools.partial(program.call, attention.node)
    mask = _with_causal_mask(program, attention) if attention.causal else attention.mask
    if mask is None:
        return None, None
    while rank_of(mask) < 4:
        mask = call(aten.unsqueeze.default, mask, 0)
    if dtype_of(mask) == torch.bool:
        visible = call(aten._to_copy.default, mask, dtype=torch.float32)
        bias = call(aten.mul.Tensor, call(aten.sub.Tensor, visible, 1.0), -_LOWEST)
    else:
        visible = call(aten._to_copy.default, call(aten.ge.Scalar, mask, _LOWEST), dtype=torch.float32)
        bias = call(aten.clamp.default, mask, _LOWEST)
    each_sees_the_first = attention.mask is None
    return bias, None if each_sees_the_first else call(aten.amax.default, visible, [-1], True)


def _with_causal_mask(program: Program, attention: Attention) -> fx.Node:
    call, mask = functools.partial(program.call, attention.node), attention.mask
    rows = call(aten.arange.default, program.size(attention.node, attention.query, 2))
    columns = call(aten.arange.default, program.size(attention.node, attention.key, 2))
    earlier = call(aten.ge.Tensor, call(aten.unsqueeze.default, rows, 1), columns)
    if mask is None:
        return earlier
    if dtype_of(mask) == torch.bool:
        return call(aten.logical_and.default, mask, earlier)
    return call(aten.where.ScalarOther, earlier, mask, -torch.inf)


def before_repeating_heads(node: fx.Node) -> fx.Node | None:
    """Return k if `node` is `k[:, :, None].expand(batch, groups, n, ...).reshape(batch, groups * n, ...)`."""
    if not calls(node, *RESHAPES) or not calls(expanded := source_of(node), aten.expand.default):
        return None
    widened = Unsqueeze.match(source_of(expanded))
    if widened is None or widened.axis != 2 or rank_of(widened.node) != 5:
        return None
    (batch, groups, *rest), repeats = shape_of(widened.x), shape_of(expanded)[2]
    only_repeats = isinstance(groups, int) and same_sizes([batch, groups, repeats, *rest], shape_of(expanded))
    return widened.x if only_repeats and same_sizes([batch, groups * repeats, *rest], shape_of(node)) else None


def before_swapping_heads(node: fx.Node) -> fx.Node | None:
    """Return x if `node` is `x.transpose(1, 2)` with four axes."""
    swap = Transpose.match(node)
    if swap is None or rank_of(node) != 4 or {swap.first_axis % 4, swap.second_axis % 4} != {1, 2}:
        return None
    return swap.x


def before_head_split(node: fx.Node) -> fx.Node | None:
    """Return x if `node` is `x.view(batch, length, heads, width).transpose(1, 2)`."""
    if not calls(split := before_swapping_heads(node), *RESHAPES):
        return None
    whole = source_of(split)
    return whole if rank_of(whole) == 3 and same_sizes(shape_of(whole)[:2], shape_of(split)[:2]) else None


def cancel_head_split(context: Context) -> None:
    """Replace x, split into heads and joined again, by x. That occurs after a fused operator with a joined result."""
    for node in context.nodes(*RESHAPES):
        heads = before_swapping_heads(source_of(node))
        whole = None if heads is None else before_head_split(heads)
        if whole is not None and same_sizes(shape_of(whole), shape_of(node)):
            context.program.replace(node, whole)
