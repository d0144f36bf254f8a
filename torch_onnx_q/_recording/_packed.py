"""This module wraps packed weights, the opaque objects that PyTorch's own kernels take, during capture."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_q._recording._trace import Trace, current, once_per_trace, untraced
from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._text._paths import qualified

_HOLDERS = re.compile(r"(^|\.)(_packed_params|_all_weight_values\.\d+\.param)(\._packed_(params|weight))?$")


def weight_name(path: str) -> str:
    """Name a packed weight: 'fc._packed_params' is 'fc.weight', and 'cell._packed_weight_ih' is 'cell.weight_ih'."""
    if _HOLDERS.search(path):
        return qualified(_HOLDERS.sub("", path), "weight")
    return re.sub(r"\.?_packed_weight", ".weight", path).removeprefix(".")


class Packed:
    """A `Packed` is a packed object with a name. Its methods still work, so user code may call `unpack()`."""

    def __init__(self, real: torch.ScriptObject, name: str) -> None:
        self.real: Any = real
        self.name = name

    @staticmethod
    def of(real: torch.ScriptObject, name: str) -> Packed:
        """Return the one wrapper of an object in this trace. The first name stays."""
        return _wrappers(current()).setdefault(real, Packed(real, name))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return untraced()(getattr(self.real, name))

    def __getstate__(self) -> Any:
        with untraced():
            return self.real.__getstate__()


@once_per_trace
def _wrappers(trace: Trace) -> ByIdentity[Packed]:
    return ByIdentity()
