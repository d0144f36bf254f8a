"""Tolerances say how far a piece of the file may be from PyTorch, and where it is further."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch

from torch_onnx_q._recording._table import Trait
from torch_onnx_q._tensor_tools import _measures

_SLICE_MARGIN = 15  # dB. The worst of many short rows is well below their average.
# The share of codes that may be one step off. Averages land on ties often, and a flat region repeats one flip.
_SHARE_A_STEP_OFF = 0.4
_SHARE_IN_A_LAYER = 0.13  # Its bias is rounded by at most an eighth of a step.
_SHARE_CLIPPED = 0.02
_DISTINCT_CODES = 8  # A channel with fewer may lie on one tie, and so flip as a whole.


@dataclasses.dataclass(frozen=True)
class Tolerance:
    decibels: float
    share_of_spread: float = math.inf  # The largest error of one value, over the standard deviation of all.
    rounding: float = 1e-4  # What is allowed on top of that, over the value itself.

    def or_looser(self, other: Tolerance) -> Tolerance:
        return Tolerance(
            min(self.decibels, other.decibels),
            max(self.share_of_spread, other.share_of_spread),
            max(self.rounding, other.rounding),
        )

    def violation(self, expected: np.ndarray, error: np.ndarray) -> str:
        """Say what is out of tolerance, if anything: the whole, the worst row or channel, or one value."""
        if not error.any():
            return ""
        signal = _measures.signal_of(expected)
        power = _mean_square(signal)
        if (whole := float(_measures.decibels(power, _mean_square(error)))) < self.decibels:
            return f"{whole:.0f} dB, where {self.decibels:.0f} are needed"
        for kind, axes in _slices(signal.ndim):
            # A quiet row has the rounding errors of the others.
            figures = _measures.decibels(np.maximum(_mean_square(signal, axes), power), _mean_square(error, axes))
            if figures.min() < (needed := self.decibels - _SLICE_MARGIN):
                place = _place(figures.argmin(), figures)
                return f"{kind} {place} has {figures.min():.0f} dB, where {needed:.0f} are needed"
        may_cancel = self.decibels < QUANTIZED_LAYER.decibels
        if self.decibels >= FLOAT_OPERATORS.decibels and (problem := wrong_quiet_part(signal, error, may_cancel)):
            return problem
        if self.share_of_spread == math.inf:
            return ""
        if (spread := signal.std()) == 0 or _largest(error) <= self.share_of_spread * spread:
            return ""
        excess = np.abs(error) - self.rounding * np.abs(signal) - self.share_of_spread * spread
        if excess.max() > 0:
            share = abs(error.flat[excess.argmax()]) / spread
            return f"the value at {_place(excess.argmax(), excess)} is off by {share:.0%} of the spread"
        return ""


QUANTIZED_LAYER = Tolerance(80, 0.01)
FLOAT_OPERATORS = Tolerance(60, 0.02)
FLOAT16 = Tolerance(40, 0.04, 2**-8)
BFLOAT16 = Tolerance(28, 0.2, 2**-5)
INEXACT = Tolerance(12)
BY_TYPE = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
ROUNDED_IN_16_BITS = Tolerance(22)  # A layer that quantizes its own input. A 4-bit code that flips is a large error.
ON_TWO_LEVELS = Tolerance(40, 0.04)  # An inexact layer, on an input that every quantizer keeps.


def _mean_square(values: np.ndarray, axes: tuple[int, ...] | None = None) -> np.ndarray:
    sums = _measures.sum_of_squares(values, axes)
    return sums * (sums.size / values.size)


def _largest(values: np.ndarray) -> float:
    return float(max(values.max(), -values.min()))


def wrong_quiet_part(signal: np.ndarray, error: np.ndarray, may_cancel: bool = False) -> str:
    """Name a row or channel of small values, such as scores beside boxes, whose error the large ones hide.

    It is wrong if its error is over a tenth of its own values, and ten times what the large ones have. Where float
    operators `may_cancel`, as in `1 + tanh(x)`, a small result can carry the last bits of the largest.
    """
    last_bits = (_largest(signal) ** 2 if may_cancel else _mean_square(signal)) * 1e-14
    for kind, axes in _slices(signal.ndim) or [("value", ())] * (signal.ndim == 1):
        powers, noises = _mean_square(signal, axes), _mean_square(error, axes)
        rounding = max(noises[powers >= powers.mean() / 2].mean(), last_bits)
        if (is_wrong := (noises > powers / 100) & (noises > rounding * 100)).any():
            figure = _measures.decibels(powers, noises).flat[is_wrong.argmax()]
            return f"{kind} {_place(is_wrong.argmax(), is_wrong)} is small beside the rest, and has {figure:.0f} dB"
    return ""


def _slices(rank: int) -> list[tuple[str, tuple[int, ...]]]:
    """Return the axes to average over. Channels are the last axis of a linear layer, and axis 1 of a convolution."""
    if rank < 2:
        return []
    channels = [("channel", tuple(axis for axis in range(rank) if axis != kept)) for kept in sorted({1, rank - 1})]
    return [("row", (rank - 1,)), *channels]


def _place(flat_index: np.intp, array: np.ndarray) -> list[int]:
    return [int(index) for index in np.unravel_index(flat_index, array.shape)]


def compare_codes(expected: np.ndarray, actual: np.ndarray, traits: Trait, channel_axis: int | None) -> tuple[int, str]:
    """Return the largest difference in steps, and what is wrong. Only a layer with weights has a `channel_axis`."""
    off = actual.astype(np.int32) - expected
    steps, count = int(np.abs(off).max(initial=0)), int(np.count_nonzero(off))
    if steps > 1:
        return steps, f"up to {steps} steps off"
    if not steps or Trait.TRUNCATES in traits:
        return steps, ""
    if count > 2 + off.size * _SHARE_A_STEP_OFF:
        return steps, f"{count / off.size:.0%} of its outputs are a step off"
    if (
        channel_axis is not None
        and (share := _share_of_distinct_results(expected, off, channel_axis)) > _SHARE_IN_A_LAYER
    ):
        return steps, f"{share:.0%} of its distinct results are a step off"
    for kind, axes in _slices(off.ndim):
        for place in np.argwhere(np.abs(off.mean(axes)) > 0.95):
            kept = iter(place)
            codes = expected[tuple(slice(None) if axis in axes else next(kept) for axis in range(off.ndim))]
            if len(np.unique(codes)) >= _DISTINCT_CODES and Trait.POOLS not in traits:
                return steps, f"all of {kind} {place.tolist()} is a step off"
    return steps, ""


def compare_codes_loosely(expected: np.ndarray, actual: np.ndarray, tolerance: int) -> tuple[int, str]:
    """Compare codes whose rounding `exact=False` has changed. The few that PyTorch clips there may be further off."""
    off = np.abs(actual.astype(np.int32) - expected)
    steps, beyond = int(off.max(initial=0)), int(np.count_nonzero(off > tolerance))
    if beyond <= 1 + off.size * _SHARE_CLIPPED:
        return steps, ""
    return steps, f"{beyond / off.size:.0%} of its outputs are over {tolerance} steps off. Calibrate on such inputs"


def compare_codes_in_16_bits(expected: np.ndarray, actual: np.ndarray, rounding: Tolerance) -> tuple[int, str]:
    """Allow one step, and judge the rest as floats. bfloat16 has no more digits than a code."""
    off = actual.astype(np.float64) - expected
    centred = expected - np.median(expected) if expected.size else expected
    return int(np.abs(off).max(initial=0)), rounding.violation(centred, off - off.clip(-1, 1))


def _share_of_distinct_results(expected: np.ndarray, off: np.ndarray, channel_axis: int) -> float:
    """Return the share of flipped codes, less a few. Each counts once per channel, as a flat region repeats a flip."""
    codes, flips = (np.moveaxis(array, channel_axis, -1) for array in (expected, off))
    keys = np.arange(codes.shape[-1]) * 256 + _measures.unsigned(codes)
    counts, flipped = np.bincount(keys.ravel()), np.bincount(keys.ravel(), flips.ravel() != 0)
    rates = flipped[counts > 0] / counts[counts > 0]
    return float((rates.sum() - 3) / len(rates))
