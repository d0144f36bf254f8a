"""Attention with as little scaffolding as its mask allows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import RESHAPES, calls, same_sizes, shape_of
from torch_onnx_q._graph._program import Program

aten = torch.ops.aten
_LOWEST = torch.finfo(torch.float32).min


def lower_attention(context: Context) -> None:
    """attention(q, k, v, mask)  ->  attention(q, k, v, finite bias) * seen, or ONNX Runtime's fused operator

    PyTorch gives zeros for a query that may see nothing. torchlib gets them by testing every probability for NaN.
    A finite bias makes no NaN, and `seen` is computed once for all layers.
    """
    program = context.program
    for node in context.nodes(_ops.attention):
        query, key, value, mask, causal, scale = node.args
        call: Any = functools.partial(program.call, node)
        shared = [_before_repeating_heads(part) for part in (key, value)]
        key, value = shared if all(shared) and shape_of(shared[0])[1] == shape_of(shared[1])[1] else (key, value)
        bias, seen = _bias(program, node, query, key, mask, bool(causal))
        joined = [_before_head_split(part) for part in (query, key, value)]
        if context.options.target == "onnxruntime" and all(joined) and _fits_fused(query, key, bias, scale):
            y = call(_ops.fused_attention, *joined, bias, shape_of(query)[1], scale)
            if seen is not None and shape_of(seen)[1] == 1:
                y, seen = call(aten.mul.Tensor, y, call(aten.squeeze.dim, seen, 1)), None
            heads = call(
                aten.view.default, y, [program.size(node, y, 0), program.size(node, y, 1), shape_of(query)[1], -1]
            )
            y = call(aten.transpose.int, heads, 1, 2)
        else:
            y = call(_ops.attention, query, key, value, bias, False, scale)
        program.replace(node, y if seen is None else call(aten.mul.Tensor, y, seen))
    _cancel_head_split(context)


def _bias(program: Program, node: fx.Node, query: Any, key: Any, mask: Any, causal: bool) -> tuple[Any, Any]:
    """What to add to the scores, and 1 for each query that may see something. Either is None where it is idle."""
    call: Any = functools.partial(program.call, node)
    if causal:
        rows, columns = (call(aten.arange.default, program.size(node, part, 2)) for part in (query, key))
        earlier = call(aten.ge.Tensor, call(aten.unsqueeze.default, rows, 1), columns)
        if mask is None:
            mask = earlier
        elif mask.meta["val"].dtype == torch.bool:
            mask, causal = call(aten.logical_and.default, mask, earlier), False
        else:
            mask, causal = call(aten.where.ScalarOther, earlier, mask, -torch.inf), False
    if mask is None:
        return None, None
    while len(shape_of(mask)) < 4:
        mask = call(aten.unsqueeze.default, mask, 0)
    if mask.meta["val"].dtype == torch.bool:
        visible = call(aten._to_copy.default, mask, dtype=torch.float32)
        bias = call(aten.mul.Tensor, call(aten.sub.Tensor, visible, 1.0), -_LOWEST)
    else:
        visible = call(aten._to_copy.default, call(aten.ge.Scalar, mask, _LOWEST), dtype=torch.float32)
        bias = call(aten.clamp.default, mask, _LOWEST)
    return bias, None if causal else call(aten.amax.default, visible, [-1], True)


def _fits_fused(query: Any, key: Any, bias: Any, scale: Any) -> bool:
    """ONNX Runtime's operator broadcasts only the batch and head axes of a bias, and takes a scale of 0 for none."""
    fits_bias = bias is None or same_sizes(shape_of(bias)[2:], (shape_of(query)[2], shape_of(key)[2]))
    return scale != 0 and fits_bias and same_sizes(shape_of(query)[:2], shape_of(key)[:2])


def _before_repeating_heads(node: Any) -> fx.Node | None:
    """k, if `node` is `k[:, :, None].expand(batch, groups, n, length, width).reshape(batch, groups * n, ...)`."""
    if not (calls(node, *RESHAPES) and calls(node.args[0], aten.expand.default)):
        return None
    source = node.args[0].args[0]
    if not calls(source, aten.unsqueeze.default) or source.args[1] != 2 or len(shape_of(source)) != 5:
        return None
    (batch, groups, *rest), expanded = shape_of(source.args[0]), shape_of(node.args[0])
    unchanged = same_sizes([batch, groups, expanded[2], *rest], expanded) and isinstance(groups, int)
    return source.args[0] if unchanged and same_sizes([batch, groups * expanded[2], *rest], shape_of(node)) else None


def _swaps_heads(node: Any) -> bool:
    return calls(node, aten.transpose.int) and len(shape_of(node)) == 4 and {a % 4 for a in node.args[1:]} == {1, 2}


def _before_head_split(node: Any) -> Any:
    """x, if `node` is `x.view(batch, length, heads, width).transpose(1, 2)`."""
    if not _swaps_heads(node) or not calls(split := node.args[0], *RESHAPES):
        return None
    whole = split.args[0]
    return whole if len(shape_of(whole)) == 3 and same_sizes(shape_of(whole)[:2], shape_of(split)[:2]) else None


def _cancel_head_split(context: Context) -> None:
    """The model joins the heads that the fused operator's result was just split into."""
    for node in context.nodes(*RESHAPES):
        whole = _before_head_split(node.args[0].args[0]) if _swaps_heads(node.args[0]) else None  # type: ignore
        if whole is not None and same_sizes(shape_of(whole), shape_of(node)):
            context.program.replace(node, whole)
