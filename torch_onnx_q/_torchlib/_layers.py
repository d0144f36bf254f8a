"""Layers on integer codes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import RUNTIME_DOMAIN, Builder, described, sizes_of, type_of
from torch_onnx_q._torchlib._affine import DOUBLE, FLOAT, as_scalar, is_single, unpack
from torch_onnx_q._torchlib._registry import translates

INT32 = ir.DataType.INT32


def without_idle_inputs(*inputs: ir.Value | None) -> list[ir.Value | None]:
    """Without the optional ones at the end that are left out."""
    kept = list(inputs)
    while kept[-1] is None:
        kept.pop()
    return kept


@translates(_ops.integer_matmul)
def integer_matmul(
    op: Builder,
    codes: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    weight: ir.Value,
    weight_scale: ir.Value,
    weight_zero: ir.Value | None,
    bias: ir.Value | None,
) -> ir.Value:
    """With one scale, this is the pattern that ONNX Runtime fuses into MatMulIntegerToFloat."""
    per_row_zeros = zero_point is not None and not is_single(zero_point)
    shared_zero = None if zero_point is None or per_row_zeros else op.cast(as_scalar(op, zero_point), type_of(codes))
    sums = op.MatMulInteger(*without_idle_inputs(codes, weight, shared_zero, weight_zero))
    if (
        zero_point is not None and per_row_zeros
    ):  # ONNX Runtime takes one zero point. A row of ones gives the column sums to correct with.
        ones = op.ConstantOfShape([1, sizes_of(weight)[0]], value=ir.tensor(np.ones(1, np.uint8)))
        columns = op.MatMulInteger(*without_idle_inputs(ones, weight, None, weight_zero))
        sums = op.Sub(sums, op.Mul(op.cast(zero_point, INT32), op.Squeeze(columns, [0])))
    y = op.Cast(sums, to=int(FLOAT))
    if is_single(scale):
        y = op.Mul(y, op.Mul(op.cast(as_scalar(op, scale), FLOAT), weight_scale))
    else:
        y = op.Mul(op.Mul(y, op.cast(scale, FLOAT)), weight_scale)
    return y if bias is None else op.Add(y, bias)


@translates(_ops.sparse_linear)
def sparse_linear(
    op: Builder,
    x: ir.Value,
    columns: ir.Value,
    weight: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    axis: int,
) -> ir.Value:
    chosen = op.Reshape(op.NonZero(columns), [-1])
    values = op.Cast(op.Gather(weight, chosen, axis=axis), to=int(FLOAT))
    values = op.Transpose(values, perm=[1, 0]) if axis else values
    values = values if zero_point is None else op.Sub(values, op.cast(zero_point, FLOAT))
    return op.MatMul(op.Gather(x, chosen, axis=-1), op.Mul(values, scale))


@translates(_ops.requantizing_conv)
def requantizing_conv(
    op: Builder,
    codes: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    weight: ir.Value,
    weight_scale: ir.Value,
    weight_zero: ir.Value | None,
    bias: ir.Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> ir.Value:
    zeros = np.zeros(sizes_of(weight_scale), type_of(weight).numpy()) if weight_zero is None else weight_zero
    inputs = [codes, scale, zero_point, weight, weight_scale, zeros, scale, zero_point]
    if bias is not None:
        steps = op.Round(op.Div(bias, op.Mul(scale, weight_scale)))
        inputs.append(op.Cast(op.Clip(steps, np.float32(-(2**30)), np.float32(2**30)), to=int(INT32)))
    return op.QLinearConv(*inputs, strides=stride, pads=[*padding, *padding], dilations=dilation, group=groups)


@translates(_ops.segment_sum)
def segment_sum(op: Builder, rows: ir.Value, starts: ir.Value, ends: ir.Value) -> ir.Value:
    """Differences of a running total. In float64, cancellation stays below float32's precision."""
    totals = op.CumSum(op.Pad(op.Cast(rows, to=int(DOUBLE)), [1, 0, 0, 0]), 0)
    return op.Cast(op.Sub(op.Gather(totals, ends), op.Gather(totals, starts)), to=int(FLOAT))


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
    inputs = without_idle_inputs(x, by_block, op.cast(scale, type_of(x)), zeros)
    settings = {"K": width, "N": rows, "bits": bits, "block_size": width // blocks, "accuracy_level": 1 if exact else 4}
    y = op.MatMulNBits(*inputs, domain=RUNTIME_DOMAIN, **settings)
    return y if bias is None else op.Add(y, bias)  # Older CUDA kernels reject a bias input. The CPU's fuses this.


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
        inputs = without_idle_inputs(packed, op.Gather(op.Range(0, count, 1), indices), scale, zero_point)
        layout = {"bits": bits, "block_size": width // blocks, "gather_axis": 0, "quantize_axis": 1}
        return op.GatherBlockQuantized(*inputs, domain=RUNTIME_DOMAIN, **layout)

    # A matmul's weight. That operator would need it reshaped, and other providers take only constants.
    def numbers(table: ir.Value, count: int) -> ir.Value:
        rows = described(op.Gather(table, indices), ir.DataType.UINT8, [*sizes_of(indices), *sizes_of(table)[1:]])
        return op.Cast(rows if bits == 8 else unpack(op, rows, bits, count, ir.DataType.UINT8), to=int(dtype))

    middle = dtype.numpy().type(2 ** (bits - 1))
    zeros = middle if zero_point is None else op.Unsqueeze(numbers(zero_point, blocks), [-1])
    values = op.Mul(op.Sub(numbers(packed, width // blocks), zeros), op.Unsqueeze(op.Gather(scale, indices), [-1]))
    return op.Reshape(values, [0] * len(sizes_of(indices)) + [width])


@translates(_ops.block_gather_half)
def block_gather_half(
    op: Builder, packed: ir.Value, indices: ir.Value, scale: ir.Value, zero_point: ir.Value | None, bits: int
) -> ir.Value:
    return block_gather(op, packed, indices, scale, zero_point, bits, ir.DataType.FLOAT16)


@translates(_ops.attention)
def attention(
    op: Builder, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, causal: bool, scale: float
) -> ir.Value:
    """An FX pass has turned any mask into `bias`. Heads that share a key are stacked as its queries."""
    heads, groups = sizes_of(query)[1], sizes_of(key)[1]

    def regroup(x: ir.Value, count: int) -> ir.Value:
        return x if heads == groups else op.Reshape(x, [0, count, -1, 0])

    scores = op.MatMul(regroup(op.Mul(query, np.float32(scale)), groups), op.Transpose(key, perm=[0, 1, 3, 2]))
    if bias is not None:
        scores = regroup(op.Add(regroup(scores, heads), bias), groups)
    return regroup(op.MatMul(op.Softmax(scores, axis=-1), value), heads)


@translates(_ops.fused_attention)
def fused_attention(
    op: Builder, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, heads: int, scale: float
) -> ir.Value:
    inputs = without_idle_inputs(query, key, value, None, None, bias)
    return op.MultiHeadAttention(*inputs, domain=RUNTIME_DOMAIN, num_heads=heads, scale=scale)
