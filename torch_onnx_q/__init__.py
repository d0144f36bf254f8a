"""Export quantized PyTorch models to ONNX, with the same integer weights and arithmetic."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from torch_onnx_q._version import VERSION as __version__

if TYPE_CHECKING:
    from torch_onnx_q._analysis import Analysis
    from torch_onnx_q._compat import analyze, export
    from torch_onnx_q._errors import ExportError, ExportWarning
    from torch_onnx_q._options import options
    from torch_onnx_q._patch import patch, unpatch
    from torch_onnx_q._pretrained import export_pretrained
    from torch_onnx_q._verification import Verification, verify

__all__ = [
    "Analysis",
    "ExportError",
    "ExportWarning",
    "Verification",
    "__version__",
    "analyze",
    "export",
    "export_pretrained",
    "options",
    "patch",
    "unpatch",
    "verify",
]

_HOMES = {
    "Analysis": "_analysis",
    "ExportError": "_errors",
    "ExportWarning": "_errors",
    "Verification": "_verification",
    "analyze": "_compat",
    "export": "_compat",
    "export_pretrained": "_pretrained",
    "options": "_options",
    "patch": "_patch",
    "unpatch": "_patch",
    "verify": "_verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _started_as_command() -> bool:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    return program.startswith("torch-onnx-q") or (program == "-m" and __name__ in sys.orig_argv)


# `torch.export.load` needs our operators registered, but `--help` must not wait for torch.
if not _started_as_command():
    importlib.import_module(f"{__name__}._ops")
