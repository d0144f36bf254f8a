"""This pass names exposed state, and records its first value."""

import json

import onnx_ir as ir
from torch import Tensor

from torch_onnx_q._arguments._state import State, StateTensor
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._onnx_graph import STATE
from torch_onnx_q._ir_passes._names import rename


def describe_state(model: ir.Model, state: State) -> None:
    """Name the state, which is in the last inputs and outputs, and describe it in the metadata."""
    graph, count = model.graph, len(state.tensors)
    inputs, outputs = graph.inputs[-count:], graph.outputs[-count:]
    names = [*(tensor.name for tensor in state.tensors), *(tensor.next_name for tensor in state.tensors)]
    # An input that is kept as state has lost its name to that output.
    lost = {f"{output.name}_orig": str(output.name) for output in outputs if output.name not in names}
    regained = {value: lost[value.name] for value in graph.inputs[:-count] if value.name in lost}
    for value in (*graph.inputs[:-count], *graph.outputs[:-count]):
        if value.name in names:
            raise ExportError(f"The state needs the name '{value.name}'. Change it in input_names or output_names.")
    rename(model, {**regained, **dict(zip((*inputs, *outputs), names))})
    model.metadata_props[STATE] = json.dumps(list(map(_entry, state.tensors, inputs)))


def _entry(tensor: StateTensor, value: ir.Value) -> dict[str, object]:
    assert value.shape is not None and value.dtype is not None
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return {
        "input": tensor.name,
        "output": tensor.next_name,
        "dtype": value.dtype.numpy().name,
        "shape": [dims[axis] if axis in tensor.followed_axes else size for axis, size in enumerate(tensor.first.shape)],
        "first": _in_brief(tensor.first),
    }


def _in_brief(first: Tensor) -> object:
    """Return the values for JSON, as one number if all are equal. JSON has no infinity, so that is text."""
    if not first.numel():
        return 0
    values = first.flatten()[0] if (first == first.flatten()[0]).all() else first
    return json.loads(json.dumps(values.tolist()), parse_constant=str)
