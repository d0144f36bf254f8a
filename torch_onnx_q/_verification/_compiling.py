"""These functions give a file to its target's own runtime: whole, and then layer by layer."""

import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

import numpy as np

from torch_onnx_q._runtime import Runtime, RuntimeFailure
from torch_onnx_q._targets import Driver
from torch_onnx_q._tensor_tools import _measures
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._verification._result import LayerResult

_LONGEST_CAUSE = 500
_LONGEST_BUILD = 3600  # Seconds.
# These runtimes have their own rounding of scales and biases, and an NPU computes in float16.
_STEPS, _SHARE_BEYOND = 2, 0.002
_OF_FLOATS, _OF_ROUNDED_FLOATS = 40, 20  # dB


@dataclasses.dataclass(frozen=True)
class Compiled:
    name: str = ""  # With its version. Empty if it is not here.
    problem: str = ""
    outputs: list[dict[str, np.ndarray]] | None = None  # Of each call. None if it only builds.
    integer_kernels: int | None = None  # If it tells.
    on_the_cpu: Mapping[str, str] | None = None  # By a node's name, its operator. None unless it has a device.


@dataclasses.dataclass(frozen=True)
class Piece:
    """A `Piece` is one value of the cut file, as it was found to agree with PyTorch."""

    layer: LayerResult
    name: str
    values: np.ndarray
    rounds: bool  # Whether it rounds to codes or to 16 bits inside, which amplifies a last bit.

    def problem(self, actual: np.ndarray) -> str:
        if actual.shape != self.values.shape:
            return f"its shape is {list(actual.shape)}, and PyTorch's {list(self.values.shape)}"
        if self.values.dtype.kind in "iu" and self.values.itemsize == 1:
            off = np.abs(actual.astype(np.int32) - self.values)
            return f"up to {off.max()} steps off" if (off > _STEPS).sum() > 1 + off.size * _SHARE_BEYOND else ""
        is_codes = self.values.dtype.kind in "iu" and self.values.size
        centre, needed = self.values.mean() if is_codes else 0, _OF_ROUNDED_FLOATS if self.rounds else _OF_FLOATS
        agreement = _measures.sqnr(self.values - centre, actual - centre)
        return f"{agreement:.0f} dB, where {needed} are needed" if agreement < needed else ""


@dataclasses.dataclass(frozen=True)
class CutFile:
    """A `CutFile` is the file with each layer apart, and PyTorch's inputs for them."""

    path: pathlib.Path
    feeds: dict[str, np.ndarray]
    pieces: list[Piece]

    def first_difference(self, outputs: dict[str, np.ndarray]) -> LayerResult | None:
        for piece in self.pieces:
            if piece.name in outputs and (problem := piece.problem(outputs[piece.name])):
                return dataclasses.replace(piece.layer, ok=False, problem=problem)
        return None

    def has_equal_codes(self, outputs: dict[str, np.ndarray]) -> bool:
        """Tell whether some pieces give codes, and hardly any code differs."""
        coded = [piece for piece in self.pieces if piece.values.dtype.kind in "iu" and piece.name in outputs]
        counts = ((np.count_nonzero(outputs[piece.name] != piece.values), piece.values.size) for piece in coded)
        return bool(coded) and all(differing <= 1 + size * _SHARE_BEYOND for differing, size in counts)


def compile_and_run(driver: Driver, path: pathlib.Path, calls: Sequence[dict[str, np.ndarray]]) -> Compiled:
    with Runtime(logs=True, seconds=_LONGEST_BUILD) as runtime:
        try:
            name = driver.name.format(runtime.load(driver.script, *driver.arguments))
        except RuntimeFailure as error:
            log_fallback(f"{driver.package} does not start")
            if error.is_missing_package:
                return Compiled(problem=f"For that, run: pip install {driver.package}")
            return Compiled(problem=f"{driver.package} does not start on this machine. {_brief(str(error))}")
        try:
            return Compiled(name, "", *runtime.ask("run", str(path), list(calls)))
        except RuntimeFailure as error:
            log_fallback(f"{name} fails on the file")
            if error.is_missing_device:
                return Compiled(problem=str(error).removeprefix(f"{LookupError.__name__}: "))
            # These libraries raise something general, and write the cause to their log.
            return Compiled(name, _brief(runtime.first_error() or str(error)))


def _brief(cause: str) -> str:
    return " ".join(cause.split())[:_LONGEST_CAUSE]
