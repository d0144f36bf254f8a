"""An archive's attributes and constants, each read once and named by its path."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._execution._kinds import is_packed_object, is_script_object
from torch_onnx_q._execution._nesting import map_leaves
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._tracing._packed import Packed, weight_name
from torch_onnx_q._tracing._trace import current, untraced


@dataclasses.dataclass(frozen=True)
class ModuleRef:
    real: Any
    path: str


class Attributes:
    def __init__(self, *, tracing: bool, evaluate: bool) -> None:
        self.tracing, self._evaluate = tracing, evaluate
        self._trace = current() if tracing else None
        self._values: dict[Any, Any] = {}

    def is_current(self) -> bool:
        return self._trace is None or self._trace is current()

    def read(self, owner: ModuleRef, name: str) -> Any:
        path = qualified(owner.path, name)
        if name == "training" and self._evaluate:
            return False
        if path not in self._values:
            with untraced():
                self._values[path] = self._adopt(owner.real.getattr(name), path)
        return self._values[path]

    def constant(self, value: torch.Value, module: str) -> Any:
        """The value of a `prim::Constant` output."""
        if value not in self._values:
            with untraced():
                node = value.node()
                is_object = node.hasAttribute("value") and node.kindOf("value") == "ival"
                real = node.ival("value") if is_object else value.toIValue()
                # Freezing names a constant after the attribute that it was.
                own_name = value.debugName().removeprefix("self.") if value.debugName().startswith("self.") else ""
                self._values[value] = self._adopt(real, own_name or qualified(module, "constant"))
        result = self._values[value]
        return list(result) if isinstance(result, list) else result

    def _adopt(self, value: object, path: str) -> Any:
        def adopt(leaf: Any) -> Any:
            if is_script_object(leaf):
                return ModuleRef(leaf, path)
            if is_packed_object(leaf):
                if ".torch.classes." not in leaf._type().qualified_name():
                    return ModuleRef(leaf, path)
                name = weight_name(path)
                return Packed(leaf, name if "weight" in name else f"{name}.weight") if self.tracing else leaf
            if isinstance(leaf, Tensor) and self._trace is not None:
                self._trace.names[leaf] = path
            elif isinstance(leaf, Tensor) and not leaf.requires_grad:
                return leaf.clone()  # The graph may write to it.
            return leaf

        return map_leaves(adopt, value)
