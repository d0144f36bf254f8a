"""This module finds the values of a 16-bit piece in which large terms cancel.

A piece before a layer adds up the whole residual stream. PyTorch rounds each of those sums, and the file does not.
Trained transformers add terms in the thousands and later take them away, which leaves mostly that rounding.
"""

from collections.abc import Collection

import numpy as np

from torch_onnx_q._runtime import Session
from torch_onnx_q._tensor_tools import _measures

_RUNS = 5
_ORDINARY = 3  # Noise moves a value without cancellation by less than this many times its own share.

Arrays = dict[str, np.ndarray]


def movements(session: Session, feeds: Arrays, terms: Collection[str], results: Arrays, rounding: float) -> Arrays:
    """Return how far each result moves at most, when each of the fed `terms` has relative noise of its own."""
    random, moved = np.random.default_rng(0), dict[str, np.ndarray]()
    for _ in range(_RUNS):
        noisy = {name: _with_noise(array, rounding, random) for name, array in feeds.items() if name in terms}
        for name, array in session.run(feeds | noisy).items():
            if array.dtype.kind == "f" and array.shape == results[name].shape:
                with np.errstate(invalid="ignore"):
                    distance = np.nan_to_num(np.abs(array.astype(np.float32) - results[name]), posinf=0)
                moved[name] = np.maximum(moved.get(name, 0), distance)
    return moved


def _with_noise(array: np.ndarray, amount: float, random: np.random.Generator) -> np.ndarray:
    if array.dtype.kind != "f":
        return array
    with np.errstate(over="ignore"):
        return np.asarray(array * (1 + amount * random.standard_normal(array.shape, np.float32)), array.dtype)


def without_cancellation(expected: np.ndarray, error: np.ndarray, moved: np.ndarray, rounding: float) -> np.ndarray:
    """Return the error, less what the noise explains at the values that it moves far more than ordinary ones."""
    sizes = np.abs(_measures.signal_of(expected))
    cancels = moved > _ORDINARY * rounding * (sizes + np.sqrt(np.mean(sizes**2)))
    return np.where(cancels, error - error.clip(-moved, moved), error)
