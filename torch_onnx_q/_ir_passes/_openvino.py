"""Keeps OpenVINO's low-precision rewrites from changing the model."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, constant_array, producer, rewrite, settings_of

_SMALLEST_SCALE = 1e-4  # Observers give a value that was always zero the scale 1.2e-7.


def spell_out_tiny_scales(model: ir.Model) -> None:
    """DequantizeLinear(QuantizeLinear(x))  ->  Clip(Round(x / scale)) * scale, for a tiny scale

    OpenVINO would divide the biases around it by that scale, and then lose them or fail to compile.
    """
    for node in list(all_nodes(model)):
        quantizer = producer(node.inputs[0], "QuantizeLinear") if node.op_type == "DequantizeLinear" else None
        if quantizer is None:
            continue
        quantizing, dequantizing = (list(map(constant_array, each.inputs[1:])) for each in (quantizer, node))
        is_static = all(
            len(grid) == 2 and all(part is not None for part in grid) for grid in (quantizing, dequantizing)
        )
        if is_static and quantizing[0].max() < _SMALLEST_SCALE:
            rewrite(node, functools.partial(_in_floats, quantizer.inputs[0], quantizing, dequantizing))


def _in_floats(x: ir.Value, quantizing: list[np.ndarray], dequantizing: list[np.ndarray], op: Builder) -> ir.Value:
    scale, zero_point = quantizing
    limits = np.iinfo(zero_point.dtype)
    codes = op.Add(op.Round(op.Div(x, scale)), zero_point.astype(np.float32))
    codes = op.Clip(codes, np.float32(limits.min), np.float32(limits.max))
    return op.Mul(op.Sub(codes, dequantizing[1].astype(np.float32)), dequantizing[0])


def keep_padding_out_of_averages(model: ir.Model) -> None:
    """A pool that counts its padding  ->  one that does not, times the share of each window that is no padding

    OpenVINO would pad the codes with 0, and not with the zero point. It does so with a Pad before the pool too.
    """
    for node in list(all_nodes(model)):
        is_padded = node.op_type == "AveragePool" and any(node.attributes.get_ints("pads", ()))
        if is_padded and node.attributes.get_int("count_include_pad") and producer(node.inputs[0], "DequantizeLinear"):
            rewrite(node, functools.partial(_without_padding, node))


def _without_padding(pool: ir.Node, op: Builder) -> ir.Value:
    x = pool.inputs[0]
    ones = op.Expand(np.float32(1), op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    return op.Mul(
        op.AveragePool(x, **settings_of(pool, "count_include_pad")), op.AveragePool(ones, **settings_of(pool))
    )
