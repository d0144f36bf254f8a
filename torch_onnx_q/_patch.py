"""`patch()` replaces `torch.onnx.export` with our `export`."""

import functools
import threading
from typing import Any

import torch

from torch_onnx_q import _compat, _options, _sources

_lock = threading.Lock()


class _State:
    replaced: Any = None  # What `torch.onnx.export` was before, while it is ours.
    settings: dict[str, Any] | None = None


@functools.wraps(_compat.stock_export)
def _patched(*args: Any, **kwargs: Any) -> Any:
    if _sources.is_called_by_a_toolkit():
        return _State.replaced(*args, **kwargs)
    with _options.defaults(_State.settings or {}):
        return _compat.export(*args, **kwargs)


def _apply(settings: dict[str, Any] | None) -> dict[str, Any] | None:
    """Patch with these settings, or unpatch with None. Return the settings that applied before."""
    with _lock:
        before, _State.settings = _State.settings, settings
        if settings is not None and torch.onnx.export is not _patched:
            _State.replaced, torch.onnx.export = torch.onnx.export, _patched
        elif settings is None and torch.onnx.export is _patched:
            torch.onnx.export = _State.replaced
        return before


class _Patch:
    def __init__(self, before: dict[str, Any] | None) -> None:
        self._before = before

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _apply(self._before)


def patch(**settings: str | bool | None) -> _Patch:
    """Make `torch.onnx.export` ours, until `unpatch()` or the end of `with patch():`.

    It takes the keywords of `options()`, and an `options()` block overrides them.
    A `from torch.onnx import export` that ran earlier keeps PyTorch's function.
    """
    _options.validate(settings)
    return _Patch(_apply(settings))


def unpatch() -> None:
    """Give `torch.onnx.export` back. It does nothing if it is not ours."""
    _apply(None)
