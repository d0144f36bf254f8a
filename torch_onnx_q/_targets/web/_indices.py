"""This pass moves a decoder's arithmetic on its tokens and its mask to the GPU, which has few kernels for int64.

Those numbers are far below 2**24, so float32 holds them exactly.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    constant_array,
    forward,
    insert_before,
    settings_of,
)

_FLOAT, _INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# By operator: the inputs that hold such numbers. Its others are axes, sizes or indices.
_DATA = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Max", "Min", "Clip", "Concat", *_COMPARISONS), slice(None)),
    **dict.fromkeys(("Reshape", "Slice", "Split", "Squeeze", "Unsqueeze", "Expand", "Transpose"), slice(1)),
    **dict.fromkeys(("ReduceSum", "ReduceMax", "CumSum", "Gather", "GatherElements", "TopK", "ArgMax"), slice(1)),
    "Cast": slice(1),
}


def compute_indices_in_floats(model: ir.Model) -> None:
    """Compute on floats: op(mask)  ->  Cast(op(Cast(mask, float)), int64), and likewise through each further operator

    Only a pretrained decoder has fused attention, and so only there do we know what the integer inputs are.
    """
    graph = model.graph
    if not any(node.op_type == "GroupQueryAttention" for node in graph):
        return
    nodes, first = list(graph), Builder()
    twins = {value: first.Cast(value, to=_FLOAT) for value in graph.inputs if value.dtype == ir.DataType.INT64}
    insert_before(graph[0], first)
    for node in nodes:
        if node.op_type in _DATA and any(each in twins for each in node.inputs[_DATA[node.op_type]]):
            _on_floats(node, twins)
    common.RemoveUnusedNodesPass()(model)


def _on_floats(node: ir.Node, twins: dict[ir.Value, ir.Value]) -> None:
    op, inputs, positions = Builder(), list(node.inputs), _DATA[node.op_type]
    inputs[positions] = [
        None if each is None else twins.get(each) or _as_floats(op, each) for each in inputs[positions]
    ]
    results = getattr(op, node.op_type)(*inputs, outputs=len(node.outputs), **settings_of(node))
    op.nodes[-1].name = node.name  # That of a check is its message.
    for position, (old, new) in enumerate(zip(node.outputs, [results] if isinstance(results, ir.Value) else results)):
        if node.op_type == "ArgMax" or (node.op_type, position) == ("TopK", 1):
            if node.attributes.get_int("keepdims", 1):
                twins[new] = _indices_as_floats(op, inputs[0], new, node)
        elif node.op_type not in ("Cast", *_COMPARISONS):
            twins[integers := op.Cast(new, to=_INT64)] = new
            new = integers
        forward(old, new)
    for added in op.nodes:
        added.metadata_props.update(node.metadata_props)
    insert_before(node, op)


def _as_floats(op: Builder, value: ir.Value) -> ir.Value:
    array = constant_array(value)
    return op.Cast(value, to=_FLOAT) if array is None else op.value(array.astype(np.float32))


def _indices_as_floats(op: Builder, x: ir.Value | None, indices: ir.Value, node: ir.Node) -> ir.Value:
    """Look the indices up in a count along their axis, since no kernel casts them."""
    axis = node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)
    counts = op.CumSum(op.Clip(x, np.float32(1), np.float32(1)), axis, exclusive=1)
    return op.GatherElements(counts, indices, axis=axis)
