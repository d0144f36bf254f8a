"""How close two arrays are."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

IDENTICAL = 200.0  # dB. Finite, so that it can be averaged and written as JSON.


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A quantized tensor as its codes, and a complex one as pairs, as files have them."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.dtype == torch.bfloat16 or (tensor.is_floating_point() and tensor.element_size() == 1):
        tensor = tensor.float()
    return tensor.numpy().copy(order="C")


def _signal_and_error(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matching infinities and NaNs agree, and any other is a huge error. Masks' huge values are no signal."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    with np.errstate(invalid="ignore"):
        error = np.where(same, 0, np.nan_to_num(expected - actual, nan=1e100, posinf=1e100, neginf=1e100))
    return np.where(np.isfinite(expected) & ~(same & (np.abs(expected) > 1e30)), expected, 0), error


def _decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    ratio = 10 * (np.log10(np.maximum(signal, 1e-300)) - np.log10(np.maximum(noise, 1e-300)))
    return np.where(noise == 0, IDENTICAL, np.clip(ratio, -IDENTICAL, IDENTICAL))


def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    signal, error = _signal_and_error(expected, actual)
    return float(_decibels(np.square(signal).sum(), np.square(error).sum()))


def typical_row_sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    """A flipped input code spoils one row, and a wrong weight every row. The median row tells them apart."""
    if expected.ndim < 2 or not expected.size:
        return sqnr(expected, actual)
    signal, error = _signal_and_error(expected, actual)
    return float(_decibels(np.square(signal).sum(-1).mean(), np.median(np.square(error).sum(-1))))


def largest_error(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(np.abs(_signal_and_error(expected, actual)[1]).max(initial=0))


def top1_agreement(expected: np.ndarray, actual: np.ndarray) -> float | None:
    if expected.ndim < 2 or expected.shape[-1] < 2 or not expected.size:
        return None
    return float((expected.argmax(-1) == actual.argmax(-1)).mean())


def fingerprint(codes: np.ndarray) -> bytes:
    """How often each code occurs, whatever the layout and whether or not it was shifted to unsigned."""
    unsigned = codes.view(np.uint8) ^ np.uint8(128) if codes.dtype == np.int8 else codes
    return torch.bincount(torch.from_numpy(unsigned.flatten()), minlength=256).numpy().tobytes()


def comparable(outputs: list[Any], count: int) -> list[np.ndarray]:
    """The model's outputs that a file with `count` outputs has. It may or may not have those that are numbers."""
    return [np.asarray(leaf) for leaf in outputs if isinstance(leaf, np.ndarray) or len(outputs) == count]
