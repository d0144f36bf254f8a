"""These functions translate the fused primitives to ONNX Runtime's own operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import aten
from torch_onnx_q._graph._onnx_graph import WINDOW, Builder, described, producer, sizes_of, type_of
from torch_onnx_q._torchlib import _recurrent
from torch_onnx_q._torchlib._affine import FLOAT, unpack
from torch_onnx_q._torchlib._layers import INT32, without_omitted_inputs
from torch_onnx_q._torchlib._registry import TranslationTable

RUNTIME_DOMAIN = "com.microsoft"
LENGTH_OF_A_WINDOW = "length_of_window_"
TRANSLATIONS = TranslationTable()
translates = TRANSLATIONS.translates


@translates(_ops.rms_norm)
def rms_norm(op: Builder, x: ir.Value, gain: ir.Value, eps: float) -> ir.Value:
    """Write the form that ONNX Runtime fuses as it loads. Its own operator would not pass the ONNX checker."""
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
    """Write RotaryEmbedding, with rotary tables that have one row for each token."""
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


@translates(aten.sym_numel.default)
def count_elements(op: Builder, x: ir.Value) -> ir.Value:
    return op.Size(x)


@translates(_ops.move_padding_last)
def move_padding_last(op: Builder, tokens: ir.Value, mask: ir.Value) -> Sequence[ir.Value]:
    length, total = op.Shape(tokens, start=1, end=2), op.Shape(mask, start=1, end=2)
    past, new = op.Split(mask, op.Concat(op.Sub(total, length), length, axis=0), axis=1, outputs=2)
    new, order = op.TopK(new, length, axis=1, outputs=2)  # Equal values keep their order.
    ends = op.Add(op.ReduceSum(past, [1], keepdims=0), op.Sub(length, 1))
    lengths = op.Cast(ends, to=int(INT32)), op.Cast(op.Squeeze(total), to=int(INT32))
    return op.GatherElements(tokens, order, axis=1), op.Concat(past, new, axis=1), order, *lengths


@translates(_ops.cached_attention)
@translates(_ops.general_cached_attention)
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
    sinks: ir.Value | None = None,
    soft_cap: float = 0,
    counts: ir.Value | None = None,
    smooth_softmax: int | None = None,
) -> Sequence[ir.Value]:
    if counts is not None:  # Padding must not push tokens out of the window, so the operator is told of it.
        ends = op.Add(ends, op.Sub(counts, op.Cast(op.Shape(query, start=1, end=2), to=int(INT32))))

    def attend(op: Builder, evicts: bool) -> Sequence[ir.Value]:
        return op.GroupQueryAttention(
            *without_omitted_inputs(
                query, key, value, past_key, past_value, ends, total, cos, sin, None, None, sinks, *[None] * 4, counts
            ),
            outputs=3,
            domain=RUNTIME_DOMAIN,
            num_heads=heads,
            kv_num_heads=sizes_of(past_key)[1],
            scale=scale,
            local_window_size=window,
            do_rotary=int(cos is not None),
            rotary_interleaved=int(interleaved),
            softcap=float(soft_cap) or None,
            sliding_window_cache=int(evicts) or None,
            smooth_softmax=smooth_softmax,
        )

    if counts is None or window is None:
        return attend(op, False)
    for cache in (past_key, past_value):  # It is no longer as long as those of the other layers.
        batch, groups, _, width = sizes_of(cache)
        cache.shape = ir.Shape([batch, groups, f"{LENGTH_OF_A_WINDOW}{window}", width])
    return _within_window(op, attend, past_key, ends, window)


def _within_window(
    op: Builder, attend: Callable[[Builder, bool], Sequence[ir.Value]], past: ir.Value, ends: ir.Value, window: int
) -> Sequence[ir.Value]:
    """Let the operator evict in place. It takes no cache that is shorter than the window, so such a one grows first."""
    short, whole = Builder(), Builder()
    y, *grown = attend(short, False)
    sizes = short.Min(short.Shape(grown[0], end=3), [2**31, 2**31, window])
    first = short.Max(short.Sub(short.Cast(ends, to=int(ir.DataType.INT64)), window - 1), 0)
    newest = short.Add(short.Unsqueeze(first, [1, 2]), short.Range(0, short.Gather(sizes, 2), 1))
    rows = short.Unsqueeze(short.Expand(newest, sizes), [3])
    present = [short.GatherND(cache, rows, batch_dims=2) for cache in grown]
    sides = {
        name: ir.Graph([], [described(each, past.dtype) for each in results], nodes=own.nodes, name=name)
        for name, own, results in (("then_branch", short, [y, *present]), ("else_branch", whole, attend(whole, True)))
    }
    y, *present = op.If(op.Less(op.Shape(past, start=2, end=3), window), **sides, outputs=3)
    for cache in present:
        cache.metadata_props[WINDOW] = str(window)
    return y, *present


@translates(_ops.block_matmul)
def block_matmul(
    op: Builder,
    x: ir.Value,
    packed: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    bias: ir.Value | None,
    bits: int,
    exact: bool,
) -> ir.Value:
    (rows, *row), blocks = sizes_of(packed), sizes_of(scale)[1]
    width, by_block = math.prod(row) * 8 // bits, packed if len(row) == 2 else op.Reshape(packed, [rows, blocks, -1])
    zeros = zero_point if zero_point is None or type_of(zero_point).is_integer() else op.cast(zero_point, type_of(x))
    inputs = without_omitted_inputs(x, by_block, op.cast(scale, type_of(x)), zeros)
    settings = {"K": width, "N": rows, "bits": bits, "block_size": width // blocks, "accuracy_level": 1 if exact else 4}
    y = op.MatMulNBits(*inputs, domain=RUNTIME_DOMAIN, **settings)
    return y if bias is None else op.Add(y, bias)  # Older CUDA kernels reject a bias input. The CPU's fuses this.


@translates(_ops.gated_experts)
def gated_experts(
    op: Builder,
    x: ir.Value,
    choices: ir.Value,
    shares: ir.Value,
    up: ir.Value,
    up_scale: ir.Value,
    up_zero_point: ir.Value | None,
    up_bias: ir.Value | None,
    down: ir.Value,
    down_scale: ir.Value,
    down_zero_point: ir.Value | None,
    down_bias: ir.Value | None,
    bits: int,
    alpha: float,
    beta: float,
    limit: float | None,
    exact: bool,
) -> ir.Value:
    """Write QMoE. It chooses the experts itself, so it is given scores that leave it no other choice."""
    (count, _, blocks), dtype = sizes_of(up_scale), type_of(x)
    zeros = op.Expand(np.float32(0), op.Concat(op.Shape(choices, end=1), [count], axis=0))
    scores, mixing = (
        op.cast(described(op.ScatterElements(zeros, choices, values, axis=1, reduction="add"), FLOAT), dtype)
        for values in (op.Expand(np.float32(1), op.Shape(choices)), op.cast(shares, FLOAT))
    )
    weights = up, op.cast(up_scale, dtype), up_bias, down, op.cast(down_scale, dtype), down_bias, None, None, None
    return op.QMoE(
        *(x, scores, *weights, up_zero_point, down_zero_point, None, mixing),
        domain=RUNTIME_DOMAIN,
        k=sizes_of(choices)[1],
        expert_weight_bits=bits,
        block_size=sizes_of(x)[1] // blocks,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=alpha,
        activation_beta=beta,
        swiglu_limit=limit,
        normalize_routing_weights=0,
        accuracy_level=None if exact else 4,
    )


@translates(_ops.table_matmul)
def table_matmul(
    op: Builder, x: ir.Value, packed: ir.Value, scale: ir.Value, table: str, block: int, outputs: int
) -> ir.Value:
    settings = {"K": sizes_of(x)[-1], "N": outputs, "block_size": block, "quant_type": int(table == "nf4")}
    return op.MatMulBnb4(x, packed, op.cast(scale, type_of(x)), domain=RUNTIME_DOMAIN, **settings)


@translates(_ops.block_gather)
def block_gather(
    op: Builder,
    packed: ir.Value,
    indices: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    bits: int,
    dtype: ir.DataType = FLOAT,
) -> ir.Value:
    (count, *row), blocks, scale = sizes_of(packed), sizes_of(scale)[1], op.cast(scale, dtype)
    width = math.prod(row) * 8 // bits
    if len(row) == 1:
        # That operator gives zeros for an index out of range, where Gather stops, as PyTorch does.
        inputs = without_omitted_inputs(packed, op.Gather(op.Range(0, count, 1), indices), scale, zero_point)
        layout = {"bits": bits, "block_size": width // blocks, "gather_axis": 0, "quantize_axis": 1}
        return op.GatherBlockQuantized(*inputs, domain=RUNTIME_DOMAIN, **layout)
    # A matmul's weight. That operator would need it reshaped, and other providers take only constants.
    return gather_by_plain_operators(op, packed, indices, scale, zero_point, bits, dtype)


def gather_by_plain_operators(
    op: Builder,
    packed: ir.Value,
    indices: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    bits: int,
    dtype: ir.DataType = FLOAT,
) -> ir.Value:
    """Look packed rows up with Gather, and dequantize only those."""
    blocks, leading = sizes_of(scale)[1], [0] * len(sizes_of(indices))

    def numbers(table: ir.Value, count: int) -> ir.Value:
        rows = described(op.Gather(table, indices), ir.DataType.UINT8, [*sizes_of(indices), *sizes_of(table)[1:]])
        return op.Cast(rows, to=int(dtype)) if bits == 8 else unpack(op, rows, bits, count, dtype)

    width = math.prod(sizes_of(packed)[1:]) * 8 // bits
    codes = numbers(packed, sizes_of(packed)[-1] * 8 // bits)
    codes = codes if len(sizes_of(packed)) == 3 else op.Reshape(codes, [*leading, blocks, width // blocks])
    middle = dtype.numpy().type(2 ** (bits - 1))
    zeros = middle if zero_point is None else op.Unsqueeze(numbers(zero_point, blocks), [-1])
    values = op.Mul(op.Sub(codes, zeros), op.Unsqueeze(op.Gather(op.cast(scale, dtype), indices), [-1]))
    return op.Reshape(values, [*leading, width])


@translates(_ops.block_gather_half)
def block_gather_half(
    op: Builder, packed: ir.Value, indices: ir.Value, scale: ir.Value, zero_point: ir.Value | None, bits: int
) -> ir.Value:
    return block_gather(op, packed, indices, scale, zero_point, bits, ir.DataType.FLOAT16)


@translates(_ops.fused_attention)
def fused_attention(
    op: Builder, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, heads: int, scale: float
) -> ir.Value:
    inputs = without_omitted_inputs(query, key, value, None, None, bias)
    return op.MultiHeadAttention(*inputs, domain=RUNTIME_DOMAIN, num_heads=heads, scale=scale)


def _with_heads_joined(op: Builder, x: ir.Value) -> ir.Value:
    """Return `[batch, length, heads * width]`, from before the heads were split if that is at hand."""
    whole = split.inputs[0] if (split := producer(x, "Reshape", "Unsqueeze")) else None
    if whole is not None and whole.shape is not None and sizes_of(whole)[:-1] == sizes_of(x)[:2]:
        return whole
    return op.Reshape(x, [0, 0, -1])


@translates(_ops.linear_attention)
def linear_attention(
    op: Builder,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    state: ir.Value,
    decay: ir.Value,
    rate: ir.Value | None,
) -> tuple[ir.Value, ir.Value]:
    heads, rule = sizes_of(value)[2], "gated" if rate is None else "gated_delta"
    *operands, decays = (_with_heads_joined(op, each) for each in (query, key, value, decay))
    rates = [] if rate is None else [_with_heads_joined(op, rate)]
    settings = {"q_num_heads": sizes_of(query)[2], "kv_num_heads": heads, "scale": 1.0, "update_rule": rule}
    y, last = op.LinearAttention(*operands, state, decays, *rates, outputs=2, domain=RUNTIME_DOMAIN, **settings)
    return op.Reshape(y, [0, 0, heads, -1]), last


@translates(_ops.fused_recurrence)
def fused_recurrence(op: Builder, *layer: Any) -> list[ir.Value]:
    """Use DynamicQuantizeLSTM for a layer that has scales and zero points."""
    *_, parameters, _ = layer

    def on_integers(*inputs: ir.Value | None, **settings: object) -> Sequence[ir.Value]:
        by_direction = (op.Unsqueeze(value, [0]) for value in parameters)
        return op.DynamicQuantizeLSTM(*inputs, None, *by_direction, domain=RUNTIME_DOMAIN, **settings)

    layer += (on_integers if parameters else None,)
    return _recurrent.fused_recurrence(op, *layer)
