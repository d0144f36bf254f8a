"""This module runs the user's model: as it is, recorded, or with noise."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._signatures import Model, runnable
from torch_onnx_q._arguments._state import State
from torch_onnx_q._calls._log import CallLog, Logging
from torch_onnx_q._calls._position import MODULE_CALL, Checkpoint
from torch_onnx_q._runner import Runner
from torch_onnx_q._runner._watchers import Change, Noise, Recorder, Recording, Watcher
from torch_onnx_q._tensor_tools._measures import to_array
from torch_onnx_q._tensor_tools._model_io import copy_inputs, flatten_outputs, keys_of

Sample = tuple[tuple[Any, ...], dict[str, Any]]


def _as_arrays(outputs: object) -> list[np.ndarray]:
    leaves = _upstream.pytree.tree_leaves(flatten_outputs(outputs))
    return [to_array(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves if leaf is not None]


class Reference:
    """A `Reference` runs the model on a fresh stand-in each time, so its observers, buffers and caches stay intact."""

    def __init__(self, model: Model, evaluate: bool, state: State | None = None, logs: bool = False) -> None:
        self._runner, self._state = Runner(runnable(model), evaluate, state), state
        self._has_run, self._logs = False, logs
        self._recorded: list[tuple[Sample, list[np.ndarray]]] = []  # With the outputs of a run that changed nothing.
        self.output_keys: list[str | None] = []  # Of the latest run.

    def _run(self, sample: Sample, watcher: Watcher | None, quantizers: Collection[str] = ()) -> list[np.ndarray]:
        args, kwargs = copy_inputs(sample)
        running = self._runner.standing_in(interpret=watcher is not None, watches_writes=not self._has_run)
        self._has_run, sources = True, self._runner.sources
        with running as stand_in, contextlib.ExitStack() as stack:
            if watcher is not None:
                watcher.position = stand_in.position
                stack.enter_context(watcher)
                for module, path in stand_in.paths.items():
                    if path in quantizers or any(source.reads(stand_in.originals[module]) for source in sources):
                        vars(module)["forward"] = functools.partial(watcher.module_call, module.forward)
            if self._logs and isinstance(watcher, Recorder):
                watcher.recording.log = log = CallLog(stand_in.position)
                log.start((args, kwargs), stand_in.attributes.all())
                stack.enter_context(Logging(log))
            outputs = stand_in.run(args, kwargs)
            self.output_keys = keys_of(outputs)
            return _as_arrays(outputs)

    def stream(self, samples: list[Sample]) -> list[tuple[list[np.ndarray], list[Tensor]]]:
        """Call the model on the samples in a row. Return each call's outputs, as the file has them, and its state."""
        assert self._state is not None
        results = []
        with self._runner.standing_in(interpret=False) as stand_in:
            for sample in samples:
                outputs = stand_in.run(*copy_inputs(sample))
                state = copy_inputs(stand_in.attributes.read(self._state))
                results.append((_as_arrays((outputs, state)), state))
        return results

    def outputs(self, sample: Sample) -> list[Any]:
        """Return the model's own outputs. Nothing is intercepted, and TorchScript runs in PyTorch's interpreter."""
        if not self._has_run:  # The run that watches for writes does not take PyTorch's fast paths.
            self._run(sample, None)
        return self._run(sample, None)

    def record(
        self, sample: Sample, wanted: Collection[Checkpoint], change: Change | None = None, nudge: Change | None = None
    ) -> Recording:
        recorder = Recorder(wanted, change, nudge)
        quantizers = {point.module for point in wanted if point.operator == MODULE_CALL}
        recorder.recording.outputs = self._run(sample, recorder, quantizers)
        if change is None:
            self._recorded.append((sample, recorder.recording.outputs))
        return recorder.recording

    def outputs_as_read(self, sample: Sample) -> list[np.ndarray]:
        """Return the outputs of a recorded run. A large model takes long, so an earlier such run will do."""
        found = [outputs for recorded, outputs in self._recorded if recorded is sample]
        return found[0] if found else self.record(sample, ()).outputs

    def noisy_outputs(self, sample: Sample, amount: float, flipped_share: float, seed: int) -> list[np.ndarray]:
        return self._run(sample, Noise(amount, flipped_share, seed * 100_000))
