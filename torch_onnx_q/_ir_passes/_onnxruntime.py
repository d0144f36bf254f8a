"""Keeps ONNX Runtime's default optimizations from changing the model, or slowing it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, constant_array, producer

# ONNX Runtime moves a DequantizeLinear past these, or removes them, before it looks for its patterns.
_SEEN_THROUGH = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Relu", "Clip"),
    *("Identity", "Dropout", "Cast", "Expand", "Pad"),
)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # It removes these too, with such an operand.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def prevent_unfaithful_rewrites(model: ir.Model) -> None:
    """DequantizeLinear  ->  Cast, Sub, Mul, where ONNX Runtime would otherwise

    - merge it and the QuantizeLinear after it with the pair before, under new parameters,
    - quantize the float weight of the layer that it feeds, or round that layer's float bias,
    - choose a quantized kernel that is wrong, or
    - take it for a weight and quantize the other operand of a MatMul.

    Add  ->  Sum, where it would make a bias of an operand that is none.
    """
    for node in list(all_nodes(model)):
        if node.op_type == "QuantizeLinear" or _has_faulty_kernel(node):
            _spell_out(node, 0)
        elif node.op_type in _LAYERS and not all(_dequantizer(value) for value in node.inputs if value is not None):
            for position in range(len(node.inputs)):
                _spell_out(node, position)
        elif node.op_type == "Add" and any(_takes_for_bias(*pair) for pair in (node.inputs, node.inputs[::-1])):
            node.op_type = "Sum"
        if node.op_type == "MaxPool" and producer(node.inputs[0], "Pad"):
            _set_apart(node, 0)  # Release 1.24 hands a Pad's zeros to the pool, whose own padding is not zero.


def avoid_slow_fusions(model: ir.Model) -> None:
    """Add -> LayerNormalization  ->  Sum -> LayerNormalization

    ONNX Runtime would fuse the two into SkipLayerNormalization, whose CPU kernel is several times slower than both.
    """
    for node in all_nodes(model):
        add = producer(node.inputs[0], "Add") if node.op_type == "LayerNormalization" else None
        if add and add.outputs[0].dtype == ir.DataType.FLOAT and not any(map(_needs_add, add.inputs)):
            add.op_type = "Sum"


def _needs_add(operand: Any) -> bool:
    """A bias fuses through Add only. And a Gemm without one would absorb a Sum, and then stay float."""
    gemm = producer(operand, "Gemm")
    return operand.is_initializer() or (gemm is not None and len(gemm.inputs) < 3)


def _has_faulty_kernel(node: ir.Node) -> bool:
    """QLinearAveragePool miscounts under `ceil_mode`. Release 1.24 also fails on cubic Resize, and some Softmax."""
    if node.op_type == "Resize":
        return node.attributes.get_string("mode") == "cubic"
    if node.op_type == "Softmax" and (source := producer(node.inputs[0], "DequantizeLinear")):
        return source.inputs[0].dtype == ir.DataType.INT8 or _overflows(node)
    return node.op_type == "AveragePool" and bool(node.attributes.get_int("ceil_mode"))


def _overflows(softmax: Any) -> bool:
    """QLinearSoftmax divides a table that peaks at `largest float / length / e**5` by the output's scale."""
    shape = softmax.inputs[0].shape
    length = shape[softmax.attributes.get_int("axis", -1)] if shape else None
    quantizers = (user for user in softmax.outputs[0].consumers() if user.op_type == "QuantizeLinear")
    scales = (constant_array(quantizer.inputs[1]) for quantizer in quantizers)
    return any(s is not None and s.min() * (length if isinstance(length, int) else 1) * 128 < 1 for s in scales)


def _takes_for_bias(product: Any, addend: Any) -> bool:
    """After a QDQ MatMul it would round the addend. After a scaled MatMulInteger it would not broadcast to it."""
    if matmul := producer(product, "MatMul"):
        return all(map(_dequantizer, matmul.inputs))
    scaling = producer(product, "Mul")
    cast = scaling and producer(scaling.inputs[0], "Cast")
    if not (cast and producer(cast.inputs[0], "MatMulInteger")) or not product.shape or not addend.shape:
        return False
    return len(addend.shape) > len(product.shape) or product.shape[-1] == 1 != addend.shape[-1]


def _set_apart(node: ir.Node, position: int) -> None:
    """No fusion looks through a Concat, and one of a single tensor changes nothing."""
    op, source = Builder(), node.inputs[position]
    assert source is not None
    joined = op.Concat(source, axis=0)
    joined.type, joined.shape = source.type, source.shape
    node.replace_input_with(position, joined)
    node.graph.insert_before(node, op.nodes)  # type: ignore[union-attr]


def avoid_crashes(model: ir.Model) -> None:
    _keep_casts_from_products(model)
    _keep_shared_scalings(model)
    _hide_sizes_from_transforms(model)


def _keep_shared_scalings(model: ir.Model) -> None:
    """ONNX Runtime folds two scalings in a row into a MatMul and removes both, while a Transpose reads the first."""
    for second in list(filter(_is_scaling, all_nodes(model))):
        for position, value in enumerate(second.inputs):
            first = producer(value, "Mul", "Div")
            is_shared = first and _is_scaling(first) and any(n.op_type == "Transpose" for n in first.successors())
            if is_shared and any(user.op_type == "MatMul" for user in second.successors()):
                _set_apart(second, position)


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type in ("Mul", "Div") and any(map(_is_number, node.inputs))


def _hide_sizes_from_transforms(model: ir.Model) -> None:
    """ONNX infers that an inverse DFT of computed length keeps its size, so the runtime reuses the input's buffer."""
    for node in [node for node in all_nodes(model) if node.op_type == "DFT" and len(node.inputs) > 1]:
        source, length = node.inputs[:2]
        is_real = node.attributes.get_int("inverse") and node.attributes.get_int("onesided")
        if not is_real or length is None or constant_array(length) is not None:
            continue
        op = Builder()
        node.replace_input_with(0, op.Reshape(source, op.Abs(op.Shape(source))))  # Inference stops at Abs.
        node.graph.insert_before(node, op.nodes)  # type: ignore[union-attr]
        stale = list(node.outputs)  # PyTorch's optimizer may have written that inference down.
        while stale:
            value = stale.pop()
            if value.shape is not None and not value.is_graph_output():
                value.shape = None
                stale += [output for user in value.consumers() for output in user.outputs]


def _keep_casts_from_products(model: ir.Model) -> None:
    """Transpose -> Cast -> MatMul  ->  Transpose -> Cast -> Concat -> MatMul, if the batch axis moves

    ONNX Runtime ends the process as it fuses the three. It sees through scalings between them.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "MatMul"]:
        for position, value in enumerate(node.inputs):
            casts = [step for step in _steps_back(value) if step.op_type == "Cast"]
            if casts and any(map(_moves_the_batch, _steps_back(casts[0].inputs[0]))):
                _set_apart(node, position)


def _steps_back(value: ir.Value | None) -> Iterator[ir.Node]:
    """The nodes behind a value that ONNX Runtime may remove, merge or fold into a MatMul."""
    while (node := producer(value, "Cast", "Transpose", "Identity", "Dropout", "Expand", *_NEUTRAL)) is not None:
        yield node
        sources = node.inputs if node.op_type in _NEUTRAL else node.inputs[:1]
        varying = [source for source in sources if not _is_number(source)]
        value = varying[0] if len(varying) == 1 else None


def _is_number(value: ir.Value | None) -> bool:
    cast = producer(value, "Cast")
    source = cast.inputs[0] if cast else value
    if (constant := producer(source, "Constant")) is not None:  # `get_const_tensor` would rename PyTorch's tensor.
        (attribute,) = constant.attributes.values()
        return (attribute.value.size if attribute.name == "value" else np.size(attribute.value)) == 1
    return source is not None and source.const_value is not None and source.const_value.size == 1


def _moves_the_batch(node: ir.Node) -> bool:
    order = node.attributes.get_ints("perm") if node.op_type == "Transpose" else None
    return order is not None and len(order) > 2 and order[0] != 0


def _passed_through(node: ir.Node) -> int | None:
    """The input of a node that ONNX Runtime may see in its output."""
    if node.op_type not in _NEUTRAL:
        return 0 if node.op_type in _SEEN_THROUGH else None
    for position in (0, 1):
        other = constant_array(node.inputs[1 - position])
        if other is not None and other.size == 1 and other.item() == _NEUTRAL[node.op_type]:
            return position
    return None


def _dequantizer(value: Any) -> tuple[ir.Node, tuple[ir.Node, int] | None] | None:
    """The DequantizeLinear behind a value, and the node in between that reads it, with the position."""
    reader = None
    while (node := value.producer()) is not None and (position := _passed_through(node)) is not None:
        reader, value = (node, position), node.inputs[position]
    found = producer(value, "DequantizeLinear")
    return found and (found, reader)


def _spell_out(user: ir.Node, position: int) -> None:
    found = user.inputs[position] is not None and _dequantizer(user.inputs[position])
    if not found:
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
    reader, index = between or (user, position)
    reader.replace_input_with(index, values)
