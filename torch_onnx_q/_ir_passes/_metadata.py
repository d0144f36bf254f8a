"""These passes write what a file says about itself, and remove what it says about the machine that wrote it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from torch_onnx_q._graph import _onnx_graph, _program
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._graph._onnx_graph import all_nodes

_STACK_TRACE = "pkg.torch.onnx.stack_trace"
_SCOPES = ("namespace", "pkg.torch.onnx.name_scopes")
_BULKY = ("pkg.torch.onnx.fx_node", "pkg.torch.onnx.class_hierarchy")


def keep_checkpoints(model: ir.Model) -> None:
    """Move checkpoint labels and module paths from the FX nodes to the values and nodes that they became."""
    values = {value.name: value for value in model.graph.inputs}
    graphs = set()
    for node in model.graph:
        values.update({value.name: value for value in node.outputs})
        if (source := node.meta.get("node")) is not None:
            node.metadata_props[_onnx_graph.MODULE] = module_path(source)
            if _onnx_graph.MAY_SATURATE in source.meta.get("custom", {}):
                node.metadata_props[_onnx_graph.MAY_SATURATE] = "1"
            graphs.add(source.graph)
        for key in _BULKY:  # They would outweigh a small quantized model.
            node.metadata_props.pop(key, None)
    for source in (node for graph in graphs for node in graph.nodes):
        if source.meta.get(_program.LABELS) and source.name in values:
            values[source.name].metadata_props[_onnx_graph.CHECKPOINTS] = "\n".join(source.meta[_program.LABELS])
    model.graph.metadata_props.pop("pkg.torch.export.ExportedProgram.graph_signature", None)


def remove_source(model: ir.Model, with_scopes: bool = False) -> None:
    """Remove stack traces, which hold local paths and source text, and memory addresses in printed FX nodes.

    `with_scopes` also removes the classes around each node, which can outweigh a mixture's weights. Its module stays.
    """
    functions = (node for function in model.functions.values() for node in function.all_nodes())
    for node in (*all_nodes(model), *functions):
        for key in (_STACK_TRACE, *(_SCOPES if with_scopes else ())):
            node.metadata_props.pop(key, None)
        for key, text in node.metadata_props.items():
            if " at 0x" in text:
                node.metadata_props[key] = re.sub(r" at 0x[0-9a-f]+", "", text)


def describe_codes(
    model: ir.Model, inputs: Mapping[int, Mapping[str, Any]], outputs: Mapping[int, Mapping[str, Any]]
) -> None:
    """Record the parameters of quantized inputs and outputs."""
    for values, described in ((model.graph.inputs, inputs), (model.graph.outputs, outputs)):
        for position, parameters in described.items():
            values[position].metadata_props.update({key: json.dumps(value) for key, value in parameters.items()})
