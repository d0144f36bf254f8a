"""These passes keep ONNX Runtime's default optimizations from changing the model."""

import itertools
from typing import cast

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    insert_after,
    insert_before,
    operands,
    producer,
)

# ONNX Runtime moves a DequantizeLinear past these, or removes them, before it looks for its patterns.
_SEEN_THROUGH = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Relu", "Clip"),
    *("Identity", "Dropout", "Cast", "Expand", "Pad"),
)
NEUTRAL_OPERANDS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # It removes these too, with such an operand.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def prevent_unfaithful_rewrites(model: ir.Model) -> None:
    """Put a LeakyRelu with a slope of 1 after a DequantizeLinear, where ONNX Runtime would otherwise

    - merge it and the QuantizeLinear after it with the pair before, under new parameters,
    - quantize the float weight of the layer that it feeds, or round that layer's float bias,
    - choose a quantized kernel that is wrong, or
    - take it for a weight and quantize the other operand of a MatMul.

    Replace Add with Sum, where it would make a bias of an operand that is none.
    """
    for node in list(all_nodes(model)):
        if node.op_type == "QuantizeLinear" or _has_faulty_kernel(node):
            _hide_dequantizer(node, 0)
        elif node.op_type in _LAYERS and not all(map(_dequantizer, operands(node))):
            for position in range(len(node.inputs)):
                _hide_dequantizer(node, position)
        elif node.op_type == "Add" and any(itertools.starmap(_takes_for_bias, itertools.permutations(operands(node)))):
            node.op_type = "Sum"
        if node.op_type == "MaxPool" and producer(node.inputs[0], "Pad"):
            set_apart(node, 0)  # Release 1.27 hands a Pad's zeros to the pool, whose own padding is not zero.


def _has_faulty_kernel(node: ir.Node) -> bool:
    """Tell whether QLinearAveragePool would miscount under `ceil_mode`, or release 1.27 would overflow in a Softmax."""
    if node.op_type == "Softmax" and (source := producer(node.inputs[0], "DequantizeLinear")):
        return source.inputs[0].dtype == ir.DataType.INT8 or _overflows(node)
    return node.op_type == "AveragePool" and bool(node.attributes.get_int("ceil_mode"))


def _overflows(softmax: ir.Node) -> bool:
    """Tell whether the output's scale is too small for a table that peaks at `largest float / length / e**5`."""
    shape = operands(softmax)[0].shape
    length = shape[softmax.attributes.get_int("axis", -1)] if shape else None
    quantizers = (user for user in softmax.outputs[0].consumers() if user.op_type == "QuantizeLinear")
    scales = (constant_array(quantizer.inputs[1]) for quantizer in quantizers)
    least_length = length if isinstance(length, int) else 1
    return any(scale is not None and scale.min() * least_length * 128 < 1 for scale in scales)


def _takes_for_bias(result: ir.Value, addend: ir.Value) -> bool:
    """Tell whether the addend would be fused: rounded after a QDQ MatMul, not broadcast to after a MatMulInteger."""
    if matmul := producer(result, "MatMul"):
        return all(map(_dequantizer, matmul.inputs))
    scaling = producer(result, "Mul")
    cast = scaling and producer(scaling.inputs[0], "Cast")
    if not (cast and producer(cast.inputs[0], "MatMulInteger")) or not result.shape or not addend.shape:
        return False
    return len(addend.shape) > len(result.shape) or result.shape[-1] == 1 != addend.shape[-1]


def set_apart(node: ir.Node, position: int) -> None:
    """Pass an input through a Concat of one tensor, which changes nothing, and which no fusion looks through."""
    op, source = Builder(), node.inputs[position]
    assert source is not None
    joined = op.Concat(source, axis=0)
    joined.type, joined.shape = source.type, source.shape
    node.replace_input_with(position, joined)
    insert_before(node, op)


def _passed_through(node: ir.Node) -> int | None:
    """Return the position of the input that ONNX Runtime may see in a node's output."""
    if node.op_type not in NEUTRAL_OPERANDS:
        return 0 if node.op_type in _SEEN_THROUGH else None
    for position in (0, 1):
        other = constant_array(node.inputs[1 - position])
        if other is not None and other.size == 1 and other.item() == NEUTRAL_OPERANDS[node.op_type]:
            return position
    return None


def _dequantizer(value: ir.Value) -> tuple[ir.Node, tuple[ir.Node, int] | None] | None:
    """Return the DequantizeLinear behind a value, and the node in between that reads it, with the position."""
    reader = None
    while (node := value.producer()) is not None and (position := _passed_through(node)) is not None:
        reader, value = (node, position), cast(ir.Value, node.inputs[position])
    found = producer(value, "DequantizeLinear")
    return found and (found, reader)


def _hide_dequantizer(user: ir.Node, position: int) -> None:
    """Hide it behind a LeakyRelu, the no-op that Qualcomm's NPU takes and that neither it nor the CPU removes."""
    value = user.inputs[position]
    if value is None or (found := _dequantizer(value)) is None:
        return
    node, between = found
    codes, scale, *_ = operands(node)
    if scale.shape is not None and len(scale.shape):
        return
    op = Builder()
    values = _folded_at_load(op, node) if codes.is_initializer() else op.LeakyRelu(node.outputs[0], alpha=1.0)
    values.type, values.shape = node.outputs[0].type, node.outputs[0].shape
    for added in op.nodes:
        added.metadata_props.update(node.metadata_props)
    insert_after(node, op)
    reader, index = between or (user, position)
    reader.replace_input_with(index, values)


def _folded_at_load(op: Builder, dequantizer: ir.Node) -> ir.Value:
    codes, scale, *zero_point = operands(dequantizer)
    values = op.Cast(codes, to=int(ir.DataType.FLOAT))
    if zero_point:
        values = op.Sub(values, op.Cast(zero_point[0], to=int(ir.DataType.FLOAT)))
    return op.Mul(values, scale)
