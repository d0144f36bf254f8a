"""This package interprets TorchScript, so that its calls reach the same operator table as any model's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._signatures import signature_of
from torch_onnx_q._errors import ExportError
from torch_onnx_q._stand_in._adapter import Run
from torch_onnx_q._stand_in._archives import children_of, plain_attributes
from torch_onnx_q._tensor_tools._nesting import map_leaves
from torch_onnx_q._text._paths import qualified
from torch_onnx_q._torchscript._attributes import Attributes, AttributeTable, ModuleRef
from torch_onnx_q._torchscript._control_flow import all_nodes_of
from torch_onnx_q._torchscript._interpreter import Interpreter
from torch_onnx_q._torchscript._scalars import as_tensors


class ScriptRunner:
    def __init__(self, model: object, path: str, run: Run) -> None:
        self._model = cast(Any, model)
        self._path, self._settings = path, run
        self._is_module = isinstance(model, torch.nn.Module)
        self._graphs: dict[str, torch.Graph] = {}
        self._attributes: Attributes | None = None
        self.methods = (
            [n for n in _upstream.script_object(self._model)._method_names() if not n.startswith("__")]
            if self._is_module
            else ["forward"]
        )
        if "forward" not in self.methods and not path:
            raise ExportError(f"The archive has no forward method, only {self.methods}. Call one from a Python module.")

    def real(self, method: str) -> Any:
        return _upstream.script_object(self._model)._get_method(method) if self._is_module else self._model

    def plain_attributes(self) -> Iterator[tuple[str, Any]]:
        """Yield what a Python module around this one may read: numbers, strings and flags."""
        if self._is_module:
            for name, value in plain_attributes(_upstream.script_object(self._model)).items():
                if isinstance(value, (int, float, str, bool, type(None))):
                    yield name, value

    def tables(self) -> Iterator[tuple[str, AttributeTable]]:
        """Yield the attribute table of each module in the archive, by its path."""
        pending = [ModuleRef(_upstream.script_object(self._model), self._path)] if self._is_module else []
        while pending:
            owner = pending.pop(0)
            yield owner.path, AttributeTable(owner, self._current_attributes if self._settings.interpret else None)
            pending += [ModuleRef(child, qualified(owner.path, name)) for name, child in children_of(owner.real)]

    def _current_attributes(self) -> Attributes:
        if self._attributes is None or not self._attributes.is_current():
            self._attributes = Attributes(self._settings)
        return self._attributes

    def operators(self) -> set[str]:
        return {node.kind() for method in self.methods for node in all_nodes_of(self.real(method).inlined_graph)}

    def hook(self, hook: object, interpret: bool) -> Any:
        """Return a hook as the stand-in calls it. A scripted one needs the archive's own module."""
        if not isinstance(hook, _upstream.ScriptFunction):
            return hook
        if interpret:
            return lambda module, *values: self._run(hook.inlined_graph, values)
        return lambda module, *values: hook(self._model, *values)

    def call(self, method: str, *args: object, **kwargs: object) -> Any:
        bound = signature_of(self.real(method)).bind(*args, **kwargs)
        bound.apply_defaults()
        if method not in self._graphs:
            self._graphs[method] = self.real(method).inlined_graph
        return self._run(self._graphs[method], bound.args)

    def _run(self, graph: torch.Graph, args: Sequence[Any]) -> Any:
        owner = [ModuleRef(_upstream.script_object(self._model), self._path)] if self._is_module else []
        interpreter = Interpreter(self._current_attributes(), self._settings.position, self._path)
        return map_leaves(as_tensors, interpreter.run(graph, [*owner, *args]))
