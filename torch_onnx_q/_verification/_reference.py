"""Runs the user's model: as it is, recorded, or with noise."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._arguments._signatures import Model, runnable
from torch_onnx_q._arguments._state import State
from torch_onnx_q._execution._ends import copy_inputs, flatten_outputs, keys_of
from torch_onnx_q._execution._measures import to_array
from torch_onnx_q._execution._position import MODULE_CALL, Checkpoint
from torch_onnx_q._execution._restoring import restored
from torch_onnx_q._execution._stand_in import StandIn
from torch_onnx_q._execution._write_guard import WriteGuard
from torch_onnx_q._findings import Findings
from torch_onnx_q._verification._watchers import Change, Noise, Recorder, Recording, Watcher

Sample = tuple[tuple[Any, ...], dict[str, Any]]


def _as_arrays(outputs: object) -> list[np.ndarray]:
    leaves = _upstream.pytree.tree_leaves(flatten_outputs(outputs))
    return [to_array(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves if leaf is not None]


class Reference:
    """Each run uses a fresh stand-in, so observers, buffers and caches of the user's model stay as they are."""

    def __init__(self, model: Model, evaluate: bool, state: State | None = None) -> None:
        self._model, self._state = runnable(model), state
        self._sources, self._evaluate = _sources.of_model(self._model), evaluate
        self._guard: WriteGuard | None = None
        self.output_keys: list[str | None] = []  # Of the latest run.

    def _stand_in(self, interpret: bool) -> StandIn:
        return StandIn(
            self._model,
            self._sources,
            Findings(),
            tracing=False,
            evaluate=self._evaluate,
            interpret=interpret,
            state=self._state,
        )

    def _run(self, sample: Sample, watcher: Watcher | None, quantizers: Collection[str] = ()) -> list[np.ndarray]:
        stand_in = self._stand_in(interpret=watcher is not None)
        args, kwargs = copy_inputs(sample)
        with restored(self._model), contextlib.ExitStack() as stack:
            if self._guard is not None:
                stack.callback(self._guard.restore)
            if watcher is not None:
                watcher.position = stand_in.position
                stack.enter_context(watcher)
                for module, path in stand_in.paths.items():
                    if path in quantizers or any(source.reads(stand_in.originals[module]) for source in self._sources):
                        vars(module)["forward"] = functools.partial(watcher.module_call, module.forward)
            outputs = stand_in.run(args, kwargs)
            self.output_keys = keys_of(outputs)
            return _as_arrays(outputs)

    def stream(self, samples: list[Sample]) -> list[tuple[list[np.ndarray], list[Tensor]]]:
        """The model's own calls in a row, as the file has their outputs, each with the state that it leaves."""
        assert self._state is not None
        stand_in, results = self._stand_in(interpret=False), []
        with restored(self._model), WriteGuard(self._model).watching():
            for sample in samples:
                outputs = stand_in.run(*copy_inputs(sample))
                state = copy_inputs(stand_in.attributes.read(self._state))
                results.append((_as_arrays((outputs, state)), state))
        return results

    def outputs(self, sample: Sample) -> list[Any]:
        """Of the model itself: nothing is intercepted, and TorchScript runs in PyTorch's own interpreter."""
        if self._guard is None:  # A mode would keep PyTorch from its fast paths, so the guard gets a run of its own.
            guard = WriteGuard(self._model)
            with guard.watching():
                self._run(sample, None)
            self._guard = guard
        return self._run(sample, None)

    def record(
        self, sample: Sample, wanted: Collection[Checkpoint], change: Change | None = None, nudge: Change | None = None
    ) -> Recording:
        recorder = Recorder(wanted, change, nudge)
        quantizers = {point.module for point in wanted if point.operator == MODULE_CALL}
        recorder.recording.outputs = self._run(sample, recorder, quantizers)
        return recorder.recording

    def noisy_outputs(self, sample: Sample, amount: float, flipped_share: float, seed: int) -> list[np.ndarray]:
        return self._run(sample, Noise(amount, flipped_share, seed * 100_000))
