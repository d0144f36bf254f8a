"""These helpers find where in the user's code something happened."""

import inspect
import linecache
import os
import re
import sysconfig
import traceback
import types
from typing import Any

import sympy
import torch
from torch import fx

from torch_onnx_q import _upstream

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, _upstream))


def is_users(file: str) -> bool:
    """Tell whether a source file lies outside torch and this package."""
    return not file.startswith(_LIBRARIES)


def source_line(node: fx.Node) -> str:
    return innermost_line(node.meta.get("stack_trace") or "")


def innermost_line(stack_trace: str) -> str:
    """Return the innermost of the frames that are not in torch itself, as `file:line: code`."""
    frames = re.findall(r'File "(.+)", line (\d+).*\n(?: {4}(.*))?', stack_trace + "\n")
    frames = [frame for frame in frames if frame != ("<string>", "1", "")]  # The lambda that make_fx generates.
    # By name and not by `is_users`: an archive or a saved program has the paths of the machine that made it.
    own = [frame for frame in frames if not re.search(r"[/\\](torch|torch_onnx_q)[/\\]", frame[0])]
    return "{}:{}: {}".format(*(own or frames)[-1]).strip(": ") if frames else ""


def file_of(stack_trace: str) -> str:
    return found[1] if (found := re.search(r'File "(.+)", line', stack_trace)) else ""


def as_stack_trace(file: str, line: int | str, code: str) -> str:
    return f'  File "{file}", line {line}, in forward\n    {code.strip()}\n'


def failing_frame(error: BaseException) -> tuple[types.FrameType, int] | None:
    """Return the innermost frame of the model's own that an error has passed, and its line."""
    passed = traceback.walk_tb(error.__traceback__)
    own = [
        (frame, line) for frame, line in passed if is_users(file := frame.f_code.co_filename) and not _is_support(file)
    ]
    return own[-1] if own else None


def _is_support(file: str) -> bool:
    is_library = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return is_library or file.startswith(("<frozen", os.path.dirname(sympy.__file__)))


def failing_line(error: BaseException) -> str:
    """Describe the failing line as a sentence on a line of its own, or return nothing."""
    if (found := failing_frame(error)) is None:
        return ""
    file, line = found[0].f_code.co_filename, found[1]
    return f"\nAt {file}:{line}: {linecache.getline(file, line).strip()}".rstrip(": ")


def user_frame() -> str:
    """Return the innermost line outside torch and this package. That is far cheaper than torch's stack trace."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_export":
        if is_users(frame.f_code.co_filename):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return as_stack_trace(file, line, linecache.getline(file, line))
        frame = frame.f_back
    return ""
