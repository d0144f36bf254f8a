"""Where in the user's code something happened."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from typing import Any

import torch
from torch import fx

from torch_onnx_q import _upstream

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, _upstream))


def is_users(file: str) -> bool:
    """Whether a source file lies outside torch and this package."""
    return not file.startswith(_LIBRARIES)


def source_line(node: fx.Node) -> str:
    """The innermost line of the stack trace that is not in torch itself, as `file:line: code`."""
    frames = re.findall(r'File "(.+)", line (\d+).*\n(?: {4}(.*))?', (node.meta.get("stack_trace") or "") + "\n")
    # By name and not by `is_users`: an archive or a saved program has the paths of the machine that made it.
    own = [frame for frame in frames if not re.search(r"[/\\](torch|torch_onnx_q)[/\\]", frame[0])]
    return "{}:{}: {}".format(*(own or frames)[-1]).strip(": ") if frames else ""


def as_stack_trace(file: str, line: int | str, code: str) -> str:
    return f'  File "{file}", line {line}, in forward\n    {code.strip()}\n'


def user_frame() -> str:
    """The innermost line outside torch and this package. Far cheaper than the stack trace that torch would record."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_export":
        if is_users(frame.f_code.co_filename):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return as_stack_trace(file, line, linecache.getline(file, line))
        frame = frame.f_back
    return ""
