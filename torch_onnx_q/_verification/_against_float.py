"""This module measures the loss of a single file against a float model, on the inputs that it was verified with."""

import dataclasses
from collections.abc import Sequence
from operator import methodcaller

import numpy as np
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
    """This is the float model's most telling output for one sample."""

    sample: Sample
    index: int
    name: str | None
    values: np.ndarray
    tokens: np.ndarray | None  # If the values predict the next of these.

    def compared_with(self, outputs: Sequence[np.ndarray]) -> Figures:
        actual = outputs[self.index]
        if self.tokens is None:
            return _measures.of_output(self.name, _measures.Pair(self.values, actual))
        mask = self.sample[1].get("attention_mask", next(iter(self.sample[0][1:]), None))
        is_token = np.ones_like(self.tokens, bool)
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] >= self.tokens.shape[1]:
            is_token = to_array(mask)[:, -self.tokens.shape[1] :] != 0
        if not (is_followed := is_token[:, :-1] & is_token[:, 1:]).any():
            return _measures.of_next_tokens(_measures.Pair(self.values, actual))
        pair = _measures.Pair(self.values[:, :-1][is_followed], actual[:, :-1][is_followed])
        return _measures.of_next_tokens(pair, self.tokens[:, 1:][is_followed])


def loss_against(reference: Model, model: Model, runs: Sequence[Comparison], state: State | None) -> Loss:
    expected = [_expected(reference, run, state) for run in runs]

    def of_model(mixed: nn.Module) -> Figures:
        running, ranked = Reference(mixed, True, state), list(zip(expected, runs))[:_RANKED_SAMPLES]
        return _measures.joined(
            each.compared_with(comparable(running.outputs(run.sample), len(run.actual))) for each, run in ranked
        )

    figures = _measures.joined(each.compared_with(run.actual) for each, run in zip(expected, runs))
    loss = Loss.of(figures, f"the {len(runs)} input{'s' * (len(runs) > 1)} given (random ones show no real loss)")
    if isinstance(reference, nn.Module) and isinstance(model, nn.Module):
        loss.layers = rank_layers(reference, model, of_model)
    return loss


def _expected(reference: Model, run: Comparison, state: State | None) -> _Expected:
    running = Reference(reference, True, state)
    try:
        outputs = comparable(running.outputs(run.sample), len(run.actual))
    except ModelFailure as failure:
        raise ModelFailure(
            "The reference fails on the inputs. Give the float model that was quantized. "
            f"{summarize(failure.__cause__ or failure)}"
        ) from failure
    names = [*running.output_keys, *[None] * len(outputs)]
    floats = [index for index, each in enumerate(outputs) if each.dtype.kind == "f" and each.size]
    telling = [index for name in _measures.TELLING_OUTPUTS for index in floats if names[index] == name]
    index = next(iter([*telling, *floats]), len(run.actual))
    actual = run.actual[index] if index < len(run.actual) else None
    if actual is None or actual.dtype.kind != "f" or actual.shape != outputs[index].shape:
        raise ModelFailure(
            "The file and the reference have no float output of one shape, so there is no loss to measure. "
            "Give the float model that was quantized."
        )
    return _Expected(run.sample, index, names[index], outputs[index], _tokens(reference, run.sample, outputs[index]))


def _tokens(reference: Model, sample: Sample, output: np.ndarray) -> np.ndarray | None:
    """Return the input tokens if the output has a row of the vocabulary's width for each, as a decoder's has."""
    tokens = sample[1].get("input_ids", next(iter(tensors_in(sample)), None))
    modules = list(reference.modules()) if isinstance(reference, nn.Module) else []
    vocabularies = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    generates = [methodcaller("can_generate")(module) for module in modules if hasattr(type(module), "can_generate")]
    if tokens is None or tokens.is_floating_point() or output.ndim != 3 or (generates and not any(generates)):
        return None
    return to_array(tokens) if tokens.shape == output.shape[:2] and output.shape[2] in vocabularies else None
