"""These functions merge two graphs that share their weights into one file, and take it apart again."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from torch_onnx_q import _ir_passes
from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, constant_array, free_name, sizes_of, type_of
from torch_onnx_q._ir_passes._names import make_names_unique
from torch_onnx_q._targets.onnxruntime._packing import PACKING_PASSES


def either(switch: str, then: ir.Model, otherwise: ir.Model) -> ir.Model:
    """Merge two models as the branches of an If on the input `switch`.

    `then` has all the inputs, and `otherwise` all the outputs. Those that `then` lacks are empty on its side.
    """
    inputs = {value.name: _like(value) for value in then.graph.inputs}
    outputs = list(map(_like, otherwise.graph.outputs))
    stored: dict[str | None, ir.Value] = {}
    bodies = [_as_body(model.graph, inputs, stored, outputs) for model in (then, otherwise)]
    for output in outputs:  # The two sides differ in their lengths.
        output.shape = ir.Shape([size if isinstance(size, int) else None for size in sizes_of(output)])
    flag = ir.val(switch, ir.DataType.BOOL, [1])
    node = ir.node("If", [flag], dict(zip(("then_branch", "else_branch"), bodies)), outputs=outputs)
    graph = ir.Graph(
        [*inputs.values(), flag],
        outputs,
        nodes=[node],
        initializers=list(stored.values()),
        opset_imports={**otherwise.opset_imports, **then.opset_imports},
        name="main_graph",
    )
    merged = ir.Model(graph, ir_version=max(then.ir_version, otherwise.ir_version), producer_name=then.producer_name)
    merged.metadata_props.update(then.metadata_props)
    _ir_passes.run(merged, PACKING_PASSES)
    common.RemoveUnusedNodesPass()(merged)
    make_names_unique(merged)
    return merged


def sides_of(load: Callable[[], ir.Model], specs: Sequence[GraphSpec]) -> Iterator[ir.Model]:
    """Take a file that `either` made apart again. The specs say which inputs and outputs each side has."""
    for spec, branch in zip(specs, ("then_branch", "else_branch")):
        model = load()
        graph = model.graph
        (choice,) = (node for node in graph if graph.outputs[0] in node.outputs)
        body = choice.attributes[branch].as_graph()
        results = {value.name: result for value, result in zip(graph.outputs, body.outputs)}
        graph.outputs.clear()
        body.outputs.clear()
        body.remove(nodes := list(body))
        graph.insert_before(choice, nodes)
        graph.remove(choice)
        for name in spec.outputs:
            results[name].name = name
            graph.outputs.append(results[name])
        graph.inputs[:] = [value for name in spec.all_inputs() for value in graph.inputs if value.name == name]
        common.RemoveUnusedNodesPass()(model)
        used = {value for node in all_nodes(model) for value in node.inputs}
        for name in [name for name, value in graph.initializers.items() if value not in used]:
            del graph.initializers[name]
        yield model


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)


def _as_body(
    graph: ir.Graph, inputs: Mapping[str | None, ir.Value], stored: dict[str | None, ir.Value], outputs: list[ir.Value]
) -> ir.Graph:
    for value in list(graph.inputs):
        value.replace_all_uses_with(inputs[value.name])
    for value in list(graph.initializers.values()):
        value.replace_all_uses_with(_shared(value, stored))
    own, op = {value.name: value for value in graph.outputs}, Builder()
    results = [own.get(value.name) or _empty(op, value) for value in outputs]
    graph.extend(op.nodes)
    for values in (graph.inputs, graph.initializers, graph.outputs):
        values.clear()
    graph.outputs.extend(results)
    return graph


def _empty(op: Builder, like: ir.Value) -> ir.Value:
    return op.value(np.zeros([size if isinstance(size, int) else 0 for size in sizes_of(like)], type_of(like).numpy()))


def _shared(value: ir.Value, stored: dict[str | None, ir.Value]) -> ir.Value:
    """Return the initializer that both graphs share. A weight has one name, but literals of one name may differ."""
    copy, known = _like(value), stored.get(value.name)
    if known is not None:
        left, right = constant_array(known), constant_array(value)
        if left.dtype == right.dtype and np.array_equal(left, right):
            return known
        copy.name = free_name(str(value.name), stored)
        copy.const_value = ir.tensor(right, name=copy.name)
    stored[copy.name] = copy
    return copy
