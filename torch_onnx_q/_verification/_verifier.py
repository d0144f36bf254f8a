"""The steps of verification, and the comparison end to end."""

from __future__ import annotations

import contextlib
import os
import pathlib
import tempfile
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from torch_onnx_q import _cpu, _onnx_graph, _upstream
from torch_onnx_q._errors import ModelFailure, summarize
from torch_onnx_q._verification import _measures, _runtime
from torch_onnx_q._verification._layers import LayerChecker, Limits
from torch_onnx_q._verification._reference import Reference, Sample
from torch_onnx_q._verification._result import OutputResult, Verification

_NOISE = 1e-6  # A few units in the last place: what two correct float kernels differ by.
_SATURATION = (
    "The cause may be this CPU, which lacks VNNI. Here int8 weights can saturate in ONNX Runtime, unless you export "
    "with uint8_weights=True, and in PyTorch, unless you quantize with reduce_range or under qnnpack."
)


class Verifier:
    """Three steps, each of which says whether it passed."""

    def __init__(self, model: Any, source: Any, samples: list[Sample], evaluate: bool = False) -> None:
        self.result = Verification()
        self._reference, self._source, self._samples = Reference(model, evaluate), source, list(samples)
        self._runs: list[tuple[Sample, list[np.ndarray], list[np.ndarray]]] = []

    def __enter__(self) -> Verifier:
        if isinstance(self._source, (str, os.PathLike)) and not os.path.isfile(self._source):
            raise FileNotFoundError(f"There is no ONNX file at '{self._source}'. Export one first.")
        if not isinstance(self._source, (str, os.PathLike, onnx.ModelProto, torch.onnx.ONNXProgram)):
            raise TypeError(f"Expected a path, an ONNXProgram or a ModelProto, not {type(self._source).__name__}.")
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._folder = pathlib.Path(self._temporary.name)
        return self

    def __exit__(self, *exception: object) -> None:
        self._temporary.cleanup()

    def _fail(self, problem: str) -> bool:
        self.result.problems.append(problem)
        return False

    def check_file(self) -> bool:
        self._path = self._folder / "model.onnx"
        try:
            if isinstance(self._source, torch.onnx.ONNXProgram):
                self._source.save(self._path)
            elif isinstance(self._source, onnx.ModelProto):
                onnx.save(self._source, self._path)
            else:
                self._path = pathlib.Path(self._source)
            onnx.checker.check_model(self._path, full_check=True)
            self._model = ir.load(self._path)
        except Exception as error:
            return self._fail(f"The ONNX checker rejects the file. {summarize(error)}")
        return True

    def run(self) -> bool:
        """ONNX Runtime must take every input that the model takes, also at a second size of each dynamic axis."""
        expected = [self._expected(sample) for sample in self._samples]
        self._inputs, self._shapes = _runtime.user_inputs(self._model), ""
        try:
            self._session = _runtime.open_session(self._path, _runtime.is_for_gpu(self._model))
            for sample, outputs in zip(self._samples, expected):
                self._run_file(sample, outputs)
            for name, alone, together in _runtime.second_sizes(self._inputs, self._samples[0]):
                self._run_at_second_size(name, alone, together)
        except Exception as error:
            inputs = f" on {self._shapes}" if self._shapes else ""
            return self._fail(f"ONNX Runtime cannot run the file{inputs}. {summarize(error)}")
        return True

    def _run_file(self, sample: Sample, expected: list[Any]) -> None:
        feeds = _runtime.feeds(self._inputs, sample)
        self._shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        self._runs.append((sample, expected, self._session.run(None, feeds)))
        self.result.shapes_tried += [] if self._shapes in self.result.shapes_tried else [self._shapes]

    def _expected(self, sample: Sample) -> list[Any]:
        try:
            return self._reference.outputs(sample)
        except Exception as error:
            raise ModelFailure(f"The model itself fails on the inputs to verify with. {summarize(error)}") from error

    def _first_valid(self, candidates: list[Sample]) -> tuple[Sample, list[Any]] | None:
        for sample in candidates:
            with contextlib.suppress(Exception):  # The model does not take it.
                return sample, self._reference.outputs(sample)
        return None

    def _run_at_second_size(self, name: str, alone: list[Sample], together: list[Sample]) -> None:
        """A model may overlook that a mask no longer fits its input. So axes of equal size get a try together."""
        if found := self._first_valid(alone):
            try:
                return self._run_file(*found)
            except Exception:
                if not together or not (found := self._first_valid(together)):
                    raise
                self.result.notes.append(f"The file takes a second size of axis '{name}' only with its equals.")
        elif not (found := self._first_valid(together)):
            return self.result.notes.append(f"No valid input with a second size of axis '{name}' could be built.")
        shapes = [
            [getattr(leaf, "shape", None) for leaf in _upstream.pytree.tree_leaves(sample)]
            for sample, *_ in (found, *self._runs)
        ]
        if shapes[0] not in shapes[1:]:
            self._run_file(*found)

    def _limits(self) -> Limits:
        metadata = self._model.metadata_props
        types = {value.dtype for value in (*self._model.graph.inputs, *self._model.graph.outputs)}
        limits = Limits()
        if _onnx_graph.WIDENED in metadata or ir.DataType.FLOAT16 in types:
            self.result.notes.append("PyTorch rounds to 16 bits at each step, so 25 dB count as agreement.")
            limits = Limits(25, 25)
        if not _runtime.export_options(self._model).get("exact", True):
            self.result.notes.append("The file was exported with exact=False, so 12 dB count as agreement.")
            limits = Limits(12, limits.floating)
        return limits

    def compare(self) -> bool:
        names = [str(value.name) for value in self._model.graph.outputs]
        for index, (sample, expected, actual) in enumerate(self._runs):
            arrays = _measures.comparable(expected, len(actual))
            if [array.shape for array in arrays] != [np.shape(array) for array in actual]:
                shapes = ([list(np.shape(array)) for array in side] for side in (actual, arrays))
                return self._fail("The file's outputs have the shapes {}, and the model's {}.".format(*shapes))
            self._runs[index] = (sample, arrays, actual)
        limits, layered = self._limits(), False
        try:
            checker = LayerChecker(self._path, self._folder, self._reference, limits)
            layered = bool(checker.segments)
            for sample, _, _ in self._runs if layered else ():
                checker.check(sample)
            self.result.layers = checker.results()
        except Exception as error:
            self._fail(f"The file's layers do not take the model's intermediate values. {summarize(error)}")
        if not layered and self._is_silently_float():
            self._fail("The model is quantized, and the file holds nothing but float weights and arithmetic.")
        if (first := self.result.first_divergence) is not None:
            hint = _SATURATION if first.on_integer_kernel and _cpu.runtime_saturates() else ""
            self._fail(f"The first layer that differs is {first}. {hint}".rstrip())
        # Once each layer agrees, the end only has to be free of gross errors: deep quantized networks are chaotic.
        wanted = min(20.0 if layered else limits.floating, limits.quantized)
        self._compare_ends(names, None if layered and limits != Limits() else wanted, layered)
        return self.result.ok

    def _is_silently_float(self) -> bool:
        narrow = any(value.dtype and value.dtype.bitwidth <= 16 for value in self._model.graph.initializers.values())
        operators = {node.op_type for node in _onnx_graph.all_nodes(self._model)}
        if narrow or any("Quantize" in name or name in _runtime.INTEGER_KERNELS for name in operators):
            return False
        return any(self._reference.record(self._samples[0]).weights.values())

    def _floors(self, amount: float, runs: list[Any]) -> list[float]:
        """Per output, the worst agreement of PyTorch with itself under noise."""
        figures = []
        for sample, expected, _ in runs:
            for seed in range(1, 4):
                noisy = [
                    leaf for leaf in self._reference.noisy_outputs(sample, amount, seed) if isinstance(leaf, np.ndarray)
                ]
                same = [array.shape for array in noisy] == [array.shape for array in expected]
                figures.append(list(map(_measures.sqnr, expected, noisy if same else expected)))
        return np.min(figures, axis=0).tolist()

    def _compare_ends(self, names: list[str], wanted: float | None, layered: bool) -> None:
        figures = np.array([list(map(_measures.sqnr, expected, actual)) for _, expected, actual in self._runs])
        worst_runs = [self._runs[int(figures.min(axis=1, initial=_measures.IDENTICAL).argmin())]]
        floors = self._floors(_NOISE, worst_runs)
        for index, name in enumerate(names):
            pairs = [(expected[index], actual[index]) for _, expected, actual in self._runs]
            shares = [share for pair in pairs if (share := _measures.top1_agreement(*pair)) is not None]
            error = max(_measures.largest_error(*pair) for pair in pairs)
            top1 = float(np.mean(shares)) if shares else None
            self.result.outputs.append(OutputResult(name, float(figures[:, index].min()), error, top1, floors[index]))
        if wanted is None or not self.result.ok:
            return
        # Whether noise flips a code is a matter of chance, so give it more than one chance before failing.
        for amount in (None, 10 * _NOISE, 100 * _NOISE)[: 2 + layered]:
            floors = floors if amount is None else np.minimum(floors, self._floors(amount, worst_runs)).tolist()
            below = [
                output for output, floor in zip(self.result.outputs, floors) if output.sqnr < min(wanted, floor - 10)
            ]
            if not below:
                return
        self._fail(f"Output '{below[0].name}' agrees to {below[0].sqnr:.0f} dB, far below PyTorch's own noise floor.")
