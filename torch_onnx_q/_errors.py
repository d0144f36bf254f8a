"""These are the errors and the warning that users see."""

import inspect
import warnings
from typing import Any

import torch.onnx

from torch_onnx_q._text._markdown import printable


class ExportError(torch.onnx.OnnxExporterError):
    """An export stopped. `step`, `operator` and `module` say where, when that is known."""

    def __init__(self, reason: str, *, step: str = "", operator: str = "", module: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.step, self.operator, self.module = reason, step, operator, module

    def __str__(self) -> str:
        place = [f"at step '{self.step}'"] if self.step else []
        if self.operator:
            place.append(f"on {self.operator}")
        if self.module is not None:
            place.append(f"in {module_label(self.module)}")
        return printable(f"{' '.join(['Export failed', *place])}: {self.reason}")


class ModelFailure(ExportError):
    """The user's model raised on the inputs that the user gave, so the fault is not the exporter's."""


class VerificationFailure(ExportError):
    """The file differs from the model, so it was not written. `verification` has the figures."""

    def __init__(self, verdict: str, verification: object) -> None:
        super().__init__(f"{verdict} Nothing was written. To get the file all the same, export without verification.")
        self.verification = verification


class UnusableCheckpoint(ExportError):
    """What the user named is no pretrained model that can be exported. The message is one line."""

    def __str__(self) -> str:
        return printable(" ".join(self.reason.split()))


class ExportWarning(UserWarning):
    """The file was written, and there is something about it that its user should know."""


class Unsupported(Exception):
    """An operator's handler raises this for a call that it cannot export. The message is the reason."""


def warn(message: str) -> None:
    """Issue an ExportWarning at the line that called into this package."""
    frame: Any = inspect.currentframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("torch_onnx_q.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), ExportWarning, stacklevel=level)


def module_label(path: str) -> str:
    return f"module '{path}'" if path else "the root module"


def summarize(error: BaseException, *, innermost: bool = False) -> str:
    """Return one line for an exception, whose own text may run to pages."""
    while innermost and error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # TorchScript puts its traceback first, and the message last.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    if line.endswith((":", "more information", 'TORCH_LOGS="+dynamic".')) and len(lines) > 1:
        line += " " + lines[1]
    return f"{type(error).__name__}: {line[:500]}"
