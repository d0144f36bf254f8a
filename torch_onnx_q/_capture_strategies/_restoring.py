"""Undoes what reaches the user's own model while it is exported: through a global, or in the old exporter."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from torch_onnx_q._capture_strategies._rebinding import is_container, refill
from torch_onnx_q._program import same_tensor
from torch_onnx_q._weights import qualified


@contextlib.contextmanager
def restored(model: Any) -> Iterator[list[str]]:
    """Put back attributes, their containers, buffers and training flags. The list then names those that changed."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    snapshots = [_Snapshot(path, module) for path, module in modules if not isinstance(module, LazyModuleMixin)]
    changed: list[str] = []
    try:
        yield changed
    finally:
        changed += [name for snapshot in snapshots for name in snapshot.restore()]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, _items(a), _items(b)))


def _bytes(tensor: Tensor) -> Tensor:
    """So that NaN equals itself."""
    return tensor.detach().contiguous().flatten().view(torch.uint8)


class _Snapshot:
    def __init__(self, path: str, module: nn.Module) -> None:
        self._path, self._module, self._training = path, module, getattr(module, "training", None)
        self._attributes = dict(vars(module))
        self._contents = {name: copy.copy(value) for name, value in vars(module).items() if is_container(value)}
        self._buffers = [
            (name, buffer, buffer.detach().clone())
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is Tensor and buffer.is_cpu and buffer.layout == torch.strided and not buffer.is_quantized
        ]

    def restore(self) -> list[str]:
        now, before = vars(self._module), self._attributes
        changed = [name for name in now | before if now.get(name) is not before.get(name)]
        if changed:
            refill(now, before)
        for name, content in self._contents.items():
            if not _is_same(before[name], content):
                refill(before[name], content)
                changed.append(name)
        for name, buffer, values in self._buffers:
            if not same_tensor(_bytes(buffer), _bytes(values)):
                buffer.data = values
                changed.append(name)
        if getattr(self._module, "training", None) != self._training:  # TorchScript keeps it elsewhere.
            self._module.training = bool(self._training)
        return [qualified(self._path, name) for name in changed]
