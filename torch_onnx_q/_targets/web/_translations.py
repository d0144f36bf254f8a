"""These translations take the place of ONNX Runtime's where those would move data between the CPU and the GPU."""

import inspect
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import CANNOT_SERVE, Builder, type_of
from torch_onnx_q._ops._transformer import MASK_OF_ANOTHER_WIDTH
from torch_onnx_q._targets.onnxruntime import _translations as of_onnxruntime
from torch_onnx_q._torchlib import _affine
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


# The WebAssembly of transformers.js has no GatherBlockQuantized.
translates(_ops.block_gather)(of_onnxruntime.gather_by_plain_operators)


@translates(_ops.block_gather_half)
def block_gather_half(
    op: Builder, packed: ir.Value, indices: ir.Value, scale: ir.Value, zero_point: ir.Value | None, bits: int
) -> ir.Value:
    return of_onnxruntime.gather_by_plain_operators(op, packed, indices, scale, zero_point, bits, ir.DataType.FLOAT16)


@translates(_ops.general_cached_attention)
def cached_attention(op: Builder, *arguments: object) -> Sequence[ir.Value]:
    """Ask for a smooth softmax, with a sink that takes nothing. That keeps WebGPU from its flash attention.

    From 32 new tokens on, that kernel is wrong on adapters whose subgroups have four lanes.
    """
    call = inspect.signature(of_onnxruntime.cached_attention).bind(op, *arguments).arguments
    if call.get("sinks") is None:
        dtype = type_of(call["past_key"]).numpy()
        call["sinks"] = op.value(np.full(call["heads"], np.finfo(dtype).min / 2, dtype))
    return of_onnxruntime.cached_attention(**call, smooth_softmax=1)


@translates(_ops.quantize_dynamic)
def quantize_dynamic(op: Builder, x: ir.Value, levels: int, scale_of_zeros: bool) -> Sequence[ir.Value]:
    """Find the range in float32, since the web build lacks float64. A scale may differ in its last bit."""
    return _affine.quantize_dynamic(op, x, levels, scale_of_zeros, ir.DataType.FLOAT)
