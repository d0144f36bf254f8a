"""Runs the user's model: as it is, recorded, or with noise."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies import flatten_outputs, restored
from torch_onnx_q._capture_strategies._ends import copy_inputs
from torch_onnx_q._capture_strategies._stand_in import StandIn
from torch_onnx_q._findings import Findings
from torch_onnx_q._signatures import runnable
from torch_onnx_q._verification._measures import to_array
from torch_onnx_q._verification._watchers import Noise, Recorder, Recording, Watcher

Sample = tuple[tuple[Any, ...], dict[str, Any]]


class Reference:
    """Each run uses a fresh stand-in, so observers, buffers and caches of the user's model stay as they are."""

    def __init__(self, model: Any, evaluate: bool) -> None:
        self._model = runnable(model)
        self._evaluate = evaluate

    def _run(
        self, sample: Sample, watcher: type[Watcher] | None, amount: float, seed: int, recording: Recording
    ) -> Recording:
        stand_in = StandIn(
            self._model, Findings(), tracing=False, evaluate=self._evaluate, interpret=watcher is not None
        )
        args, kwargs = copy_inputs(sample)
        mode: Any = watcher(stand_in.position, amount, seed) if watcher else torch.no_grad()
        mode.recording = recording
        with restored(self._model), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with mode:
                outputs = stand_in.root(*args, **kwargs)
        leaves = _upstream.pytree.tree_leaves(flatten_outputs(outputs))
        recording.outputs = [
            to_array(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves if leaf is not None
        ]
        return recording

    def outputs(self, sample: Sample) -> list[Any]:
        """Of the model itself: nothing is intercepted, and TorchScript runs in PyTorch's own interpreter."""
        return self._run(sample, None, 0, 0, Recording()).outputs

    def record(self, sample: Sample, attempt: int = 0) -> Recording:
        return self._run(sample, Recorder, 1e-3 if attempt else 0, attempt, Recording())

    def noisy_outputs(self, sample: Sample, amount: float, seed: int) -> list[Any]:
        return self._run(sample, Noise, amount, seed * 100_000, Recording()).outputs
