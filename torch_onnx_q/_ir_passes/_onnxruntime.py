"""Keeps ONNX Runtime's default optimizations from changing the model, or slowing it."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from torch_onnx_q._onnx_graph import Builder, all_nodes, producer

# ONNX Runtime moves a DequantizeLinear past these, or removes them, before it looks for its patterns.
_SEEN_THROUGH = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Relu", "Clip", "Identity")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def prevent_unfaithful_rewrites(model: ir.Model) -> None:
    """DequantizeLinear  ->  Cast, Sub, Mul, where ONNX Runtime would otherwise

    - merge it and the QuantizeLinear after it with the pair before, under new parameters,
    - quantize the float weight of the layer that it feeds, or round that layer's float bias,
    - choose a quantized kernel that is wrong, or
    - take it for a weight and quantize the other operand of a MatMul.
    """
    for node in list(all_nodes(model)):
        if node.op_type == "QuantizeLinear" or _has_faulty_kernel(node):
            _spell_out(node, 0)
        elif node.op_type in _LAYERS and not all(_dequantizer(value) for value in node.inputs if value is not None):
            for position in range(len(node.inputs)):
                _spell_out(node, position)


def avoid_slow_fusions(model: ir.Model) -> None:
    """Add -> LayerNormalization  ->  Sum -> LayerNormalization

    ONNX Runtime would fuse the two into SkipLayerNormalization, whose CPU kernel is several times slower than both.
    """
    for node in all_nodes(model):
        add = producer(node.inputs[0], "Add") if node.op_type == "LayerNormalization" else None
        if add and add.outputs[0].dtype == ir.DataType.FLOAT and not any(v.is_initializer() for v in add.inputs):
            add.op_type = "Sum"


def _has_faulty_kernel(node: ir.Node) -> bool:
    """QLinearAveragePool miscounts under `ceil_mode`, and QLinearSoftmax wraps around on int8 in release 1.24."""
    if node.op_type == "Softmax" and (source := producer(node.inputs[0], "DequantizeLinear")):
        return source.inputs[0].dtype == ir.DataType.INT8
    return node.op_type == "AveragePool" and bool(node.attributes.get_int("ceil_mode"))


def _dequantizer(value: Any) -> tuple[ir.Node, list[ir.Node]] | None:
    """The DequantizeLinear behind a value, and the nodes in between."""
    between = []
    while node := producer(value, *_SEEN_THROUGH):
        between.append(node)
        value = node.inputs[0]
    found = producer(value, "DequantizeLinear")
    return found and (found, between)


def _spell_out(user: ir.Node, position: int) -> None:
    found = _dequantizer(user.inputs[position])
    if found is None:
        return
    node, between = found
    codes, scale, *zero_point = node.inputs
    if scale.shape is not None and len(scale.shape):  # type: ignore[union-attr]
        return
    op = Builder()
    values = op.Cast(codes, to=int(ir.DataType.FLOAT))
    if zero_point:
        values = op.Sub(values, op.Cast(zero_point[0], to=int(ir.DataType.FLOAT)))
    values = op.Mul(values, scale)
    values.type, values.shape = node.outputs[0].type, node.outputs[0].shape
    for added in op.nodes:
        added.metadata_props.update(node.metadata_props)
    node.graph.insert_after(node, op.nodes)  # type: ignore[union-attr]
    reader, index = (between[-1], 0) if between else (user, position)
    reader.replace_input_with(index, values)
