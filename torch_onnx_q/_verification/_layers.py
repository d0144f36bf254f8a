"""Layer by layer: each piece of the file gets PyTorch's input, so that no error is inherited."""

from __future__ import annotations

import dataclasses
import pathlib
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q._verification import _measures, _runtime
from torch_onnx_q._verification._reference import Reference, Sample
from torch_onnx_q._verification._result import LayerResult
from torch_onnx_q._verification._segments import Segment, as_in_file, cut, find_segments
from torch_onnx_q._verification._watchers import Recording

_RETRIES = 5
_FLOAT = "float operators"
# The share of codes that may be one step off. Averages land on ties often, and a flat region repeats one flip.
_SHARE_A_STEP_OFF = 0.4


@dataclasses.dataclass(frozen=True)
class Limits:
    """The least SQNR, in dB, of a layer with a float output."""

    quantized: float = 80
    floating: float = 60


class LayerChecker:
    def __init__(self, path: pathlib.Path, folder: pathlib.Path, reference: Reference, limits: Limits) -> None:
        self._reference, self._limits = reference, limits
        self._model = ir.load(path)
        self._inputs, self._outputs = _runtime.user_inputs(self._model), list(self._model.graph.outputs)
        self.segments = find_segments(self._model)
        self._results: dict[Any, LayerResult] = {}
        if self.segments:
            self._kernels = _runtime.kernels_by_value(path, folder)
            self._stored = {v: _measures.fingerprint(v.const_value.numpy()) for s in self.segments for v in s.weights()}  # type: ignore
            cut(self._model, self.segments)
            ir.save(self._model, folder / "cut.onnx", external_data="cut.data")
            self._session = _runtime.open_session(folder / "cut.onnx", _runtime.is_for_gpu(self._model))

    def results(self) -> list[LayerResult]:
        """Every quantized layer, and the float stretches between them that disagree."""
        return [result for result in self._results.values() if not result.ok or result.operator != _FLOAT]

    def check(self, sample: Sample) -> None:
        recording = self._reference.record(sample)
        if absent := next(
            (s for s in self.segments if s.checkpoints and not as_in_file(s, recording.values, "in")), None
        ):
            point = absent.checkpoints[0]
            problem = "the file has this layer, and the model never calls it"
            self._results[point] = LayerResult(point.module, point.operator, False, 0, problem=problem)
            return
        self._check_for_skipped_steps(sample, recording)
        actual = self._run(sample, recording)
        retries: list[tuple[Recording, dict[str, np.ndarray]]] = []
        for segment in self.segments:
            if segment.value.is_graph_input():
                continue
            key, result = self._judge(segment, recording, actual[str(segment.value.name)])
            if not result.ok and result.steps is None and result.operator != _FLOAT and "dB" in result.problem:
                retries = retries or [
                    (r, self._run(sample, r)) for r in (self._reference.record(sample, n + 1) for n in range(_RETRIES))
                ]
                if sum(self._passes_retry(segment, *retry) for retry in retries) > _RETRIES // 2:
                    result.ok, result.problem = True, ""
            self._merge(key, result)

    def _check_for_skipped_steps(self, sample: Sample, recording: Recording) -> None:
        """What is one value in the file must be one in PyTorch, or else PyTorch computes something in between."""
        outputs = _measures.comparable(recording.outputs, len(self._outputs))
        ends = [*zip(self._inputs, _runtime.feeds(self._inputs, sample).values()), *zip(self._outputs, outputs)]
        for segment in self.segments:
            singles = (dataclasses.replace(segment, checkpoints=[point]) for point in segment.checkpoints)
            found = [pair for single in singles if (pair := as_in_file(single, recording.values, "out"))]
            arrays = [array for _, array in found] + [array for value, array in ends if value is segment.value]
            for other in arrays[1:] if found else ():
                agreement = _measures.sqnr(other, arrays[0]) if other.shape == arrays[0].shape else 0.0
                if agreement < self._limits.floating:
                    problem = (
                        f"the model computes something next to this layer that the file lacks ({agreement:.0f} dB)"
                    )
                    result = LayerResult(found[0][0].module, _FLOAT, False, agreement, problem=problem)
                    self._merge(("skipped", segment.value), result)

    def _run(self, sample: Sample, recording: Recording) -> dict[str, np.ndarray]:
        feeds = _runtime.feeds(self._inputs, sample)
        feeds |= {s.fed_as: as_in_file(s, recording.values, "in")[1] for s in self.segments if s.fed_as}  # type: ignore[index]
        return dict(zip((output.name for output in self._session.get_outputs()), self._session.run(None, feeds)))

    def _passes_retry(self, segment: Segment, recording: Recording, actual: dict[str, np.ndarray]) -> bool:
        """A code that flipped on a tie does not flip again on other inputs, while a fault stays.

        Over a long recurrence some code always flips. There PyTorch's own sensitivity is the measure.
        """
        point, expected = as_in_file(segment, recording.values, "out")  # type: ignore[misc]
        nudged = recording.nudged.get(point)
        floor = _measures.IDENTICAL if nudged is None else _measures.typical_row_sqnr(expected, nudged)
        return _measures.typical_row_sqnr(expected, actual[str(segment.value.name)]) >= min(
            self._limits.quantized, floor - 10
        )

    def _judge(self, segment: Segment, recording: Recording, actual: np.ndarray) -> tuple[Any, LayerResult]:
        point, expected = as_in_file(segment, recording.values, "out") or (None, None)
        if expected is None:
            expected = _measures.comparable(recording.outputs, len(self._outputs))[self._outputs.index(segment.value)]
        is_layer = point is not None and point.role.startswith("out")
        call = point and dataclasses.replace(point, role="")
        own_weights = recording.weights.get(call) if call and is_layer else None
        module = point.module if point and own_weights else segment.module()
        module = module if module is not None else point.module if point else ""
        result = LayerResult(module, point.operator if point and is_layer else _FLOAT, True, 0)
        self._note_kernel(segment, result)
        if expected.shape != actual.shape:
            result.problem = f"its shape is {list(actual.shape)}, and PyTorch's {list(expected.shape)}"
        elif point is not None and actual.dtype.kind in "iu" and actual.itemsize == 1:
            result.sqnr = (
                _measures.sqnr(expected - expected.mean(), actual - expected.mean())
                if expected.size
                else _measures.IDENTICAL
            )
            result.steps, result.problem = _compare_codes(expected, actual, point.operator)
        else:
            result.sqnr = _measures.sqnr(expected, actual)
            limit = self._limits.quantized if is_layer and segment.heavy_nodes() else self._limits.floating
            if _measures.typical_row_sqnr(expected, actual) < limit or result.sqnr < min(limit, 20):
                result.problem = f"{result.sqnr:.0f} dB, where {limit:.0f} are needed"
        changed = [
            v.name
            for v in segment.weights()
            if own_weights and self._stored[v] not in own_weights and "coarsened" not in str(v.name)
        ]
        if changed:
            result.problem = f"the integers of '{changed[0]}' are not the model's"
        result.ok = not result.problem
        return call if is_layer else segment.value, result

    def _note_kernel(self, segment: Segment, result: LayerResult) -> None:
        if heavy := segment.heavy_nodes():
            produced = (str(value.name) for node in segment.nodes for value in node.outputs)
            found = [kernel for name in produced for kernel in self._kernels.get(name, ())] or [
                n.op_type for n in heavy
            ]
            result.kernel = ", ".join(dict.fromkeys(found))
            result.on_integer_kernel = set(found) <= _runtime.INTEGER_KERNELS

    def _merge(self, key: Any, new: LayerResult) -> None:
        old = self._results.setdefault(key, new)
        old.sqnr, old.ok, old.problem = min(old.sqnr, new.sqnr), old.ok and new.ok, old.problem or new.problem
        old.steps = max((steps for steps in (old.steps, new.steps) if steps is not None), default=None)


def _compare_codes(expected: np.ndarray, actual: np.ndarray, operator: str) -> tuple[int, str]:
    off = np.abs(expected.astype(np.int32) - actual)
    steps, count = int(off.max(initial=0)), int(np.count_nonzero(off))
    if steps > 1:
        return steps, f"up to {steps} steps off"
    if operator in ("aten::interpolate", "aten::upsample_bilinear2d"):  # PyTorch truncates some layouts' results.
        return steps, ""
    allowed = 2 + off.size * _SHARE_A_STEP_OFF
    return steps, f"{count / off.size:.0%} of its outputs are a step off" if count > allowed else ""
