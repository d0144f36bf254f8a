"""This module keeps layers with full-range int8 weights on integer kernels that cannot saturate on any x86 CPU.

OpenVINO folds no choice by the CPU. It runs uint8 weights in float, and by default rounds their inputs again.
"""

import numpy as np
import onnx_ir as ir

from torch_onnx_q._fx_passes._layer_on_codes import LayerOnCodes
from torch_onnx_q._graph._onnx_graph import (
    MAY_SATURATE,
    Builder,
    all_nodes,
    constant_array,
    insert_before,
    operands,
    producer,
    settings_of,
    type_of,
)
from torch_onnx_q._graph._onnx_layers import dequantizer_of
from torch_onnx_q._ops._affine import can_saturate


def can_be_halved(layer: LayerOnCodes) -> bool:
    """Tell whether a layer's weight is symmetric, and each of its outputs reads all inputs."""
    zero_point, call = layer.weight.zero_point, layer.call
    is_dense = call.is_linear or (call.window.groups == 1 and not call.is_transposed)
    return is_dense and (zero_point is None or not zero_point.any())


def halve_saturating_weights(model: ir.Model) -> None:
    """Sum in two halves: layer(x, w)  ->  layer([x, x], [w // 2, w - w // 2]), for each that an FX pass marked

    OpenVINO makes the halves as it loads, so the file holds each weight once.
    """
    for node in list(all_nodes(model)):
        if node.metadata_props.pop(MAY_SATURATE, None) and node.op_type in ("Conv", "Gemm", "MatMul"):
            _halve(node)


def _halve(layer: ir.Node) -> None:
    x, weight, *_ = operands(layer)
    transpose, dequantizer = producer(weight, "Transpose"), dequantizer_of(weight)
    assert dequantizer is not None
    stored, *qparams = operands(dequantizer)
    codes = constant_array(stored)
    if not can_saturate(int(codes.min()), int(codes.max()), 255):
        return
    op = Builder()
    whole = op.cast(stored, ir.DataType.FLOAT)  # OpenVINO folds no arithmetic on int8 here.
    half = op.Floor(op.Mul(whole, np.float32(0.5)))
    halves = op.cast(op.Concat(half, op.Sub(whole, half), axis=1), type_of(stored))
    weight = op.DequantizeLinear(halves, *qparams, **settings_of(dequantizer))
    layer.replace_input_with(0, op.Concat(x, x, axis=1 if layer.op_type == "Conv" else -1))
    layer.replace_input_with(1, weight if transpose is None else op.Transpose(weight, **settings_of(transpose)))
    insert_before(layer, op)
    for unused in (transpose, dequantizer):
        if unused is not None and unused.graph is not None and not unused.outputs[0].uses():
            unused.graph.remove(unused, safe=True)
