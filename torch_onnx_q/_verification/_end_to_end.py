"""This module compares the outputs end to end, and allows for how far noise moves PyTorch's own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from torch_onnx_q._runner._reference import Reference, Sample
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._verification import _sets
from torch_onnx_q._verification._result import OutputResult
from torch_onnx_q._verification._sets import Group
from torch_onnx_q._verification._tolerances import FLOAT_OPERATORS, wrong_quiet_part

_FLIPPED_SHARE = 1e-3  # Of a static layer's codes. About as many differ between two correct integer kernels.
_MARGIN = 10  # dB below the noise floor.
_LARGEST_NOISE, _NOISY_RUNS = 0.04, 3
_SHARE_MARGIN = 0.15  # Of the detections, below what PyTorch keeps of its own under noise.

Measure = Callable[[np.ndarray, np.ndarray], float]

GROSS_ERROR = 20.0  # dB. Once each layer agrees, outputs need only exceed this: deep quantized networks are chaotic.


@dataclasses.dataclass(frozen=True)
class Comparison:
    sample: Sample
    expected: list[np.ndarray]
    actual: list[np.ndarray]

    def figures(self, measure: Measure) -> list[float]:
        return list(map(measure, self.expected, self.actual))


class EndToEnd:
    def __init__(
        self,
        reference: Reference,
        names: list[str],
        runs: list[Comparison],
        noise: float,
        measure: Measure = _measures.sqnr,
        groups: Sequence[Group] = (),
    ) -> None:
        """Compare the runs. `groups` are the outputs that count as sets."""
        self._groups, self._in_sets = groups, {position for group in groups for position in group.axes}
        matched = [_sets.aligned(groups, run.expected, run.actual, _sets.ROUGH) for run in runs]
        self.matchings = [matching for _, _, matchings in matched for matching in matchings]
        given = runs
        runs = [Comparison(run.sample, expected, actual) for run, (expected, actual, _) in zip(runs, matched)]
        self._reference, self._names, self._runs, self._noise = reference, names, runs, noise
        self._measure = measure
        self.problem_of_shapes = next(filter(None, (_problem_of_shapes(run) for run in runs)), "")
        ranks = [
            (not _problem_of_shapes(run), min((each.share for each in matchings), default=1), self._lowest(run))
            for run, (_, _, matchings) in zip(runs, matched)
        ]
        self._worst = given[ranks.index(min(ranks))]
        self._noisy_run = functools.cache(self._noisy_outputs)

    @functools.cached_property
    def _as_read(self) -> list[np.ndarray]:
        """Return what noise is measured against. With PyTorch's own run, a fault in our reading would be noise."""
        return self._arrays(self._reference.outputs_as_read(self._worst.sample))

    def _lowest(self, run: Comparison) -> float:
        return 0 if _problem_of_shapes(run) else min(run.figures(self._measure), default=_measures.IDENTICAL)

    def _arrays(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return _measures.comparable(outputs, len(self._names))

    def _noisy_outputs(self, times: int, seed: int) -> list[np.ndarray]:
        amount = min(self._noise * times, _LARGEST_NOISE)
        return self._arrays(self._reference.noisy_outputs(self._worst.sample, amount, _FLIPPED_SHARE * times, seed))

    def _noisy(self, times: int, runs: int = _NOISY_RUNS) -> list[list[np.ndarray]]:
        return [self._noisy_run(times, seed) for seed in range(1, runs + 1)]

    def floors(self, times: int, runs: int = _NOISY_RUNS) -> list[float]:
        """Return each output's worst agreement of PyTorch with itself, under `times` the noise of a right file."""
        figures = [[_measures.IDENTICAL] * len(self._names)]
        for outputs in self._noisy(times, runs):
            as_read, noisy, _ = _sets.aligned(self._groups, self._as_read, outputs, _sets.ROUGH)
            if [array.shape for array in noisy] == [array.shape for array in as_read] and len(noisy) == len(
                self._names
            ):
                figures.append(list(map(self._measure, as_read, noisy)))
        return np.min(figures, axis=0).tolist()

    def results(self) -> list[OutputResult]:
        needs_no_excuse = min(map(self._lowest, self._runs)) >= FLOAT_OPERATORS.decibels
        results, floors = [], self.floors(1, 1 if needs_no_excuse else _NOISY_RUNS)
        for index, name in enumerate(self._names):
            pairs = [(run.expected[index], run.actual[index]) for run in self._runs]
            shares = [share for pair in pairs if (share := _measures.top1_agreement(*pair)) is not None]
            agreement = min(_measures.sqnr(*pair) for pair in pairs)
            error = max(_measures.largest_error(*pair) for pair in pairs)
            top1 = float(np.mean(shares)) if shares else None
            results.append(OutputResult(name, agreement, error, top1, floors[index]))
        return results

    def misreading(self, wanted: float) -> str:
        """Say how our run of the model differs from PyTorch's.

        Layers are checked against our run, which for TorchScript is by our own interpreter.
        """
        expected, as_read, matchings = _sets.aligned(self._groups, self._worst.expected, self._as_read, _sets.ROUGH)
        is_unlike = any(self.is_too_few(matching.share, 0.9, (1, 10)) for matching in matchings)
        if is_unlike or [array.shape for array in as_read] != [array.shape for array in expected]:
            return "The model's outputs have other shapes when torch_onnx_q runs it than when PyTorch does."
        figures = list(map(_measures.sqnr, expected, as_read))
        if (index := self._first_below(figures, wanted, (1, 10))) is None:
            return ""
        return (
            f"Output '{self._names[index]}' agrees to only {figures[index]:.0f} dB between PyTorch's run of the model "
            "and torch_onnx_q's, which the file was made from."
        )

    def is_too_few(self, share: float, wanted: float, multiples: tuple[int, ...]) -> bool:
        """Tell whether too few detections match. It is enough if PyTorch keeps about as few under noise."""
        for times in multiples if share < wanted else ():
            compared = (_sets.aligned(self._groups, self._as_read, noisy, _sets.ROUGH) for noisy in self._noisy(times))
            floor = min((each.share for _, _, matchings in compared for each in matchings), default=1)
            if share >= floor - _SHARE_MARGIN:
                return False
        return share < wanted

    def problem(self, wanted: float, multiples: tuple[int, ...], wanted_share: float = 0.5) -> str:
        worst = min(self.matchings, key=lambda matching: matching.share, default=None)
        if worst is not None and self.is_too_few(worst.share, wanted_share, multiples):
            return f"Only {worst}, far fewer than PyTorch keeps of its own under noise."
        figures = np.min([run.figures(self._measure) for run in self._runs], axis=0).tolist()
        if (index := self._first_below(figures, wanted, multiples)) is None:
            return ""
        return f"Output '{self._names[index]}' agrees to {figures[index]:.0f} dB, far below PyTorch's own noise floor."

    def quiet_problem(self) -> str:
        """Name a part of an output that is wrong beside larger values, unless noise does the same to PyTorch's."""

        def problems(expected: list[np.ndarray], actual: list[np.ndarray], index: int) -> str:
            a, b = expected[index], actual[index]
            if not a.size or a.shape != b.shape:
                return ""
            return wrong_quiet_part(_measures.signal_of(a), _measures.error_of(a, b))

        for run, (index, name) in itertools.product(self._runs, enumerate(self._names)):
            problem = "" if index in self._in_sets else problems(run.expected, run.actual, index)
            if problem and not any(problems(self._as_read, noisy, index) for noisy in self._noisy(10)):
                return f"In output '{name}', {problem}."
        return ""

    def _first_below(self, figures: list[float], wanted: float, multiples: tuple[int, ...]) -> int | None:
        """Return the first output far below the noise floor. Noise flips codes by chance, so it gets several tries."""
        below = [index for index, figure in enumerate(figures) if figure < wanted and index not in self._in_sets]
        for times in multiples:
            below = below and [index for index in below if figures[index] < self.floors(times)[index] - _MARGIN]
        return below[0] if below else None


def _problem_of_shapes(run: Comparison) -> str:
    shapes = [[list(np.shape(array)) for array in side] for side in (run.actual, run.expected)]
    return (
        "" if shapes[0] == shapes[1] else "The file's outputs have the shapes {}, and the model's {}.".format(*shapes)
    )
