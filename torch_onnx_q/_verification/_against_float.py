"""This module measures the loss of a single file against a float model, on the inputs that it was verified with."""

import dataclasses
from collections.abc import Iterable, Sequence
from operator import methodcaller

import numpy as np
import torch
from torch import Tensor, nn

from torch_onnx_q._arguments._signatures import Model
from torch_onnx_q._arguments._state import State
from torch_onnx_q._errors import ModelFailure, summarize
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._loss import Figures, Loss, _measures, rank_layers
from torch_onnx_q._runner._reference import Reference, Sample
from torch_onnx_q._tensor_tools._measures import comparable, to_array
from torch_onnx_q._verification._end_to_end import Comparison

_RANKED_SAMPLES = 2


@dataclasses.dataclass(frozen=True)
class _Expected:
    """This is one of the float model's outputs for one sample."""

    sample: Sample
    index: int
    name: str | None
    values: np.ndarray
    tokens: np.ndarray | None  # If the values predict the next of these.

    def compared_with(self, outputs: Sequence[np.ndarray]) -> Figures:
        actual, mask = outputs[self.index], self.sample[1].get("attention_mask", next(iter(self.sample[0][1:]), None))
        is_token = np.ones(actual.shape[:2], bool)
        is_a_mask = isinstance(mask, Tensor) and mask.dim() == 2 and bool(((mask == 0) | (mask == 1)).all())
        mask = mask if isinstance(mask, Tensor) and is_a_mask else torch.empty(0, 0)
        if actual.ndim == 3 and len(mask) == len(actual) and mask.shape[1] >= actual.shape[1]:
            is_token = to_array(mask)[:, -actual.shape[1] :] != 0
        if self.tokens is None:
            kept = (each if is_token.all() else each[is_token][None] for each in (self.values, actual))
            return _measures.of_output(self.name, _measures.Pair(*kept))
        if not (is_followed := is_token[:, :-1] & is_token[:, 1:]).any():
            return _measures.of_next_tokens(_measures.Pair(self.values, actual))
        pair = _measures.Pair(self.values[:, :-1][is_followed], actual[:, :-1][is_followed])
        return _measures.of_next_tokens(pair, self.tokens[:, 1:][is_followed])


def loss_against(reference: Model, model: Model, runs: Sequence[Comparison], state: State | None) -> Loss:
    expected = [_expected(reference, run, state) for run in runs]

    def compared(results: Iterable[Sequence[np.ndarray]]) -> Figures:
        return _measures.joined(each.compared_with(arrays) for own, arrays in zip(expected, results) for each in own)

    def of_model(mixed: nn.Module) -> Figures:
        running = Reference(mixed, True, state)
        return compared(comparable(running.outputs(run.sample), len(run.actual)) for run in runs[:_RANKED_SAMPLES])

    figures = compared(run.actual for run in runs)
    loss = Loss.of(figures, f"the {len(runs)} input{'s' * (len(runs) > 1)} given (random ones show no real loss)")
    if isinstance(reference, nn.Module) and isinstance(model, nn.Module):
        loss.layers = rank_layers(reference, model, of_model)
    return loss


def _expected(reference: Model, run: Comparison, state: State | None) -> list[_Expected]:
    running = Reference(reference, True, state)
    try:
        outputs = comparable(running.outputs(run.sample), len(run.actual))
    except ModelFailure as failure:
        raise ModelFailure(
            "The reference fails on the inputs. Give the float model that was quantized. "
            f"{summarize(failure.__cause__ or failure)}"
        ) from failure
    names = [*running.output_keys, *[None] * len(outputs)]
    floats = [
        index
        for index, (own, other) in enumerate(zip(outputs, run.actual))
        if own.dtype.kind == other.dtype.kind == "f" and own.size and own.shape == other.shape
    ]
    if not floats:
        raise ModelFailure(
            "The file and the reference have no float output of one shape, so there is no loss to measure. "
            "Give the float model that was quantized."
        )
    telling = (floats[index] for index in _measures.telling_outputs([names[index] for index in floats]))
    found = [
        _Expected(run.sample, n, names[n], outputs[n], _tokens(reference, run.sample, outputs[n])) for n in telling
    ]
    return [each for each in found if each.tokens is not None] or found  # A decoder's other outputs are its cache.


def _tokens(reference: Model, sample: Sample, output: np.ndarray) -> np.ndarray | None:
    """Return the input tokens if the output has a row of the vocabulary's width for each, as a decoder's has."""
    tokens = sample[1].get("input_ids", next(iter(tensors_in(sample)), None))
    modules = list(reference.modules()) if isinstance(reference, nn.Module) else []
    vocabularies = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    generates = [methodcaller("can_generate")(module) for module in modules if hasattr(type(module), "can_generate")]
    if tokens is None or tokens.is_floating_point() or output.ndim != 3 or (generates and not any(generates)):
        return None
    return to_array(tokens) if tokens.shape == output.shape[:2] and output.shape[2] in vocabularies else None
