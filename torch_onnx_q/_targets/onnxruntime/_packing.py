"""These passes let ONNX Runtime pack a weight for MatMulNBits, and pack it right."""

import functools

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    described,
    insert_before,
    is_packed_matmul,
    operands,
    producer,
    rewrite,
    settings_of,
    sizes_of,
)
from torch_onnx_q._targets.onnxruntime._rewrites import set_apart

_ON_INT8_INPUTS = 4  # An accuracy level.


def keep_matmuls_packed(model: ir.Model) -> None:
    """Put a Concat after the MatMul of DequantizeLinear -> MatMul -> Relu, Clip or QuantizeLinear.

    ONNX Runtime would take them for a static layer, fuse nothing, and dequantize the weight on each call.
    """
    for node in [node for node in all_nodes(model) if node.op_type in ("Relu", "Clip", "QuantizeLinear")]:
        if is_packed_matmul(operands(node)[0].producer()):
            set_apart(node, 0)


def give_matmuls_their_own_weights(model: ir.Model) -> None:
    """Put no-op Transposes before DequantizeLinear(w) -> MatMul, if w is shared or in an outer graph.

    ONNX Runtime would not pack the first, and fails on the second. It folds the Transposes first, each into a copy.
    """
    latest: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}

    def copy(op: Builder, graph: ir.Graph | None, value: ir.Value) -> ir.Value:
        """Copy from the latest copy, since ONNX Runtime would merge two Transposes of one value."""
        order = [0, 1] if len(sizes_of(value)) == 2 else None
        copied = described(op.Transpose(latest.get((graph, value), value), perm=order), value.dtype, sizes_of(value))
        latest[graph, value] = copied
        return copied

    for matmul in list(filter(_lacks_its_own_weight, all_nodes(model))):
        graph, dequantizer, op = matmul.graph, producer(matmul.inputs[1], "DequantizeLinear"), Builder()
        copies = [copy(op, graph, value) for value in operands(dequantizer)]
        matmul.replace_input_with(1, op.DequantizeLinear(*copies, **settings_of(dequantizer)))
        for added in op.nodes:
            added.metadata_props.update(dequantizer.metadata_props)
        insert_before(matmul, op)


def _lacks_its_own_weight(matmul: ir.Node) -> bool:
    if not is_packed_matmul(matmul):
        return False
    parts = operands(producer(matmul.inputs[1], "DequantizeLinear"))
    dequantizers = (node for node in parts[0].consumers() if node.op_type == "DequantizeLinear")
    is_shared = sum(len(node.outputs[0].uses()) for node in dequantizers) > 1
    return is_shared or any(part.graph is not matmul.graph for part in parts)


def widen_unsafe_float16_matmuls(model: ir.Model) -> None:
    """Widen a float16 matmul on int8 inputs to float32, if it is in a subgraph or shares its scales.

    ONNX Runtime may widen it itself. It then fails to fold the cast of such scales, and packs the weight without them.
    """
    for node in list(all_nodes(model)):
        is_inner = node.graph is not model.graph
        if node.op_type == "MatMulNBits" and node.attributes.get_int("accuracy_level") == _ON_INT8_INPUTS:
            scale = operands(node)[2]
            if scale.dtype == ir.DataType.FLOAT16 and (is_inner or len(scale.uses()) > 1):
                rewrite(node, functools.partial(_widened_kernel, node))
        elif is_inner and is_packed_matmul(node):
            dequantizer = producer(node.inputs[1], "DequantizeLinear")
            if operands(dequantizer)[1].dtype == ir.DataType.FLOAT16:
                rewrite(node, functools.partial(_widened_matmul, node, dequantizer))


def _widened(op: Builder, node: ir.Node) -> ir.Value:
    inputs = [
        op.cast(value, ir.DataType.FLOAT) if value.dtype == ir.DataType.FLOAT16 else value for value in operands(node)
    ]
    return getattr(op, node.op_type)(*inputs, domain=node.domain, **settings_of(node))


def _widened_kernel(kernel: ir.Node, op: Builder) -> ir.Value:
    return op.Cast(_widened(op, kernel), to=int(ir.DataType.FLOAT16))


def _widened_matmul(matmul: ir.Node, dequantizer: ir.Node, op: Builder) -> ir.Value:
    y = op.MatMul(op.cast(operands(matmul)[0], ir.DataType.FLOAT), _widened(op, dequantizer))
    return op.Cast(y, to=int(ir.DataType.FLOAT16))


# They go by where a matmul stands, so a merged graph needs them again.
PACKING_PASSES = (widen_unsafe_float16_matmuls, give_matmuls_their_own_weights)
