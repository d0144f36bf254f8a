"""These functions measure how close two arrays are."""

import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor, is_tensor_subclass

IDENTICAL = 200.0  # dB. Finite, so that it can be averaged and written as JSON.
_SMALLEST_MASK, _MASK_GAP = 1e3, 100  # A mask's values are that large, and that many times any other.


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return an array as files have it: a quantized tensor as its codes, and a complex one as pairs."""
    with torch.DisableTorchFunction():
        return _to_array(tensor.dequantize() if is_tensor_subclass(tensor) else tensor)


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if is_quantized_tensor(tensor):
        tensor = tensor.int_repr()
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.dtype == torch.bfloat16 or (tensor.is_floating_point() and tensor.element_size() == 1):
        tensor = tensor.float()
    return tensor.numpy().copy(order="C")


def _weights_of(values: np.ndarray) -> np.ndarray | float:
    """Return a factor for each value that brings those of a mask, such as -1e9, down to the level of the others."""
    sizes = np.abs(values)
    if values.ndim == 0 or (top := sizes.max(initial=0)) < _SMALLEST_MASK:
        return 1.0
    rest = sizes
    while top >= _SMALLEST_MASK and rest.size > 1:
        below = rest[rest < top / 10]
        is_apart = below.size > 0 and below.max() < top / _MASK_GAP
        if not is_apart or (np.count_nonzero(below) < 2 and values.max() >= top):
            break
        rest, top = below, below.max()
    level = float(np.sqrt(np.square(rest).mean())) or 1.0
    return np.where(sizes > top, level / np.maximum(sizes, level), 1.0)


def _finite_part(expected: np.ndarray) -> np.ndarray:
    values = expected.astype(np.float64)
    return np.where(np.abs(values) < (6e4 if expected.dtype == np.float16 else 1e30), values, 0)


def _is_ordinary(values: np.ndarray) -> bool:
    """Tell whether these are floats without a mask, an infinity or a NaN. Most are, and then need far fewer passes."""
    return (
        values.dtype.kind == "f" and -_SMALLEST_MASK < values.min(initial=0) <= values.max(initial=0) < _SMALLEST_MASK
    )


def signal_of(expected: np.ndarray) -> np.ndarray:
    """Return the values without infinities, NaNs and a type's lowest number. Other masks count as ordinary values."""
    if _is_ordinary(expected):
        return expected.astype(np.float64)
    values = _finite_part(expected)
    return values * _weights_of(values)


def error_of(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the error in the units of `signal_of`."""
    difference = _difference(expected, actual)
    return difference if _is_ordinary(expected) else difference * _weights_of(_finite_part(expected))


def _difference(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return the error of each value.

    Matching infinities and NaNs agree, and any other is a huge error. Masks that both hide a value agree too.
    """
    if _is_ordinary(expected) and _is_ordinary(actual):
        return np.asarray(np.subtract(actual, expected, dtype=np.float64))
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual)) | (np.maximum(expected, actual) < -1e30)
    with np.errstate(invalid="ignore"):
        return np.where(same, 0, np.nan_to_num(actual - expected, nan=1e100, posinf=1e100, neginf=-1e100))


def decibels(signal: np.ndarray, noise: np.ndarray) -> np.ndarray:
    ratio = 10 * (np.log10(np.maximum(signal, 1e-300)) - np.log10(np.maximum(noise, 1e-300)))
    return np.where(noise == 0, IDENTICAL, np.clip(ratio, -IDENTICAL, IDENTICAL))


def sum_of_squares(values: np.ndarray, axes: Collection[int] | None = None) -> np.ndarray:
    """Sum over these axes, or over all, without an array of the squares."""
    every = list(range(values.ndim))
    return np.einsum(values, every, values, every, [axis for axis in every if axes is not None and axis not in axes])


def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(decibels(sum_of_squares(signal_of(expected)), sum_of_squares(error_of(expected, actual))))


def typical_sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the SQNR of the median error. A few flipped codes do not move it, and a lost rounding does."""
    errors = np.square(error_of(expected, actual))
    return float(decibels(np.square(signal_of(expected)).sum(), np.median(errors if errors.size else 0) * errors.size))


def largest_error(expected: np.ndarray, actual: np.ndarray) -> float:
    return float(np.abs(_difference(expected, actual)).max(initial=0))


def top1_agreement(expected: np.ndarray, actual: np.ndarray) -> float | None:
    if expected.ndim < 2 or expected.shape[-1] < 2 or not expected.size:
        return None
    return float((expected.argmax(-1) == actual.argmax(-1)).mean())


def unsigned(array: np.ndarray) -> np.ndarray:
    """Move signed codes up by 128, as files may store them."""
    return (array.astype(np.int16) + 128).astype(np.uint8) if array.dtype == np.int8 else array


def fingerprint(codes: np.ndarray) -> bytes:
    """Hash the codes in their order, whether or not they were shifted to unsigned."""
    return hashlib.sha256(unsigned(codes).tobytes()).digest()


def comparable(outputs: list[Any], count: int) -> list[np.ndarray]:
    """Return the model's outputs that a file with `count` outputs has. It may or may not have the plain numbers."""
    return [np.asarray(leaf) for leaf in outputs if isinstance(leaf, np.ndarray) or len(outputs) == count]
