"""These passes keep ONNX Runtime's default optimizations from ending the process, or from writing out of bounds."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    insert_before,
    producer,
)
from torch_onnx_q._targets.onnxruntime._rewrites import NEUTRAL_OPERANDS, set_apart


def keep_shared_scalings(model: ir.Model) -> None:
    """Separate two scalings in a row. ONNX Runtime folds both into a MatMul, even if a Transpose reads the first."""
    for second in list(filter(_is_scaling, all_nodes(model))):
        for position, value in enumerate(second.inputs):
            first = producer(value, "Mul", "Div")
            is_shared = first and _is_scaling(first) and any(n.op_type == "Transpose" for n in first.successors())
            if is_shared and any(user.op_type == "MatMul" for user in second.successors()):
                set_apart(second, position)


def _is_scaling(node: ir.Node) -> bool:
    return node.op_type in ("Mul", "Div") and any(map(_is_number, node.inputs))


def hide_sizes_from_transforms(model: ir.Model) -> None:
    """Hide the input shape of an inverse DFT of computed length. ONNX infers the same size, so its buffer is reused."""
    for node in [node for node in all_nodes(model) if is_inverse_real_transform(node) and len(node.inputs) > 1]:
        source, length = node.inputs[:2]
        if length is None or constant_array(length) is not None:
            continue
        op = Builder()
        node.replace_input_with(0, op.Reshape(source, op.Abs(op.Shape(source))))  # Inference stops at Abs.
        insert_before(node, op)
        stale = list(node.outputs)  # PyTorch's optimizer may have written that inference down.
        while stale:
            value = stale.pop()
            if value.shape is not None and not value.is_graph_output():
                value.shape = None
                stale += [output for user in value.consumers() for output in user.outputs]


def keep_casts_from_matmuls(model: ir.Model) -> None:
    """Put a Concat before the MatMul of Transpose -> Cast -> MatMul, if the batch axis moves.

    ONNX Runtime ends the process as it fuses the three. It sees through scalings between them.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "MatMul"]:
        for position, value in enumerate(node.inputs):
            casts = [step for step in _steps_back(value) if step.op_type == "Cast"]
            if casts and any(map(_moves_the_batch, _steps_back(casts[0].inputs[0]))):
                set_apart(node, position)


def _steps_back(value: ir.Value | None) -> Iterator[ir.Node]:
    """Yield the nodes behind a value that ONNX Runtime may remove, merge or fold into a MatMul."""
    while (
        node := producer(value, "Cast", "Transpose", "Identity", "Dropout", "Expand", *NEUTRAL_OPERANDS)
    ) is not None:
        yield node
        sources = node.inputs if node.op_type in NEUTRAL_OPERANDS else node.inputs[:1]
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


def is_inverse_real_transform(node: ir.Node) -> bool:
    return node.op_type == "DFT" and bool(node.attributes.get_int("inverse") and node.attributes.get_int("onesided"))
