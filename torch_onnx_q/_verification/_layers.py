"""This module compares layer by layer. Each piece of the file gets PyTorch's input, so that no error is inherited."""

import dataclasses
import functools
import itertools
import pathlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _upstream
from torch_onnx_q._calls._position import MODULE_CALL, Checkpoint
from torch_onnx_q._graph import _onnx_graph
from torch_onnx_q._graph._onnx_layers import Kernels, is_integer_kernel
from torch_onnx_q._recording._table import Trait
from torch_onnx_q._runner import _watchers
from torch_onnx_q._runner._reference import Reference, Sample
from torch_onnx_q._runner._watchers import Recording
from torch_onnx_q._runtime import Runtime, RuntimeFailure, Session
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._tensor_tools._kinds import is_float_input
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._verification import _cancellation, _inputs, _sets, _tolerances
from torch_onnx_q._verification._compiling import CutFile, Piece
from torch_onnx_q._verification._end_to_end import EndToEnd
from torch_onnx_q._verification._file import File
from torch_onnx_q._verification._result import LayerResult
from torch_onnx_q._verification._segments import Segment, as_in_file, cut
from torch_onnx_q._verification._tensors import TensorComparison
from torch_onnx_q._verification._tolerances import Tolerance

_FLOAT, _UNLABELLED = "float operators", "quantized operators"
_Key = Checkpoint | ir.Value | tuple[str, ir.Value]  # A call, a piece without one, or a step that the file skips.
_RETRIES, _RETRY_NOISE = 5, 0.02  # Enough to move every value to another place between two codes.
_RECURRENT = ("Scan", "LSTM", "GRU", "DynamicQuantizeLSTM")
_RUNTIME_SATURATES = (
    "The cause is this CPU, which lacks VNNI: ONNX Runtime's sums saturate in this layer. Export with "
    "uint8_weights=True. If PyTorch's saturate too, quantize with reduce_range or under qnnpack."
)
_PYTORCH_SATURATES = (
    "The cause may be this CPU, which lacks VNNI: this layer's codes are large enough for PyTorch's own sums to "
    "saturate. Quantize with reduce_range, on the activations or on the weights, or under qnnpack."
)


@dataclasses.dataclass(frozen=True)
class _Run:
    """A `_Run` holds PyTorch's values, and what the pieces make of them."""

    feeds: dict[str, np.ndarray]
    recording: Recording
    results: dict[str, np.ndarray]
    movements: dict[float, dict[str, np.ndarray]] = dataclasses.field(default_factory=dict)  # By the amount of noise.


class LayerChecker:
    def __init__(
        self,
        file: File,
        runtime: Runtime,
        folder: pathlib.Path,
        reference: Reference,
        kernels: Kernels | None,
        tensors: TensorComparison,
        end_to_end: EndToEnd,
    ) -> None:
        """Cut `file.model` in place, and open it in the runtime."""
        self._file, self._runtime, self._reference, self._kernels = file, runtime, reference, kernels
        self._wrong_tensors, self._shares, self._coarsened = tensors.problems, tensors.shares, tensors.coarsened
        self._end_to_end = end_to_end
        self._wanted = {point for segment in file.segments for point in segment.checkpoints}
        self._results: dict[_Key, LayerResult] = {}
        self._quantized: set[_Key] = set()
        self._first_failure: tuple[Segment, _Run] | None = None
        self._compared_codes: set[Checkpoint] = set()
        self.cut_file: CutFile | None = None  # For the target's own runtime, with the first sample.
        self._stored = {
            (value, segment.columns.start): _measures.fingerprint(segment.own_part(_onnx_graph.constant_array(value)))
            for segment in file.segments
            for value in segment.weights()
        }
        cut(file.model, file.segments)
        self._output_names = [str(value.name) for value in file.outputs]
        self._path = folder / "cut.onnx"
        ir.save(file.model, self._path, external_data="cut.data")
        self._session: Session = file.host.open(runtime, self._path)

    def results(self) -> list[LayerResult]:
        """Return a result for every quantized layer, and for each float subgraph between them that disagrees."""
        return [result for key, result in self._results.items() if not result.ok or key in self._quantized]

    def check(self, sample: Sample) -> None:
        recording = self._reference.record(sample, self._wanted)
        for segment in self._file.segments:
            if segment.checkpoints and not as_in_file(segment, recording.values, "in"):
                point = segment.checkpoints[0]
                problem = "the file has this layer, and the model never calls it"
                self._results[point] = LayerResult(point.module, point.operator, False, 0, problem=problem)
                return
        self._check_for_skipped_steps(sample, recording)
        run = self._run(sample, recording)
        retry = functools.cache(functools.partial(self._retry, sample))
        probe = functools.cache(
            lambda: self._run(sample, self._reference.record(sample, self._wanted, _watchers.to_two_levels))
        )
        pieces = []
        for segment in self._file.segments:
            if segment.value.is_graph_input():
                continue
            call, result = self._describe(segment, recording)
            result.problem = self._wrong_tensor(segment, result, call, recording)
            if segment.has(_sets.SUPPRESSION) and segment.value.shape:
                disagreement = self._compare_as_sets(segment, result, run)
            else:
                disagreement = self._compare(segment, call, result, run, retry, probe)
            result.problem = result.problem or disagreement
            result.ok = not result.problem
            if not result.ok and not self._first_failure:
                self._first_failure = segment, run
            self._merge(call or segment.value, result)
            if call is not None or self._file.is_quantized(segment):
                self._quantized.add(call or segment.value)
            name = str(segment.value.name)
            pieces.append(Piece(result, name, run.results[name], self._is_rough(segment, result.module, recording)))
        if self.cut_file is None and self._file.driver is not None:
            self.cut_file = CutFile(self._path, run.feeds, pieces)

    def _is_rough(self, segment: Segment, module: str, recording: Recording) -> bool:
        is_narrow = self._rounding_of(segment, module, recording) != _tolerances.QUANTIZED_LAYER
        return is_narrow or self._file.rounds_activations(segment)

    def _check_for_skipped_steps(self, sample: Sample, recording: Recording) -> None:
        """Check that one value in the file is one in PyTorch too. Otherwise PyTorch computes something in between."""
        file = self._file
        outputs = _measures.comparable(recording.outputs, len(file.outputs))
        boundary = [*zip(file.inputs, _inputs.feeds(file.inputs, sample).values()), *zip(file.outputs, outputs)]
        for segment in file.segments:
            singles = (dataclasses.replace(segment, checkpoints=[point]) for point in segment.checkpoints)
            found = [pair for single in singles if (pair := as_in_file(single, recording.values, "out"))]
            arrays = [array for _, array in found] + [array for value, array in boundary if value is segment.value]
            for other in arrays[1:] if found else ():
                agreement = _measures.sqnr(other, arrays[0]) if other.shape == arrays[0].shape else 0.0
                if agreement < file.rounding_of(segment).or_looser(_tolerances.FLOAT_OPERATORS).decibels:
                    problem = (
                        f"the model computes something next to this layer that the file lacks ({agreement:.0f} dB)"
                    )
                    result = LayerResult(found[0][0].module, _FLOAT, False, agreement, problem=problem)
                    self._merge(("skipped", segment.value), result)

    def _run(self, sample: Sample, recording: Recording) -> _Run:
        feeds = _inputs.feeds(self._file.inputs, sample)
        for segment in self._file.segments:
            if segment.fed_as and (found := as_in_file(segment, recording.values, "in")):
                name, (_, array) = segment.fed_as, found
                feeds[name] = np.concatenate([feeds[name], array], -1) if segment.columns.start else array
        return _Run(feeds, recording, self._session.run(feeds))

    def _retry(self, sample: Sample, at_layers: bool, nudge: float, seed: int) -> _Run | None:
        """Run on slightly other inputs. `at_layers` changes each layer's too, which spoils other pieces."""
        shake = _watchers.shaking(_RETRY_NOISE, seed)
        other = _upstream.pytree.tree_map_only(is_float_input, shake, sample)
        changes = (shake if at_layers else None, _watchers.shaking(nudge, seed + _RETRIES) if nudge else None)
        with tolerated("a retry on other inputs fails", Exception):  # The model took another path, or refuses them.
            return self._run(other, self._reference.record(other, self._wanted, *changes))
        return None

    def _expected(self, segment: Segment, recording: Recording) -> np.ndarray:
        if found := as_in_file(segment, recording.values, "out"):
            return found[1]
        return _measures.comparable(recording.outputs, len(self._file.outputs))[self._file.outputs.index(segment.value)]

    def _describe(self, segment: Segment, recording: Recording) -> tuple[Checkpoint | None, LayerResult]:
        """Return the call that a piece ends with, if any, and a result without figures."""
        point = (as_in_file(segment, recording.values, "out") or (None,))[0]
        call = dataclasses.replace(point, role="") if point and point.side == "out" else None
        module = call.module if call and (call.columns or recording.calls.get(call)) else segment.module()
        if module is None:
            module = point.module if point else ""
        unnamed = _UNLABELLED if call is None and self._file.is_quantized(segment) else _FLOAT
        result = LayerResult(module, call.operator if call else unnamed, True, 0)
        if (heavy := segment.heavy_nodes()) and self._kernels is not None:
            found = self._kernels.of(segment.nodes) or heavy
            result.kernel = ", ".join(dict.fromkeys(node.op_type for node in found))
            result.on_integer_kernel = all(map(is_integer_kernel, found))
        return call, result

    def _wrong_tensor(
        self, segment: Segment, result: LayerResult, call: Checkpoint | None, recording: Recording
    ) -> str:
        for node in segment.all_nodes():
            if node in self._wrong_tensors and segment.has_share(self._shares.get(node, 0.0)):
                if call is None or not call.columns:
                    result.module = node.metadata_props.get(_onnx_graph.MODULE, result.module)
                return self._wrong_tensors[node]
        if call is None or call in self._compared_codes:
            return ""
        self._compared_codes.add(call)
        # This does not go through the exporter. A matmul has the weight transposed, with its channels last.
        weights = [codes for packed in recording.calls.get(call, ()) for codes in _watchers.packed_codes(packed)]
        layouts = (layout for w in weights for layout in (w, np.moveaxis(w, 1, -1).reshape(len(w), -1).T))
        own = set(map(_measures.fingerprint, layouts))
        for value in segment.weights() if own else ():
            if self._stored[value, segment.columns.start] not in own and value.name not in self._coarsened:
                return f"the integers of '{value.name}' are not the model's"
        return ""

    def _compare(
        self,
        segment: Segment,
        call: Checkpoint | None,
        result: LayerResult,
        run: _Run,
        retry: Callable[[bool, float, int], _Run | None],
        probe: Callable[[], _Run],
    ) -> str:
        """Fill in the figures, and say what is wrong."""
        expected, actual = self._pair(segment, run)
        traits = Trait.NONE if call is None else run.recording.traits.get(call, Trait.NONE)
        if expected.shape != actual.shape:
            return f"its shape is {list(actual.shape)}, and PyTorch's {list(expected.shape)}"
        rounding = self._rounding_of(segment, result.module, run.recording)
        is_narrow = rounding != _tolerances.QUANTIZED_LAYER
        is_computed_by_hand = any(point.limits is not None for point in segment.checkpoints)
        if is_narrow and is_computed_by_hand:
            result.sqnr = _measures.sqnr(expected, actual)
            result.steps, problem = _tolerances.compare_codes_in_16_bits(expected, actual, rounding)
            return problem
        if segment.checkpoints and actual.dtype.kind in "iu" and actual.itemsize == 1:
            centre = expected.mean() if expected.size else 0
            result.sqnr = _measures.sqnr(expected - centre, actual - centre)
            if segment.tolerance and not self._file.options.exact:
                result.steps, problem = _tolerances.compare_codes_loosely(expected, actual, segment.tolerance)
            else:
                axis = self._file.channel_axis(segment)
                result.steps, problem = _tolerances.compare_codes(expected, actual, traits, axis)
            return problem
        result.sqnr = _measures.sqnr(expected, actual)
        error = _measures.error_of(expected, actual)
        is_call = call is not None
        # In 16 bits, PyTorch rounds `x / scale` once more than the file, so that many codes differ.
        rounds_in_16_bits = (
            is_narrow and call is not None and call.operator == MODULE_CALL and self._file.rounds_activations(segment)
        )
        is_inexact = self._file.is_inexact(segment, traits)
        if rounds_in_16_bits:
            rounding = rounding.or_looser(_tolerances.ROUNDED_IN_16_BITS)
        # A single step has no Scan.
        is_recurrent = call is not None and (segment.has(*_RECURRENT) or call.operator.endswith(("_gru", "_lstm")))
        if is_inexact and not is_recurrent:
            problem = _tolerances.INEXACT.violation(expected, error)
            takes_a_probe = is_call and not segment.has("NonZero", "QMoE")  # It would not reach the layers of experts.
            return problem or (self._violation_on_probe(segment, probe(), rounding) if takes_a_probe else "")
        strict = _tolerances.QUANTIZED_LAYER if is_call and segment.heavy_nodes() else _tolerances.FLOAT_OPERATORS
        tolerance = strict.or_looser(rounding)
        if not (problem := tolerance.violation(expected, error)):
            return ""
        may_cancel = is_narrow and not is_call and not self._file.rounds_activations(segment)
        if may_cancel and self._only_cancels(segment, run, tolerance):
            return ""
        nudge = (_RETRY_NOISE if is_inexact else 1e-6) if is_recurrent else 0
        runs: Iterable[_Run] = filter(None, (retry(is_call, nudge, seed) for seed in range(_RETRIES)))
        if is_recurrent:
            runs = list(runs)
            tolerance = tolerance.or_looser(self._sensitivity(segment, runs, margin=0 if is_inexact else 10))
        elif not is_call and self._file.rounds_activations(segment):
            floor = min(self._end_to_end.floors(10))
            tolerance = tolerance.or_looser(Tolerance(max(floor - 10, _tolerances.INEXACT.decibels)))
        pairs = (self._pair(segment, each) for each in runs)
        errors = (_measures.error_of(*pair) for pair in pairs if pair[0].shape == pair[1].shape == error.shape)
        has_few_flips = self._file.rounds_activations(segment) and result.sqnr >= _tolerances.FLOAT_OPERATORS.decibels
        remaining = _violation_that_recurs(tolerance, expected, error, errors, has_few_flips)
        return problem if remaining is None else _tolerances.INEXACT.violation(expected, error) or remaining

    def _only_cancels(self, segment: Segment, run: _Run, tolerance: Tolerance) -> bool:
        """Tell whether a 16-bit piece is within its tolerance, but for the rounding of large terms that cancel."""
        expected, actual = self._pair(segment, run)
        error, rounding = _measures.error_of(expected, actual), tolerance.rounding
        if _tolerances.INEXACT.violation(expected, error):
            return False
        if rounding not in run.movements:
            terms, run.movements[rounding] = {each.fed_as for each in self._file.segments}, {}
            with tolerated("the pieces fail on noisy inputs", RuntimeFailure):
                found = _cancellation.movements(self._session, run.feeds, terms, run.results, rounding)
                run.movements[rounding] = found
        if (moved := run.movements[rounding].get(str(segment.value.name))) is None:
            return False
        remaining = _cancellation.without_cancellation(expected, error, segment.own_part(moved), rounding)
        return not tolerance.violation(expected, remaining)

    def _compare_as_sets(self, segment: Segment, result: LayerResult, run: _Run) -> str:
        """Compare a piece as a set, together with the other outputs that describe the same detections."""
        file = self._file
        position = file.outputs.index(segment.value) if segment.value in file.outputs else None
        if group := next((group for group in file.detections if position in group.axes), None):
            expected = group.rows_of(_measures.comparable(run.recording.outputs, len(file.outputs)))
            actual = group.rows_of([run.results[name] for name in self._output_names])
        else:
            expected, actual = ([array] for array in self._pair(segment, run))
        is_rough = self._is_rough(segment, result.module, run.recording) or not file.options.exact
        found = _sets.match(expected, actual, _sets.ROUGH if is_rough else _sets.CLOSE)
        pairs = [(e[found.expected], a[found.actual]) for e, a in zip(expected, actual) if found.actual]
        result.sqnr = min(itertools.starmap(_measures.sqnr, pairs), default=0 if found.total else _measures.IDENTICAL)
        return f"only {found}" if self._end_to_end.is_too_few(found.share, 0.9, (1,)) else ""

    def _rounding_of(self, segment: Segment, module: str, recording: Recording) -> Tolerance:
        """Return the tolerance for rounding. A float32 model may still compute a weight or a matmul in 16 bits."""
        rounding = self._file.rounding_of(segment)
        for dtype in recording.narrow_types.get(module, ()):
            rounding = rounding.or_looser(_tolerances.BY_TYPE[dtype])
        return rounding

    def _pair(self, segment: Segment, run: _Run) -> tuple[np.ndarray, np.ndarray]:
        return self._expected(segment, run.recording), segment.own_part(run.results[str(segment.value.name)])

    def _violation_on_probe(self, segment: Segment, probe: _Run, rounding: Tolerance) -> str:
        expected, actual = self._pair(segment, probe)
        problem = _tolerances.ON_TWO_LEVELS.or_looser(rounding).violation(
            expected, _measures.error_of(expected, actual)
        )
        return problem and f"on an input of zeros and ones, {problem}"

    def _sensitivity(self, segment: Segment, runs: list[_Run], margin: float) -> Tolerance:
        """Derive a tolerance from how far PyTorch is from itself. Over a long recurrence some code always flips."""
        worst = _measures.IDENTICAL
        for run in runs:
            point, expected = as_in_file(segment, run.recording.values, "out") or (None, None)
            if expected is not None and point in run.recording.nudged:
                worst = min(worst, _measures.sqnr(expected, run.recording.nudged[point]))
        is_steady = worst - margin >= _tolerances.QUANTIZED_LAYER.decibels
        return (
            _tolerances.QUANTIZED_LAYER if is_steady else Tolerance(max(worst - margin, _tolerances.INEXACT.decibels))
        )

    def _merge(self, key: _Key, new: LayerResult) -> None:
        old = self._results.setdefault(key, new)
        old.sqnr, old.ok, old.problem = min(old.sqnr, new.sqnr), old.ok and new.ok, old.problem or new.problem
        old.steps = max((steps for steps in (old.steps, new.steps) if steps is not None), default=None)

    def saturation_hint(self) -> str:
        """Explain the first layer that differs, if its tensors are right and its sums overflow on this CPU."""
        if self._first_failure is None or self._wrong_tensors or not self._file.host.saturates():
            return ""
        segment, run = self._first_failure
        name = str(segment.value.name)
        if self._file.host.is_the_target:  # A stand-in for another runtime never saturates.
            with tolerated("the runtime cannot compute exact sums", RuntimeFailure):
                exact = self._file.host.open(self._runtime, self._path, may_saturate=False).run(run.feeds)[name]
                if np.abs(_measures.error_of(exact, run.results[name])).max(initial=0) > _least_change(exact):
                    return _RUNTIME_SATURATES
        call, _ = self._describe(segment, run.recording)
        fed = (run.feeds.get(str(value.name)) for node in segment.nodes for value in node.inputs if value is not None)
        codes = (_measures.unsigned(array) for array in fed if array is not None and array.dtype.char in "bB")
        highest = max((int(array.max(initial=0)) for array in codes), default=0)
        for packed in run.recording.calls.get(call, ()) if call else ():
            if any(
                2 * highest * int(np.abs(w.astype(np.int16)).max()) >= 2**15 for w in _watchers.packed_codes(packed)
            ):
                return _PYTORCH_SATURATES
        return ""


def _violation_that_recurs(
    tolerance: Tolerance, expected: np.ndarray, error: np.ndarray, of_retries: Iterator[np.ndarray], has_few_flips: bool
) -> str | None:
    """Judge the errors that stay on other inputs, as a fault does and a flipped code does not.

    Each retry runs the whole model, so one must do for what looks like a few flips, if no error is in both runs.
    Return None if too few have run.
    """
    if (first := next(of_retries, None)) is None:
        return None
    if has_few_flips and not tolerance.violation(expected, np.minimum(np.abs(error), np.abs(first))):
        return ""
    errors = [first, *of_retries]
    return tolerance.violation(expected, np.median(errors, axis=0)) if len(errors) > _RETRIES // 2 else None


def _least_change(values: np.ndarray) -> float:
    """Return a change that is larger than two kernels differ by in rounding."""
    return 1.0 if values.dtype.kind in "iu" else 1e-4 * float(np.abs(values).max(initial=0))
