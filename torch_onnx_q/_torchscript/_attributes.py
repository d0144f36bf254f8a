"""These classes read an archive's attributes and constants once each, and name them by their paths."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording._packed import Packed, weight_name
from torch_onnx_q._recording._trace import changing_state, current, untraced
from torch_onnx_q._stand_in._adapter import Run
from torch_onnx_q._stand_in._archives import Instance, ScriptType, attribute_of, is_scripted_class, plain_attributes
from torch_onnx_q._tensor_tools._kinds import is_packed_object, is_script_object
from torch_onnx_q._tensor_tools._nesting import map_leaves
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._torchscript._scalars import as_tensors


@dataclasses.dataclass(frozen=True)
class ModuleRef:
    real: Any
    path: str


class Attributes:
    def __init__(self, run: Run) -> None:
        self.tracing, self._evaluate, self.exposed = run.tracing, run.evaluate, run.exposed
        self._trace = current() if run.tracing else None
        self._values: dict[Any, Any] = {}
        self.assigned: dict[str, object] = {}  # By path. The archive itself is never written to.

    def is_current(self) -> bool:
        return self._trace is None or self._trace is current()

    def read(self, owner: ModuleRef, name: str, kind: ScriptType | None = None) -> Any:
        path = qualified(owner.path, name)
        if name == "training" and self._evaluate:
            return False
        if path in self.assigned:
            return self.assigned[path]
        if path not in self._values:
            with untraced():
                self._values[path] = self._adopt(attribute_of(owner.real, name, kind), path)
        return self._values[path]

    def assign(self, owner: ModuleRef, name: str, value: object, kind: ScriptType | None = None) -> None:
        """Assign an attribute. Whether it is a cache or state is known before the trace, except for object members."""
        if value is self.read(owner, name, kind):
            return
        if not is_script_object(owner.real):
            raise Unsupported(f"It changes '{qualified(owner.path, name)}', in an object. Keep that in a module.")
        self.assigned[qualified(owner.path, name)] = value

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[dict[str, object]]:
        """Take back what a block assigns, since only some inputs run it. Yield the exposed state after it."""
        before, after = dict(self.assigned), dict[str, object]()
        yield after
        for path, value in self.assigned.items():
            if path in before and value is before[path]:
                continue
            if path not in self.exposed:
                raise changing_state(path, path.rpartition(".")[0])
            after[path] = value
        self.assigned = before

    def constant(self, value: torch.Value, module: str) -> Any:
        """Return the value of a `prim::Constant` output."""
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
        positions = itertools.count()

        def adopt(leaf: Any) -> Any:
            if is_script_object(leaf):
                return ModuleRef(leaf, path)
            if isinstance(leaf, Instance):  # Each item of a container needs a path of its own.
                return ModuleRef(leaf, path if leaf is value else f"{path}.{next(positions)}")
            if is_packed_object(leaf):
                if is_scripted_class(leaf._type()):
                    return ModuleRef(leaf, path)
                name = weight_name(path)
                return Packed(leaf, name if "weight" in name else f"{name}.weight") if self.tracing else leaf
            if isinstance(leaf, Tensor) and self._trace is not None:
                self._trace.names[leaf] = path
            elif isinstance(leaf, Tensor) and not leaf.requires_grad:
                return leaf.clone()  # The graph may write to it.
            return leaf

        return map_leaves(adopt, value)


class AttributeTable(MutableMapping[str, object]):
    """It maps one module's attributes as the interpreter has them or, without one, as the archive itself does."""

    def __init__(self, owner: ModuleRef, interpreted: Callable[[], Attributes] | None) -> None:
        self._owner, self._interpreted = owner, interpreted

    def __iter__(self) -> Iterator[str]:
        return iter(plain_attributes(self._owner.real))

    def __len__(self) -> int:
        return len(plain_attributes(self._owner.real))

    def __getitem__(self, name: str) -> object:
        if self._interpreted is None:
            return self._owner.real.getattr(name)
        return map_leaves(as_tensors, self._interpreted().read(self._owner, name))

    def __setitem__(self, name: str, value: object) -> None:
        if self._interpreted is None:
            self._owner.real.setattr(name, value)
        else:
            self._interpreted().assign(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError("An archive's attributes cannot be deleted")
