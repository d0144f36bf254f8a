"""The names that the user gave to inputs, outputs and axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._onnx_graph import all_nodes


def name_values(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    graph = model.graph
    renamed = {*graph.inputs[: len(input_names)], *graph.outputs[: len(output_names)]}
    wanted = {*input_names, *output_names}
    others = [*graph.inputs, *graph.initializers.values(), *(v for node in all_nodes(model) for v in node.outputs)]
    taken = wanted | {value.name for value in others}
    for value in others:  # A name like "linear" may belong to a value inside the graph already.
        if value.name in wanted and value not in renamed:
            value.name = next(name for n in range(len(taken) + 1) if (name := f"{value.name}_{n}") not in taken)
            taken.add(value.name)
    _upstream.rename_inputs(model, input_names)
    _upstream.rename_outputs(model, output_names)


def name_axes(
    program: torch.onnx.ONNXProgram,
    by_input: Mapping[int, Mapping[int, str]],
    by_output: Mapping[str, Mapping[int, str]],
) -> None:
    graph = program.model.graph
    renames: dict[Any, str] = {}
    for position, value in enumerate(graph.inputs):
        for axis, name in by_input.get(position, {}).items():
            if value.shape is not None and isinstance(dim := value.shape[axis], ir.SymbolicDim) and dim.value:
                renames.setdefault(dim.value, name)
    if renames:
        program.rename_axes(renames)
    for value in graph.outputs:
        for axis, name in by_output.get(value.name or "", {}).items():
            if value.shape is not None and axis < len(value.shape) and value.shape.is_dynamic(axis):
                value.shape = ir.Shape(
                    [name if n == axis % len(value.shape) else dim for n, dim in enumerate(value.shape)]
                )
