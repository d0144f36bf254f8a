"""These functions put the graph for one picture into a Loop over any number of them, and take it out again."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q import _ir_passes
from torch_onnx_q._arguments._graph_spec import GraphSpec, Role
from torch_onnx_q._graph._onnx_graph import Builder, described, new_value, operands, sizes_of, type_of
from torch_onnx_q._targets.onnxruntime._packing import PACKING_PASSES

_OF_ONE = "{}_of_one_picture"  # Stored files depend on these names.


def for_each_picture(model: ir.Model, spec: GraphSpec) -> ir.Model:
    """Run the model on each picture's rows of its inputs, and join the results along their first axis."""
    graph, outer, inner = model.graph, Builder(), Builder()
    parts, (result,) = {str(value.name): value for value in graph.inputs}, graph.outputs
    axes = {name: each.packing.axis if each.packing else 0 for name, each in spec.inputs.items()}
    inputs = {name: _with_any_length(value, axes[name]) for name, value in parts.items()}
    output = _with_any_length(result, 0)
    number, goes_on = new_value(ir.DataType.INT64, ir.Shape([])), new_value(ir.DataType.BOOL, ir.Shape([]))
    trips = outer.Shape(next(inputs[name] for name, each in spec.inputs.items() if not each.packing), end=1)
    for name, part in parts.items():
        whole, counts = _rows_by_picture(outer, spec, inputs, name, trips)
        edges = outer.CumSum(outer.Concat([0], counts, axis=0), 0)
        start, end = (inner.Gather(edges, inner.Add(number, [step])) for step in (0, 1))
        own = described(inner.Slice(whole, start, end, [axes[name]]), part.dtype, sizes_of(part))
        own.name = _OF_ONE.format(name)
        part.replace_all_uses_with(own)

    so_far, stored, nodes = new_value(output.dtype), list(graph.initializers.values()), list(graph)
    for values in (graph.inputs, graph.outputs, graph.initializers):
        values.clear()
    graph.remove(nodes)
    result.name, last = _OF_ONE.format(result.name), Builder()
    results = (
        described(last.Identity(goes_on), goes_on.dtype),
        described(last.Concat(so_far, result, axis=0), result.dtype),
    )
    body = ir.Graph([number, goes_on, so_far], results, nodes=[*inner.nodes, *nodes, *last.nodes], name="one_picture")
    nothing = outer.value(np.zeros([0, *sizes_of(output)[1:]], type_of(output).numpy()))
    loop = ir.node("Loop", [outer.Squeeze(trips), None, nothing], {"body": body}, outputs=[output])
    graph.inputs.extend(inputs.values())
    graph.extend([*outer.nodes, loop])
    graph.outputs.append(output)
    for value in stored:
        graph.register_initializer(value)
    _ir_passes.run(model, PACKING_PASSES)
    common.RemoveUnusedNodesPass()(model)
    _ir_passes.make_names_unique(model)
    return model


def _with_any_length(value: ir.Value, axis: int) -> ir.Value:
    sizes = sizes_of(value)
    shape = ir.Shape([*sizes[:axis], f"{value.name}_rows", *sizes[axis + 1 :]])
    return ir.Value(name=value.name, type=value.type, shape=shape)


def _rows_by_picture(
    op: Builder, spec: GraphSpec, inputs: dict[str, ir.Value], name: str, trips: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Return an input, and how many of its rows each picture has. The file stops unless those are all of its rows."""
    value, role, packing = inputs[name], spec.inputs[name].role, spec.inputs[name].packing
    if packing is not None:
        per_picture = spec.inputs[packing.counted_by].example.numel() // packing.sides
        grids = op.Reshape(inputs[packing.counted_by], [-1, per_picture, packing.sides])
        cells = op.ReduceSum(op.ReduceProd(op.Cast(grids, to=int(ir.DataType.INT64)), [2], keepdims=0), [1], keepdims=0)
        axis, counts = packing.axis, op.Mul(cells, packing.factor)
    else:
        axis, counts = 0, op.Expand(1, trips)
    if role is Role.PICTURE_SIZES:  # onnxruntime-genai passes each picture alone and unpadded, with the sizes of all.
        own = op.Cast(op.Unsqueeze(op.Shape(next(iter(inputs.values())), start=-2), [0]), to=int(type_of(value)))
        is_alone = op.And(op.Equal(trips, 1), op.Greater(op.Shape(value, end=1), 1))
        value = op.Slice(op.Where(is_alone, own, value), [0], trips, [0])
    sizes = op.Concat(op.Shape(value, end=axis), op.ReduceSum(counts), op.Shape(value, start=axis + 1), axis=0)
    return op.Reshape(value, sizes, allowzero=1), counts


def for_one_picture(model: ir.Model, spec: GraphSpec) -> ir.Model:
    """Undo `for_each_picture`."""
    graph = model.graph
    loop = graph[-1]
    body = loop.attributes["body"].as_graph()
    values = {value.name: value for node in body for value in node.outputs}
    name, result = graph.outputs[0].name, operands(body[-1])[1]
    graph.outputs.clear()
    body.outputs.clear()
    body.remove(nodes := list(body))
    graph.remove(loop)
    graph.extend(nodes)
    graph.inputs.clear()
    for each in spec.inputs:
        part = values[_OF_ONE.format(each)]
        graph.inputs.append(own := ir.Value(name=each, type=part.type, shape=part.shape))
        part.replace_all_uses_with(own)
    result.name = name
    graph.outputs.append(result)
    common.RemoveUnusedNodesPass()(model)
    return model
