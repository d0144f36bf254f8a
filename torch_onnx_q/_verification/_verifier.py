"""This module runs the steps of verification."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._arguments._signatures import Model
from torch_onnx_q._arguments._state import State
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._conversion._pipelines import Contents
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._graph._onnx_graph import CANNOT_SERVE, OUTPUT_KEY, STATE, window_of
from torch_onnx_q._graph._onnx_layers import Kernels
from torch_onnx_q._runner._reference import Reference, Sample
from torch_onnx_q._runtime import RuntimeFailure
from torch_onnx_q._targets import Driver, driver_for
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._text._log import log_fallback, tolerated
from torch_onnx_q._text._markdown import byte_size
from torch_onnx_q._verification import _inputs, _sequences, _tolerances
from torch_onnx_q._verification._compiling import CutFile
from torch_onnx_q._verification._end_to_end import GROSS_ERROR, Comparison, EndToEnd
from torch_onnx_q._verification._file import File
from torch_onnx_q._verification._layers import LayerChecker
from torch_onnx_q._verification._other_runtime import OtherRuntime
from torch_onnx_q._verification._result import Verification
from torch_onnx_q._verification._sequences import Turn
from torch_onnx_q._verification._tensors import (
    TensorComparison,
    parameters_of,
    read_model_again,
    request_for,
)
from torch_onnx_q._verification._windows import with_windows_of

OnnxSource = str | os.PathLike[str] | onnx.ModelProto | torch.onnx.ONNXProgram

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class Verifier:
    """A `Verifier` checks one file against its model, in steps that each say whether they passed.

    `conversion` is the export that made `source`, if at hand. Otherwise `request` may say what that was asked for.
    """

    def __init__(
        self,
        model: Model,
        source: OnnxSource,
        samples: list[Sample],
        evaluate: bool = False,
        conversion: Conversion | None = None,
        request: Request | None = None,
        provider: str | None = None,
    ) -> None:
        self.result, self._provider = Verification(), provider
        self._model, self._evaluate, self._conversion = model, evaluate, conversion
        self._reference, self._source, self._samples = Reference(model, evaluate), source, list(samples)
        self._state: State | None = None
        self._runs: list[Comparison] = []
        self._cut: CutFile | None = None
        self._request = request if conversion is None else conversion.request
        spec = None if self._request is None else self._request.spec
        self._varies_samples = spec is None or not spec.samples
        self.rounds_activations = False  # Whether the file does.
        self.noise = 0.0  # The relative error of its layers, when they are right.

    def __enter__(self) -> Verifier:
        if isinstance(self._source, (str, os.PathLike)) and not os.path.isfile(self._source):
            raise FileNotFoundError(f"There is no ONNX file at '{self._source}'. Export one first.")
        if not isinstance(self._source, (str, os.PathLike, onnx.ModelProto, torch.onnx.ONNXProgram)):
            raise TypeError(f"Expected a path, an ONNXProgram or a ModelProto, not {type(self._source).__name__}.")
        self._resources = contextlib.ExitStack()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def steps(self) -> Iterator[tuple[str, Callable[[], bool]]]:
        """Yield the steps by name. The caller runs each before it asks for the next, and stops at one that fails."""
        steps = {"ONNX checker": self._check_file, "ONNX Runtime": self._run, "accuracy": self._compare}
        for name, step in steps.items():
            yield name, functools.partial(self._unless_out_of_room, step)
        if (driver := driver_for(self._provider) if self._provider else self._file.driver) is not None:
            yield "target's runtime", functools.partial(self._compile, driver)

    def first_runs(self, count: int) -> tuple[list[Comparison], State | None]:
        """Return the file's results for the samples that were given, and the state that those then bring."""
        return self._runs[:count], self._state

    def _unless_out_of_room(self, step: Callable[[], bool]) -> bool:
        try:
            return step()
        except _NoRoom as error:
            log_fallback("the temporary folder is full")
            self.result.is_complete = False
            return self._fail(
                f"The temporary folder cannot be written ({error}), which says nothing about the file. "
                "Free some space there, or set TMPDIR to another folder."
            )

    def _fail(self, problem: str) -> bool:
        self.result.problems.append(problem)
        return False

    def _check_file(self) -> bool:
        try:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            self._folder = pathlib.Path(folder)
            path = self._folder / "model.onnx"
            if isinstance(self._source, torch.onnx.ONNXProgram):
                self._source.save(path)
            elif isinstance(self._source, onnx.ModelProto):
                onnx.save(self._source, path)
            else:
                path = pathlib.Path(self._source)
        except OSError as error:
            raise _NoRoom(error.strerror or error) from error
        try:
            onnx.checker.check_model(path, full_check=True)
            self._file = File(path)
            self.rounds_activations = any(map(self._file.rounds_activations, self._file.segments))
        except Exception as error:
            log_fallback("the checker rejects the file")
            return self._fail(f"The ONNX checker rejects the file. {summarize(error)}")
        if self._conversion is not None and path == self._source:  # The runtime needs the room that its weights take.
            _ = self._tensors
            self._conversion.release_weights(self._file.model)
        return True

    @functools.cached_property
    def _tensors(self) -> tuple[Contents, TensorComparison]:
        expected = self._expected_tensors()
        return dataclasses.replace(expected, tensors={}), TensorComparison(self._file.model, expected)

    def _run(self) -> bool:
        """Run the file on every input that the model takes, also at a second size of each dynamic axis."""
        if STATE in self._file.model.metadata_props and (problem := self._adopt_state()):
            return self._fail(problem)
        if any(map(window_of, self._file.outputs)) and isinstance(self._model, torch.nn.Module):
            self._reference = Reference(with_windows_of(self._file.outputs, self._model), self._evaluate)
        start, turns = time.perf_counter(), self._turns()
        seconds = time.perf_counter() - start
        self._samples, self._shapes = [turn.sample for turn in turns], ""
        try:
            self._runtime, name_of_host = self._resources.enter_context(self._file.host.started())
            self._runtime.allow_for(self._file.stored_bytes, seconds)
            self._session = self._file.host.open(self._runtime, self._file.path)
            for turn in turns:
                self._run_file(turn.sample, turn.expected, turn.continues)
            sizes = _inputs.second_sizes(self._file.inputs, self._samples[0]) if self._varies_samples else ()
            for name, alone, together in sizes:
                try:
                    self._run_at_second_size(name, alone, together)
                except RuntimeFailure as error:
                    if CANNOT_SERVE not in str(error):
                        raise
                    log_fallback("the file stops at a second size")
                    self.result.notes.append(f"The file stops at a second size of axis '{name}', as it should.")
            self._close_and_time()
            self.result.runtimes.append(name_of_host)
        except (RuntimeFailure, ValueError) as error:
            log_fallback("the runtime fails on the file")
            inputs = f" on {self._shapes}" if self._shapes else ""
            return self._fail(f"ONNX Runtime cannot run the file{inputs}. {' '.join(str(error).split())[:500]}")
        return True

    def _close_and_time(self) -> None:
        file = self._file
        if spared := file.host.memory_to_spare(file.path):
            self.result.highlight(
                f"ONNX Runtime takes {byte_size(spared)} more as it loads this file, to unpack its weights. "
                "To spare that, it was verified without the runtime's optimizations."
            )
        has_timing = file.host.is_the_target and file.quantized_layers and not spared  # Other times say nothing.
        feeds = _inputs.feeds(file.inputs, self._samples[0])
        seconds = self._session.time(feeds) if has_timing else None
        self._session.close()
        if seconds is not None:
            self.result.timing = file.host.profile(self._runtime, file.path, file.model, feeds, seconds)

    def _run_file(self, sample: Sample, expected: list[Any], continues: bool = False) -> None:
        feeds = _inputs.feeds(self._file.inputs, sample)
        if continues and self._state is not None:
            names = [tensor.name for tensor in self._state.tensors]
            feeds.update(zip(names, self._runs[-1].actual[-len(names) :]))
        self._shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        results = self._session.run(feeds)
        actual = [results[str(value.name)] for value in self._file.outputs]
        self._runs.append(Comparison(sample, _measures.comparable(expected, len(actual)), actual))
        if self._shapes not in self.result.shapes_tried:
            self.result.shapes_tried.append(self._shapes)

    def _adopt_state(self) -> str:
        """Give the reference the model's state, and say what is wrong with the file's."""
        if self._conversion is not None and self._conversion.request.state is not None:
            self._state = self._conversion.request.state
        else:
            try:
                self._state = _sequences.state_of(self._model, self._file, self._samples[0], self._evaluate)
            except ModelFailure:
                raise
            except (ExportError, ValueError) as error:
                log_fallback("the model's state cannot be found")
                return f"The file has state, and the model's cannot be matched with it. {summarize(error)}"
        self._reference = Reference(self._model, self._evaluate, self._state)
        return _sequences.problem_of_first_values(self._file, self._state)

    def _turns(self) -> list[Turn]:
        try:
            if self._state is None:
                turns = [Turn(sample, self._reference.outputs(sample)) for sample in self._samples]
                distinct = self._first_valid(_inputs.with_distinct_tensors(self._samples))
                return turns if distinct is None or not self._varies_samples else [*turns, Turn(*distinct)]
            turns = _sequences.turns(self._reference, self._state, self._samples)
            self.result.notes.append(f"{len(turns)} calls were compared in a row, with the file fed its own state.")
            return turns
        except Exception as error:
            raise ModelFailure(
                f"The model itself fails on the inputs to verify with. {summarize(error.__cause__ or error)}"
            ) from error

    def _first_valid(self, candidates: list[Sample]) -> tuple[Sample, list[Any]] | None:
        for sample in candidates:
            with tolerated("the model does not take a second size", Exception):
                return sample, self._reference.outputs(sample)
        return None

    def _run_at_second_size(self, name: str, alone: list[Sample], together: list[Sample]) -> None:
        """Resize an axis alone, or else with its equals. A model may overlook that a mask no longer fits its input."""
        if found := self._first_valid(alone):
            try:
                return self._run_file(*found)
            except RuntimeFailure:
                if not together or not (found := self._first_valid(together)):
                    raise
                log_fallback("an axis grows only with its equals")
                self.result.notes.append(f"The file takes a second size of axis '{name}' only with its equals.")
        elif not (found := self._first_valid(together)):
            return self.result.notes.append(f"No valid input with a second size of axis '{name}' could be built.")
        shapes = [
            [getattr(leaf, "shape", None) for leaf in _upstream.pytree.tree_leaves(sample)]
            for sample in (found[0], *(run.sample for run in self._runs))
        ]
        if shapes[0] not in shapes[1:]:
            self._run_file(*found)

    def _compare(self) -> bool:
        file = self._file
        if any(len(run.expected) != len(run.actual) for run in self._runs):
            return self._fail(f"The file has {len(file.outputs)} outputs, and the model {len(self._runs[0].expected)}.")
        if problem := self._problem_of_keys():
            return self._fail(problem)
        self.noise = file.noise()
        # Once each layer is checked in order, whatever the model selects may differ by a flipped code.
        self._groups = file.selections if file.has_labels else file.detections
        if not self._varies_samples:  # A task's graphs select nothing, though the experts within them do.
            self._groups = []
        names = [str(value.name) for value in file.outputs]
        overall = EndToEnd(self._reference, names, self._runs, self.noise, groups=self._groups)
        if overall.matchings and not any(matching.total for matching in overall.matchings):
            self.result.notes.append("No sample has a detection, so none was compared. Verify on one that has some.")
        elif overall.matchings:
            worst = min(overall.matchings, key=lambda matching: matching.share)
            self.result.notes.append(f"Outputs of varying length were compared as sets: {worst}, at worst.")
        expected, tensors = self._tensors
        if expected.qparams is not None and tensors.unknown:
            self.result.notes.append(f"These tensors were checked only by running: {', '.join(tensors.unknown[:5])}.")
        self._note_limits()
        is_layered = file.has_labels or (file.is_ours and not expected.has_labels)
        if is_layered:
            self._compare_layers(tensors, overall)
        elif tensors.problems:
            self._fail(f"The tensor {next(iter(tensors.problems.values()))}.")
        if overall.problem_of_shapes:
            return self._fail(overall.problem_of_shapes)
        self.result.outputs = overall.results()  # After the layers, whose run of the model it can use.
        if not self.result.layers and self.result.ok:
            self._fail_if_quantized(expected)
        tolerance = _tolerances.FLOAT_OPERATORS
        for segment in file.segments:
            tolerance = tolerance.or_looser(file.rounding_of(segment))
        if self.result.ok and (problem := overall.misreading(tolerance.decibels)):
            self._fail(problem)
        wanted, multiples = (GROSS_ERROR, (1, 10, 100)) if is_layered else (tolerance.decibels, (1, 10))
        if self.result.ok and (problem := overall.problem(wanted, multiples, 0.5 if is_layered else 0.9)):
            self._fail(problem)
        if self.result.ok and not is_layered and tolerance == _tolerances.FLOAT_OPERATORS:
            self.result.problems += filter(None, [overall.quiet_problem()])
        if self.result.ok and not self._has_evidence():
            self.result.is_complete = False
            self._fail("The outputs have no finite value on these inputs, so nothing was compared. Give other inputs.")
        return self.result.ok

    def _has_evidence(self) -> bool:
        """Tell whether anything was compared. A detector that finds nothing has still had its layers compared."""
        selects = self._file.detections or (self._file.selections and self.result.layers)
        if selects and any(tensor.numel() for tensor in tensors_in(self._samples)):
            return True
        return any(np.isfinite(array).any() for run in self._runs for array in run.expected)

    def _problem_of_keys(self) -> str:
        """Name a dict key that is out of the file's order, since the values are matched by their order."""
        own = self._reference.output_keys
        recorded = [value.metadata_props.get(OUTPUT_KEY) for value in self._file.outputs]
        if not any(recorded) and len(own) > 1 and {value.name for value in self._file.outputs} == set(own):
            recorded = [value.name for value in self._file.outputs]
        for value, key, wanted in zip(self._file.outputs, recorded, own):
            if key and wanted and key != wanted:
                return f"Output '{value.name}' is '{key}' in the file, and the model returns '{wanted}' in its place."
        return ""

    def _compile(self, driver: Driver) -> bool:
        end_to_end = functools.partial(
            EndToEnd, self._reference, noise=max(self.noise, driver.noise), groups=self._groups
        )
        OtherRuntime(driver, self._file, self._runs, self._cut, end_to_end, self.result).check()
        return self.result.ok

    def _expected_tensors(self) -> Contents:
        if self._conversion is not None:
            return self._conversion.contents()
        if self._file.is_ours:
            try:
                guess = functools.partial(request_for, self._model, self._file, self._samples[0], self._evaluate)
                return read_model_again(self._request or guess(self._state), self._file)
            except Exception as error:
                log_fallback("the model cannot be read again")
                self.result.notes.append(f"Only parameters and packed codes were compared by value. {summarize(error)}")
        return parameters_of(self._model)

    def _note_limits(self) -> None:
        if self._file.noise() > 1e-6 and self._file.options.exact:
            self.result.notes.append("PyTorch rounds to 16 bits at each step, so those layers have wider limits.")
        if not self._file.options.exact:
            self.result.notes.append("The file was exported with exact=False, so the inexact layers have wider limits.")

    def _read_kernels(self) -> Kernels | None:
        file, result = self._file, self.result
        if not file.host.is_the_target:  # ONNX Runtime's choice says nothing about that runtime's.
            result.quantized_kernels, result.integer_kernels = file.quantized_layers, file.layers_on_codes
            return None
        try:
            kernels = file.host.kernels(self._runtime, file.path)
        except Exception as error:  # It has loaded this file already, so it could not write the result.
            log_fallback("the runtime's kernels cannot be read")
            result.notes.append(f"ONNX Runtime's choice of kernels could not be read. {summarize(error)}")
            return None
        result.quantized_kernels = file.quantized_layers
        result.integer_kernels = min(kernels.integer_layers, file.quantized_layers)
        return kernels

    def _compare_layers(self, tensors: TensorComparison, overall: EndToEnd) -> None:
        kernels = self._read_kernels()
        try:
            checker = LayerChecker(self._file, self._runtime, self._folder, self._reference, kernels, tensors, overall)
            for run in self._runs:
                checker.check(run.sample)
        except Exception as error:
            if isinstance(error, OSError) and (error.errno in _OUT_OF_ROOM or error.errno is None):
                raise _NoRoom(error.strerror or error) from error
            log_fallback("the layers cannot be checked")
            self._fail(f"The file's layers do not take the model's intermediate values. {summarize(error)}")
            return
        self.result.layers, self._cut = checker.results(), checker.cut_file
        if (first := self.result.first_divergence) is not None:
            hint = checker.saturation_hint() if first.on_integer_kernel or self._file.driver else ""
            self._fail(f"The first layer that differs is {first}. {hint}".rstrip())

    def _fail_if_quantized(self, expected: Contents) -> None:
        if not expected.has_labels and not self._reference.record(self._samples[0], ()).calls:
            return
        if self._file.is_all_float():
            self._fail("The model is quantized, and the file holds nothing but float weights and arithmetic.")
        elif self._conversion is not None and not expected.has_labels:
            self._fail(
                "No layer could be checked, because the model is quantized in a way that is not recognised. "
                "docs/libraries.md lists the ways that are."
            )
        elif not self._file.has_labels and (expected.has_labels or not self._file.is_ours):
            self._fail(
                "The model is quantized, and no layer could be checked, because the file lacks the labels that "
                "torch_onnx_q.export writes. Verify the file before another tool rewrites it."
            )


class _NoRoom(Exception):
    """The temporary folder is full, or cannot be written."""
