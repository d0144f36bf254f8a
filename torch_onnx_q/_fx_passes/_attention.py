"""Attention with as little scaffolding as its mask allows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._program import arguments, calls

aten = torch.ops.aten
_LOWEST = torch.finfo(torch.float32).min


def fuse_attention(context: Context) -> None:
    """scaled_dot_product_attention(q, k, v, mask)  ->  softmax(q k + bias) v * seen, or ONNX Runtime's operator

    PyTorch gives zeros for a query that may see nothing. torchlib gets them by testing every probability for NaN.
    A finite bias makes no NaN, and `seen` is computed once for all layers.
    """
    program = context.program
    for node in context.nodes(aten.scaled_dot_product_attention.default):
        query, key, value, mask, dropout, causal, scale, _ = arguments(node)
        q, k, v = (part.meta["val"] for part in (query, key, value))
        sizes = (q.shape[-1], v.shape[-1], *(part.shape[1] for part in (q, k, v) if part.dim() == 4))
        if dropout or q.dtype != torch.float32 or len(sizes) != 5 or not all(isinstance(n, int) for n in sizes):
            continue
        if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1] or isinstance(scale, fx.Node) or isinstance(causal, fx.Node):
            continue
        call = functools.partial(program.call, node)
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        bias, seen = _bias(call, query, key, mask, causal)
        packed = [_before_head_split(part) for part in (query, key, value)]
        if context.options.target == "onnxruntime" and all(packed) and q.shape[1] == k.shape[1] and _is_full(bias, q, k):
            y = call(_ops.attention, *packed, bias, q.shape[1], scale)
            if seen is not None and seen.meta["val"].shape[1] == 1:
                y, seen = call(aten.mul.Tensor, y, call(aten.squeeze.dim, seen, 1)), None
            y = call(aten.transpose.int, call(aten.view.default, y, [*_sizes(call, packed[0], 2), q.shape[1], v.shape[-1]]), 1, 2)
        else:
            y = _spelled_out(call, query, key, value, bias, scale)
        program.replace(node, call(aten.mul.Tensor, y, seen) if seen else y)
    _cancel_head_split(context)


def _sizes(call: Any, node: Any, count: int) -> list[Any]:
    shape = node.meta["val"].shape[:count]
    return [size if isinstance(size, int) else call(aten.sym_size.int, node, axis) for axis, size in enumerate(shape)]


def _bias(call: Any, query: fx.Node, key: fx.Node, mask: Any, causal: bool) -> tuple[Any, Any]:
    """What to add to the scores, and 1 for each query that may see something. Either is None where it is idle."""
    if causal:
        rows, columns = (call(aten.arange.default, _sizes(call, part, 3)[2]) for part in (query, key))
        mask = call(aten.ge.Tensor, call(aten.unsqueeze.default, rows, 1), columns)
    if mask is None:
        return None, None
    while mask.meta["val"].dim() < 4:
        mask = call(aten.unsqueeze.default, mask, 0)
    if mask.meta["val"].dtype == torch.bool:
        visible = call(aten._to_copy.default, mask, dtype=torch.float32)
        bias = call(aten.mul.Tensor, call(aten.sub.Tensor, visible, 1.0), -_LOWEST)
    else:
        visible = call(aten._to_copy.default, call(aten.ge.Scalar, mask, _LOWEST), dtype=torch.float32)
        bias = call(aten.clamp.default, mask, _LOWEST)
    return bias, None if causal else call(aten.amax.default, visible, [-1], True)


def _spelled_out(call: Any, query: Any, key: Any, value: Any, bias: Any, scale: float) -> fx.Node:
    heads, groups = query.meta["val"].shape[1], key.meta["val"].shape[1]
    if heads != groups:  # Heads that share a key are stacked as its queries, so that keys are never copied.
        query = call(aten.reshape.default, query, [*_sizes(call, query, 1), groups, -1, query.meta["val"].shape[3]])
    scores = call(aten.matmul.default, call(aten.mul.Tensor, query, scale), call(aten.transpose.int, key, 2, 3))
    if heads != groups:
        scores = call(aten.view.default, scores, [*_sizes(call, query, 1), heads, -1, _sizes(call, key, 3)[2]])
    weights = call(aten._softmax.default, scores if bias is None else call(aten.add.Tensor, scores, bias), -1, False)
    if heads == groups:
        return call(aten.matmul.default, weights, value)
    weights = call(aten.view.default, weights, [*_sizes(call, query, 1), groups, -1, _sizes(call, key, 3)[2]])
    y = call(aten.matmul.default, weights, value)
    return call(aten.view.default, y, [*_sizes(call, query, 1), heads, -1, value.meta["val"].shape[3]])


def _same(a: Any, b: Any) -> bool:
    return str(list(a)) == str(list(b))


def _is_full(bias: Any, query: Any, key: Any) -> bool:
    """ONNX Runtime's operator broadcasts only the batch and head axes of a bias."""
    lengths = (query.shape[2], key.shape[2])
    return _same(query.shape[:1], key.shape[:1]) and (bias is None or _same(bias.meta["val"].shape[2:], lengths))


def _before_head_split(node: Any) -> Any:
    """x, if `node` is `x.view(batch, length, heads, width).transpose(1, 2)`."""
    if not calls(node, aten.transpose.int) or {axis % 4 for axis in node.args[1:]} != {1, 2}:
        return None
    split = node.args[0]
    if not calls(split, aten.view.default, aten.reshape.default) or split.args[0].meta["val"].dim() != 3:
        return None
    return split.args[0] if _same(split.args[0].meta["val"].shape[:2], split.meta["val"].shape[:2]) else None


def _cancel_head_split(context: Context) -> None:
    """The model joins the heads that the fused operator's result was just split into."""
    for node in context.nodes(aten.view.default, aten.reshape.default, aten._unsafe_view.default):
        joined: Any = node.args[0]
        if calls(joined, aten.transpose.int) and joined.meta["val"].dim() == 4 and {a % 4 for a in joined.args[1:]} == {1, 2}:
            whole = _before_head_split(joined.args[0])
            if whole is not None and _same(whole.meta["val"].shape, node.meta["val"].shape):
                context.program.replace(node, whole)
