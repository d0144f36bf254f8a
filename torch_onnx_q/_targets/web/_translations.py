"""These translations take the place of ONNX Runtime's where those would move data between the CPU and the GPU."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import CANNOT_SERVE, Builder, described, sizes_of, type_of
from torch_onnx_q._ops._transformer import MASK_OF_ANOTHER_WIDTH
from torch_onnx_q._targets.onnxruntime import _translations as of_onnxruntime
from torch_onnx_q._torchlib._layers import INT32
from torch_onnx_q._torchlib._registry import TranslationTable

TRANSLATIONS = TranslationTable(of_onnxruntime.TRANSLATIONS)
translates = TRANSLATIONS.translates


@translates(_ops.align_mask)
def align_mask(op: Builder, mask: ir.Value, tokens: ir.Value, past: ir.Value) -> ir.Value:
    """Only check the mask's width, by its sizes. No library for the browser passes one of fixed width."""
    width = op.Add(op.Shape(past, start=2, end=3), op.Shape(tokens, start=1, end=2))
    checked = op.Reshape(mask, op.Concat([0], width, axis=0))
    checked.producer().name = f"{CANNOT_SERVE}{MASK_OF_ANOTHER_WIDTH}."
    return checked


@translates(_ops.move_padding_last)
def move_padding_last(op: Builder, tokens: ir.Value, mask: ir.Value) -> Sequence[ir.Value]:
    """Count the new tokens from the mask, since a size would have to be copied to the GPU."""
    length, total = op.Shape(tokens, start=1, end=2), op.Shape(mask, start=1, end=2)
    first_new = op.Sub(total, length)
    past, new = op.Slice(mask, [0], first_new, [1]), op.Slice(mask, first_new, total, [1])
    new, order = op.TopK(new, length, axis=1, outputs=2)  # Equal values keep their order.
    ends = op.Sub(op.ReduceSum(op.Concat(past, op.Max(new, 1), axis=1), [1], keepdims=0), 1)
    lengths = op.Cast(ends, to=int(INT32)), op.Cast(op.Squeeze(total), to=int(INT32))
    return op.GatherElements(tokens, order, axis=1), op.Concat(past, new, axis=1), order, *lengths


@translates(_ops.block_gather)
def block_gather(
    op: Builder,
    packed: ir.Value,
    indices: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    bits: int,
    dtype: ir.DataType = ir.DataType.FLOAT,
) -> ir.Value:
    """Read a matmul's weight as a table too, reshaped as the file loads. WebGPU's Gather takes no bytes."""
    count, *row = sizes_of(packed)
    if len(row) > 1 and bits > 2:
        sizes = [count, math.prod(row)]
        packed = described(op.Reshape(packed, sizes), type_of(packed), sizes)
    return of_onnxruntime.block_gather(op, packed, indices, scale, zero_point, bits, dtype)


@translates(_ops.block_gather_half)
def block_gather_half(
    op: Builder, packed: ir.Value, indices: ir.Value, scale: ir.Value, zero_point: ir.Value | None, bits: int
) -> ir.Value:
    return block_gather(op, packed, indices, scale, zero_point, bits, ir.DataType.FLOAT16)
