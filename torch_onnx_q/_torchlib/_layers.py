"""These functions translate layers on integer codes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import Builder, sizes_of, type_of
from torch_onnx_q._torchlib._affine import DOUBLE, FLOAT, as_scalar, is_single
from torch_onnx_q._torchlib._registry import translates

INT32 = ir.DataType.INT32


def without_omitted_inputs(*inputs: ir.Value | None) -> list[ir.Value | None]:
    """Drop the optional inputs at the end that are left out."""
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
    """Write MatMulInteger and scale it. With one scale, ONNX Runtime fuses that into MatMulIntegerToFloat."""
    per_row_zeros = zero_point is not None and not is_single(zero_point)
    shared_zero = None if zero_point is None or per_row_zeros else op.cast(as_scalar(op, zero_point), type_of(codes))
    sums = op.MatMulInteger(*without_omitted_inputs(codes, weight, shared_zero, weight_zero))
    if zero_point is not None and per_row_zeros:
        # ONNX Runtime takes one zero point. A row of ones gives the column sums to correct with.
        ones = op.ConstantOfShape([1, sizes_of(weight)[0]], value=ir.tensor(np.ones(1, np.uint8)))
        columns = op.MatMulInteger(*without_omitted_inputs(ones, weight, None, weight_zero))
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
    """Take differences of a running total. In float64, cancellation stays below float32's precision."""
    totals = op.CumSum(op.Pad(op.Cast(rows, to=int(DOUBLE)), [1, 0, 0, 0]), 0)
    return op.Cast(op.Sub(op.Gather(totals, ends), op.Gather(totals, starts)), to=int(FLOAT))


@translates(_ops.attention)
def attention(
    op: Builder, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None, causal: bool, scale: float
) -> ir.Value:
    """Write attention whose mask an FX pass has made a `bias`. Heads that share a key are stacked as its queries."""
    heads, groups = sizes_of(query)[1], sizes_of(key)[1]

    def regroup(x: ir.Value, count: int) -> ir.Value:
        return x if heads == groups else op.Reshape(x, [0, count, -1, 0])

    scores = op.MatMul(regroup(op.Mul(query, np.float32(scale)), groups), op.Transpose(key, perm=[0, 1, 3, 2]))
    if bias is not None:
        scores = regroup(op.Add(regroup(scores, heads), bias), groups)
    return regroup(op.MatMul(op.Softmax(scores, axis=-1), value), heads)
