"""A file with exposed state is verified on calls in a row, in which it gets its own state back."""

import dataclasses
import itertools
import json

import numpy as np
import torch

from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._signatures import Model, runnable
from torch_onnx_q._arguments._state import KEYWORD, State
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._graph._onnx_graph import STATE
from torch_onnx_q._model_state._exposing import find_state
from torch_onnx_q._model_state._streams import CALLS, varied
from torch_onnx_q._options import Options
from torch_onnx_q._runner._reference import Reference, Sample
from torch_onnx_q._tensor_tools._measures import to_array
from torch_onnx_q._verification import _inputs
from torch_onnx_q._verification._file import File


@dataclasses.dataclass(frozen=True)
class Turn:
    sample: Sample  # With the state that PyTorch had before it, if there is any.
    expected: list[np.ndarray]
    continues: bool = False  # Whether the file is fed its own last state.


def state_of(model: Model, file: File, sample: Sample, evaluate: bool) -> State:
    """Return the model's state as the export that wrote `file` found it."""
    axes = _inputs.dynamic_places(file.inputs[: -len(_recorded(file))], sample)
    labels = [{axis: name for leaf, axis, name in axes if leaf is tensor} for tensor in tensors_in(sample)]
    dims = [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in labels]
    shapes, options = _dynamic_shapes.from_axes_by_tensor(dims, *sample), Options(expose_state=True)
    request = Request(runnable(model), *sample, shapes, input_axes=dict(enumerate(labels)), evaluate=evaluate)
    return find_state(dataclasses.replace(request, options=options))


def _recorded(file: File) -> list[dict[str, str]]:
    return json.loads(file.model.metadata_props[STATE])


def problem_of_first_values(file: File, state: State) -> str:
    entries, own = _recorded(file), [tensor.name for tensor in state.tensors]
    if (names := [entry["input"] for entry in entries]) != own:
        return f"The file has the state {names}, and the model {own}."
    for entry, tensor in zip(entries, state.tensors):
        first, recorded = to_array(tensor.first), np.array(entry["first"], np.float64)
        if recorded.shape not in ((), first.shape) or not np.allclose(recorded, first, 1e-6, 0, equal_nan=True):
            return f"The file's first value of '{tensor.name}' is not the model's. Reset the model, or export again."
    return ""


def turns(reference: Reference, state: State, samples: list[Sample]) -> list[Turn]:
    """Return the calls of a stream. It restarts where an axis that the state follows, such as the batch, is resized."""
    samples = [*samples, *(varied(samples[-1], number) for number in range(len(samples), CALLS))]
    followed = [size for tensor in state.tensors for size in tensor.followed_axes.values()]
    result = []
    for _, group in itertools.groupby(samples, lambda sample: [size.among(tensors_in(sample)) for size in followed]):
        stream = list(group)
        before = state.first_for(tensors_in(stream[0]))
        for number, ((args, kwargs), (outputs, after)) in enumerate(zip(stream, reference.stream(stream))):
            result.append(Turn((args, {**kwargs, KEYWORD: before}), outputs, continues=number > 0))
            before = after
    return result
