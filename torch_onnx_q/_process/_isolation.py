"""This module keeps an export from meeting another, and from leaving traces in the process."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._process import _memory
from torch_onnx_q._process._patches import without_noise
from torch_onnx_q._process._randomness import global_generators_kept

# torch.export patches torch's globals while it traces, so two exports cannot overlap.
export_lock = threading.RLock()


def _remove_buffer_hooks(earlier: set[int]) -> None:
    """Remove the hook that a failed trace of torch 2.12 leaves. It holds the model, and runs for every buffer."""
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
        stack.enter_context(without_noise())
        try:
            yield
        except ExportError as error:  # On a newer torch, a private attribute may be gone.
            error.reason = f"{error.reason} {_upstream.advice_if_untested(str(torch.__version__))}".rstrip()
            raise
