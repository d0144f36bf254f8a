"""These passes give every value a unique name, and give inputs, outputs and axes the names that the user chose."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._guards import Place
from torch_onnx_q._graph._onnx_graph import OUTPUT_KEY, all_nodes, free_name, sizes_of, subgraphs
from torch_onnx_q._text._paths import names_following


def match_keys(model: ir.Model, keys: Sequence[str | None], names: Sequence[str]) -> Sequence[str]:
    """Record each output's key. Return the names in the outputs' order: one that is a key belongs to that value."""
    outputs = model.graph.outputs
    if len(keys) != len(outputs):
        return names
    for value, key in zip(outputs, keys):
        value.metadata_props.update({} if key is None else {OUTPUT_KEY: key})
    return names_following(keys, names, [str(value.name) for value in outputs])


def name_values(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str], findings: Findings) -> None:
    graph = model.graph
    for name in (name for name in input_names if name in output_names):  # As PyTorch's old exporter does.
        findings.warn(f"An input and an output cannot both be named '{name}', so the input is '{name}.1'.")
    input_names = [f"{name}.1" if name in output_names else name for name in input_names]
    _make_room(
        model, {*input_names, *output_names}, {*graph.inputs[: len(input_names)], *graph.outputs[: len(output_names)]}
    )
    _upstream.rename_inputs(model, input_names)
    _upstream.rename_outputs(model, output_names)


def rename(model: ir.Model, names: Mapping[ir.Value, str]) -> None:
    _make_room(model, set(names.values()), set(names))
    for value, name in names.items():
        value.name = name


def _make_room(model: ir.Model, wanted: set[str], renamed: set[ir.Value]) -> None:
    """Rename the other values that have a wanted name, as an inner one may have "linear"."""
    graph = model.graph
    others = [*graph.inputs, *graph.initializers.values(), *(v for node in all_nodes(model) for v in node.outputs)]
    taken = wanted | {value.name for value in others}
    for value in others:
        if value.name in wanted and value not in renamed:
            value.name = free_name(str(value.name), taken)
            taken.add(value.name)


def declare_fixed_axes(sizes: Mapping[Place, int], inputs: Mapping[int, ir.Value]) -> None:
    """Declare the sizes that the trace fixed. Under a name, the file would accept inputs that it gets wrong."""
    for (position, axis), size in sizes.items():
        dims = sizes_of(inputs[position])
        inputs[position].shape = ir.Shape([size if index == axis else dim for index, dim in enumerate(dims)])


def name_axes(
    program: torch.onnx.ONNXProgram,
    by_input: Mapping[int, Mapping[int, str]],
    by_output: Mapping[str, Mapping[int, str]],
    findings: Findings,
) -> None:
    graph = program.model.graph
    renames: dict[Any, str] = {}
    for position, value in enumerate(graph.inputs):
        for axis, name in by_input.get(position, {}).items():
            dim = None if value.shape is None else value.shape[axis]
            if isinstance(dim, int):
                findings.warn(
                    f"Axis '{name}' was declared dynamic, but the model fixes it at {dim}. The file does too."
                )
            elif dim is not None and dim.value:
                renames.setdefault(dim.value, name)
    if renames:
        program.rename_axes(renames)
    for value in graph.outputs:
        for axis, name in by_output.get(value.name or "", {}).items():
            if value.shape is not None and axis < len(value.shape) and value.shape.is_dynamic(axis):
                value.shape = ir.Shape(
                    [name if n == axis % len(value.shape) else dim for n, dim in enumerate(value.shape)]
                )


def make_names_unique(model: ir.Model) -> None:
    """Make names unique across all subgraphs too, which NameFixPass does not do.

    Shape inference confuses a subgraph's value with a later one of the same name, and the checker then fails.
    """
    graph, nodes = model.graph, list(all_nodes(model))
    inner = [value for node in nodes for body in subgraphs(node) for value in body.inputs]
    values = [
        *graph.inputs,
        *graph.outputs,
        *graph.initializers.values(),
        *(v for n in nodes for v in n.outputs),
        *inner,
    ]
    for items in (dict.fromkeys(values), nodes):
        taken, given = {item.name for item in items}, set()
        numbers = itertools.count()
        for item in items:
            if item.name in given or item.name is None:
                item.name = free_name(item.name or "val", taken, next(numbers))
                taken.add(item.name)
            if item.name:  # An empty name marks an output that is left out, and may repeat.
                given.add(item.name)
