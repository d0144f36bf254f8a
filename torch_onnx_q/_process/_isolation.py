"""Keeps an export from meeting another, and from leaving traces in the process."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._process import _memory
from torch_onnx_q._process._randomness import global_generators_kept

# torch.export patches torch's globals while it traces, so two exports cannot overlap.
export_lock = threading.RLock()
_NOISY_LOGGERS = (
    "torch.fx.experimental.symbolic_shapes",
    "torch.onnx._internal.exporter._registration",
    "torch.onnx._internal.exporter._schemas",
)
_NOISY_WARNINGS = (
    r".*isinstance\(treespec, LeafSpec\)",
    r".*torch\.quantize_per_tensor, torch\.quantize_per_channel",
    r"Unable to find the path of the module",
    r"TypedStorage is deprecated",
)


def _errors_only(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _remove_buffer_hooks(earlier: set[int]) -> None:
    """A failed trace of torch 2.12 leaves one, which holds the model and runs for each buffer in the process."""
    for key, hook in list(_upstream.buffer_hooks.items()):
        if key not in earlier and getattr(hook, "__module__", "").startswith("torch."):
            del _upstream.buffer_hooks[key]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Hold the export lock, and put back random state, warning filters and log filters afterwards."""
    _upstream.warn_if_untested(str(torch.__version__))
    with export_lock, contextlib.ExitStack() as stack:
        stack.enter_context(_memory.released())
        stack.enter_context(global_generators_kept())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):  # The caller's block is not the model.
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(_remove_buffer_hooks, set(_upstream.buffer_hooks))
        stack.enter_context(warnings.catch_warnings())
        for message in _NOISY_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in map(logging.getLogger, _NOISY_LOGGERS):
            if _errors_only not in logger.filters:
                logger.addFilter(_errors_only)
                stack.callback(logger.removeFilter, _errors_only)
        try:
            yield
        except ExportError as error:  # On a newer torch, a private attribute may be gone.
            error.reason = f"{error.reason} {_upstream.advice_if_untested(str(torch.__version__))}".rstrip()
            raise


@contextlib.contextmanager
def switched(module: object, flag: str, value: object) -> Iterator[None]:
    before = getattr(module, flag)
    setattr(module, flag, value)
    try:
        yield
    finally:
        setattr(module, flag, before)


def in_onnx_export(value: bool = True) -> contextlib.AbstractContextManager[None]:
    """Make `torch.onnx.is_in_onnx_export()` true. Upstream's decorator would not survive nesting."""
    return switched(_upstream.flags, "_is_onnx_exporting", value)


@contextlib.contextmanager
def as_if_not_exporting() -> Iterator[None]:
    """Toolkits skip or replace their arithmetic while they take an export to be running."""
    with in_onnx_export(False), as_if_not_traced():
        yield


@contextlib.contextmanager
def as_if_not_traced() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` and `is_exporting()` false."""
    with contextlib.ExitStack() as stack:
        for state in ("exporting", "compiling"):
            if hasattr(torch.compiler, f"_is_{state}_flag"):
                stack.enter_context(switched(torch.compiler, f"_is_{state}_flag", False))
            else:  # torch 2.16 keeps it in C++.
                stack.enter_context(switched(torch.compiler, f"is_{state}", lambda: False))
        yield
