"""This module builds the Markdown report."""

import dataclasses
import importlib.metadata
import platform
import traceback
from collections.abc import Mapping

import onnx
import onnxscript
import torch

from torch_onnx_q._analysis import from_conversion
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._errors import ExportError, summarize
from torch_onnx_q._text import _markdown
from torch_onnx_q._verification import Verification
from torch_onnx_q._version import VERSION

STEPS = ("capture", "decompose", "translate", "ONNX checker", "ONNX Runtime", "accuracy", "target's runtime", "save")


def build_report(
    conversion: Conversion,
    passed: Mapping[str, bool],
    error: BaseException | None,
    verification: Verification | None,
    profile: str | None,
) -> str:
    marks = {True: "✅", False: "❌", None: "⚪"}
    hidden = {"save": passed.get("save") is not False, STEPS[-2]: STEPS[-2] not in passed}
    shown = [step for step in STEPS if not hidden.get(step)]
    parts = ["# Export report", "\n".join(f"- {marks[passed.get(step)]} {step}" for step in shown)]
    if error is not None:
        cause = str(error).splitlines()[0] if isinstance(error, ExportError) else summarize(error)
    else:
        cause = (
            verification.verdict() if verification is not None else "The export succeeded. verify=True would check it."
        )
    parts += [f"**{_markdown.text(cause)}**", "## Analysis", from_conversion(conversion, error).to_markdown()]
    attempts = [(each.attempt, each.reason, each.outcome) for each in conversion.attempts]
    parts += ["## Capture", _markdown.table(["Attempt", "Because", "Outcome"], attempts)] if attempts else []
    if verification is not None:
        parts += ["## Verification", verification.to_markdown()]
    runtimes = sorted(set(importlib.metadata.packages_distributions().get("onnxruntime", ())))
    versions = [
        ("torch_onnx_q", VERSION),
        *((m.__name__, m.__version__) for m in (torch, onnx, onnxscript)),
        # Whichever build is installed. Importing it would start its telemetry in the user's process.
        *((name, importlib.metadata.version(name)) for name in runtimes),
    ]
    versions += [("Python", platform.python_version()), ("quantized engine", torch.backends.quantized.engine)]
    versions += dataclasses.asdict(conversion.request.options).items()
    parts += ["## Versions and options", _markdown.table(["Name", "Value"], versions), "## Details"]
    details = {
        "Traceback": error and "".join(traceback.format_exception(error)),
        "Exported program": conversion.exported and str(conversion.exported),
        "ONNX graph": conversion.program and str(conversion.program.model),
        "Profile": profile,
    }
    parts += [_markdown.folded(title, content) for title, content in details.items() if isinstance(content, str)]
    return "\n\n".join(parts) + "\n"
