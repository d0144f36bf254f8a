"""End to end: the outputs, beside how far PyTorch is from itself under noise."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from torch_onnx_q._verification import _measures
from torch_onnx_q._verification._reference import Reference, Sample
from torch_onnx_q._verification._result import OutputResult

_FLIPPED_SHARE = 1e-3  # Of a static layer's codes. About as many differ between two correct integer kernels.
_MARGIN = 10  # dB below the noise floor.
_LARGEST_NOISE = 0.04

Measure = Callable[[np.ndarray, np.ndarray], float]


@dataclasses.dataclass(frozen=True)
class Comparison:
    sample: Sample
    expected: list[np.ndarray]
    actual: list[np.ndarray]

    def figures(self, measure: Measure) -> list[float]:
        return list(map(measure, self.expected, self.actual))


class Ends:
    def __init__(
        self,
        reference: Reference,
        names: list[str],
        runs: list[Comparison],
        noise: float,
        measure: Measure = _measures.sqnr,
    ) -> None:
        self._reference, self._names, self._runs, self._noise = reference, names, runs, noise
        self._measure = measure
        self._worst = min(runs, key=lambda run: min(run.figures(measure), default=_measures.IDENTICAL))
        # Noise is added to the model as we read it, so that is what it is measured against. Measured against
        # PyTorch's own run, a fault in our reading would count as noise and excuse the file.
        self._as_read = self._arrays(reference.record(self._worst.sample, ()).outputs)
        self.floors = functools.cache(self._floors)

    def _arrays(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        return _measures.comparable(outputs, len(self._names))

    def _floors(self, times: int) -> list[float]:
        """Per output, the worst agreement of PyTorch with itself under so many times the noise of a right file."""
        amount, figures = min(self._noise * times, _LARGEST_NOISE), [[_measures.IDENTICAL] * len(self._names)]
        for seed in range(1, 4):
            noisy = self._arrays(
                self._reference.noisy_outputs(self._worst.sample, amount, _FLIPPED_SHARE * times, seed)
            )
            if [array.shape for array in noisy] == [array.shape for array in self._as_read]:
                figures.append(list(map(self._measure, self._as_read, noisy)))
        return np.min(figures, axis=0).tolist()

    def results(self) -> list[OutputResult]:
        results = []
        for index, name in enumerate(self._names):
            pairs = [(run.expected[index], run.actual[index]) for run in self._runs]
            shares = [share for pair in pairs if (share := _measures.top1_agreement(*pair)) is not None]
            agreement = min(_measures.sqnr(*pair) for pair in pairs)
            error = max(_measures.largest_error(*pair) for pair in pairs)
            top1 = float(np.mean(shares)) if shares else None
            results.append(OutputResult(name, agreement, error, top1, self.floors(1)[index]))
        return results

    def misreading(self, wanted: float) -> str:
        """Layers are checked against our reading of the model, which for TorchScript is our own interpreter."""
        if [array.shape for array in self._as_read] != [array.shape for array in self._worst.expected]:
            return "The model's outputs have other shapes when torch_onnx_q runs it than when PyTorch does."
        figures = list(map(_measures.sqnr, self._worst.expected, self._as_read))
        if (index := self._first_below(figures, wanted, (1, 10))) is None:
            return ""
        return (
            f"Output '{self._names[index]}' agrees to only {figures[index]:.0f} dB between PyTorch's run of the model "
            "and torch_onnx_q's, which the file was made from."
        )

    def problem(self, wanted: float, multiples: tuple[int, ...]) -> str:
        figures = np.min([run.figures(self._measure) for run in self._runs], axis=0).tolist()
        if (index := self._first_below(figures, wanted, multiples)) is None:
            return ""
        return f"Output '{self._names[index]}' agrees to {figures[index]:.0f} dB, far below PyTorch's own noise floor."

    def _first_below(self, figures: list[float], wanted: float, multiples: tuple[int, ...]) -> int | None:
        """Whether noise flips a code is a matter of chance, so it gets more than one chance before an output fails."""
        below = [index for index, figure in enumerate(figures) if figure < wanted]
        for times in multiples:
            below = below and [index for index in below if figures[index] < self.floors(times)[index] - _MARGIN]
        return below[0] if below else None
