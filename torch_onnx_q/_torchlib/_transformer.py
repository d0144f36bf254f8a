"""The fused parts of a transformer, as ONNX Runtime's operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import RUNTIME_DOMAIN, Builder, described, sizes_of, type_of
from torch_onnx_q._torchlib._affine import FLOAT
from torch_onnx_q._torchlib._layers import INT32, without_idle_inputs
from torch_onnx_q._torchlib._registry import translates


@translates(_ops.rms_norm)
def rms_norm(op: Builder, x: ir.Value, gain: ir.Value, eps: float) -> ir.Value:
    """ONNX Runtime fuses this spelling as it loads. Its own operator for it would not pass the ONNX checker."""
    wide = op.cast(x, FLOAT)
    root = op.Sqrt(op.Add(op.ReduceMean(op.Pow(wide, np.float32(2)), [-1]), np.float32(eps)))
    return op.cast(described(op.Mul(op.Div(wide, root), op.cast(gain, FLOAT)), FLOAT), type_of(x))


@translates(_ops.add_and_rms_norm)
def add_and_rms_norm(op: Builder, x: ir.Value, skip: ir.Value, gain: ir.Value, eps: float) -> tuple[ir.Value, ir.Value]:
    inputs = x, skip, op.cast(gain, type_of(x))
    y, mean, deviation, total = op.SkipSimplifiedLayerNormalization(
        *inputs, outputs=4, domain=RUNTIME_DOMAIN, epsilon=eps
    )
    mean.name = deviation.name = ""
    return y, total


@translates(_ops.rotate)
def rotate(op: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool) -> ir.Value:
    """The operator looks its angles up in a table. Here that has one row for each token."""
    heads, pairs = sizes_of(x)[1], sizes_of(cos)[3]
    tables = [op.Reshape(part, [-1, pairs]) for part in (cos, sin)]
    length = op.Shape(cos, start=2, end=3)
    rows = op.Reshape(
        op.Range(0, op.Squeeze(op.Shape(tables[0], end=1)), 1),
        op.Concat(op.Shape(cos, end=1), length, axis=0),
        allowzero=1,
    )
    rows = op.Expand(rows, op.Concat(op.Shape(x, end=1), length, axis=0))
    settings = {"interleaved": int(interleaved), "rotary_embedding_dim": 2 * pairs, "num_heads": heads}
    return op.RotaryEmbedding(x, rows, *tables, domain=RUNTIME_DOMAIN, **settings)


@translates(_ops.split_columns)
def split_columns(op: Builder, x: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
    return op.Split(x, list(widths), axis=-1, outputs=len(widths))


@translates(_ops.align_mask)
def align_mask(op: Builder, mask: ir.Value, tokens: ir.Value, past: ir.Value) -> ir.Value:
    width, length = op.Shape(mask, start=1, end=2), op.Shape(tokens, start=1, end=2)
    columns = op.Range(0, op.Squeeze(width), 1)
    last = op.ReduceMax(op.Mul(op.cast(mask, ir.DataType.INT64), op.Add(columns, 1)), keepdims=0)
    is_whole = op.Equal(width, op.Add(op.Shape(past, start=2, end=3), length))
    unused = op.Where(is_whole, [0], op.Sub(width, op.Max(last, length)))
    return op.Gather(mask, op.Sub(columns, unused), axis=1)  # A negative index counts from the end.


@translates(_ops.move_padding_last)
def move_padding_last(op: Builder, tokens: ir.Value, mask: ir.Value) -> Sequence[ir.Value]:
    length, total = op.Shape(tokens, start=1, end=2), op.Shape(mask, start=1, end=2)
    past, new = op.Split(mask, op.Concat(op.Sub(total, length), length, axis=0), axis=1, outputs=2)
    new, order = op.TopK(new, length, axis=1, outputs=2)  # Equal values keep their order.
    ends = op.Add(op.ReduceSum(past, [1], keepdims=0), op.Sub(length, 1))
    lengths = op.Cast(ends, to=int(INT32)), op.Cast(op.Squeeze(total), to=int(INT32))
    return op.GatherElements(tokens, order, axis=1), op.Concat(past, new, axis=1), order, *lengths


@translates(_ops.cached_attention)
def cached_attention(
    op: Builder,
    query: ir.Value,
    key: ir.Value | None,
    value: ir.Value | None,
    past_key: ir.Value,
    past_value: ir.Value,
    ends: ir.Value,
    total: ir.Value,
    cos: ir.Value | None,
    sin: ir.Value | None,
    heads: int,
    scale: float,
    window: int | None,
    interleaved: bool,
) -> Sequence[ir.Value]:
    return op.GroupQueryAttention(
        *without_idle_inputs(query, key, value, past_key, past_value, ends, total, cos, sin),
        outputs=3,
        domain=RUNTIME_DOMAIN,
        num_heads=heads,
        kv_num_heads=sizes_of(past_key)[1],
        scale=scale,
        local_window_size=window,
        do_rotary=int(cos is not None),
        rotary_interleaved=int(interleaved),
    )
