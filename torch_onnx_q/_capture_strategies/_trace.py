"""The state of one trace: which values are constant, what is stored, and where each node came from."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import linecache
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies._position import Position, as_stack_trace
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings

_LIBRARIES = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, _upstream))
_current: contextvars.ContextVar[Trace] = contextvars.ContextVar("torch_onnx_q.trace")


def current() -> Trace:
    return _current.get()


def is_traced(value: Any) -> bool:
    return isinstance(value, _upstream.FakeTensor)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Compute on real tensors in the middle of a trace."""
    modes = [_upstream.pop_function_mode() for _ in range(_upstream.function_mode_count())]
    try:
        with _upstream.disable_dispatch_modes(), _upstream.no_python_dispatcher(), torch.no_grad():
            yield
    finally:
        for mode in reversed(modes):
            _upstream.push_function_mode(mode)


@contextlib.contextmanager
def without_capture_mode() -> Iterator[Callable[[Any], Any]]:
    """Treat quantized values as their codes, as handlers do. Gives the function that brings real values in."""
    mode = _upstream.pop_function_mode()
    try:
        yield mode.enter
    finally:
        _upstream.push_function_mode(mode)


def _user_frame() -> str:
    """The innermost line outside torch and this package. Far cheaper than the stack trace that torch would record."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_export":
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return as_stack_trace(file, line, linecache.getline(file, line))
        frame = frame.f_back
    return ""


class Trace:
    def __init__(self, position: Position, findings: Findings, user_operators: frozenset[Any]) -> None:
        self.position, self.findings, self.user_operators = position, findings, user_operators
        self.stored: list[tuple[Tensor, str]] = []
        self.names: dict[int, str] = {}  # Of real tensors that the model owns and torch.export does not see.
        self.folded_names: dict[int, str] = {}  # Of real tensors computed from those.
        self.settings: set[int] = set()  # Real tensors, ours to change, on which operators run at once.
        self.opaque_calls: list[Any] = []
        self.memo: dict[Any, Any] = {}
        self.violations: list[Tensor] = []  # Each is true where an input breaks what `assume` assumed.
        self._examples: dict[fx.Node, Tensor] = {}
        self._known: dict[fx.Node, Tensor] = {}
        self._constant: set[fx.Node] = set()
        self._aliases: dict[int, list[fx.Node]] = {}
        self._state: dict[int, str] = {}
        self._seen: set[fx.Node] = set()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        token = _current.set(self)
        try:
            self.catch_up()
            yield
            self.catch_up()
        finally:
            _current.reset(token)

    def warn(self, message: str) -> None:
        self.findings.warn(message, self.position.module)

    def know(self, traced: Tensor, real: Tensor) -> None:
        if (node := self._node(traced)) is not None:
            self._known[node] = real
            self._constant.add(node)

    def store(self, real: Tensor, name: str) -> Tensor:
        """A traced tensor for a real one, which the program will hold under `name`."""
        key = ("stored", id(real))
        if key not in self.memo:
            self.stored.append((real, name))
            traced = self.memo[key] = _ops.stored(len(self.stored) - 1, list(real.shape), real.dtype)
            self.catch_up()
            self.know(traced, real)
            self._state[storage_of(traced)] = name
        return self.memo[key]

    def is_constant(self, tensor: Tensor) -> bool:
        self.catch_up()
        return not is_traced(tensor) or self._node(tensor) in self._constant

    def constant(self, tensor: Tensor) -> Tensor | None:
        """The real value of a tensor that does not depend on the inputs."""
        if not is_traced(tensor):
            return tensor
        if not self.is_constant(tensor):
            return None
        with untraced():
            return self._evaluate(self._node(tensor), {}).detach()

    def allow_assuming(self, traced: Tensor, example: Tensor) -> None:
        self._examples[self._node(traced)] = example

    def assume(self, flag: Tensor) -> bool | None:
        """The example's value of a flag that depends only on inputs that `allow_assuming` named, such as a mask."""
        if not self._examples or flag.dtype != torch.bool:
            return None
        self.catch_up()
        pending, seen = [self._node(flag)], set()
        while pending:
            node = pending.pop()
            if node.op == "placeholder" and node not in self._known and node not in self._examples:
                return None
            seen.add(node)
            pending += [source for source in node.all_input_nodes if source not in seen]
        with untraced():
            value = bool(self._evaluate(self._node(flag), dict(self._examples)))
        self.violations.append(flag.reshape(1) != value)
        self.warn(
            "The model branches on the values of an integer input, such as a mask. The file holds the side that the "
            "example takes, and fails with an index error on an input that would take the other."
        )
        return value

    def origin(self, tensor: Tensor) -> Tensor | None:
        """The largest parameter or buffer that a constant was computed from."""
        pending, found = [self._node(tensor)] if is_traced(tensor) else [], []
        while pending:
            node = pending.pop()
            found += [self._known[node]] if node in self._known else []
            pending += node.all_input_nodes
        return max(found, key=lambda real: real.shape.numel(), default=None if is_traced(tensor) else tensor)

    def catch_up(self) -> None:
        """Note the origin and constness of the nodes added since the last call."""
        new = []
        for node in reversed(self._tracer.graph.nodes):
            if node in self._seen:
                break
            new.append(node)
        self._seen.update(new)
        source = new and (self.position.source or _user_frame())
        for node in reversed(new):
            if node.op == "call_function":
                origin = {"module": self.position.module, "source": source}
                node.meta["custom"] = {**node.meta.get("custom", {}), "torch_onnx_q": origin}
            self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        schema = getattr(node.target, "_schema", None)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        computes = node.op == "get_attr" or node.target is operator.getitem or (schema is not None and not is_random)
        is_marker = node.target in (_ops.loop_enter, _ops.loop_exit, _ops.opaque)
        constant = computes and not is_marker and all(source in self._constant for source in node.all_input_nodes)
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            self._constant.update([node] if constant else [])
            return
        storage = storage_of(value)
        if schema is not None and schema.is_mutable:
            if storage in self._state and torch.Tag.inplace_view not in node.target.tags:  # type: ignore[union-attr]
                raise changing_state(self._state[storage], self.position.module)
            self._constant.difference_update(self._aliases.pop(storage, ()))
        self._aliases.setdefault(storage, []).append(node)
        self._constant.update([node] if constant else [])

    def _node(self, tensor: Tensor) -> Any:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return None if slot is None else slot.proxy.node

    def _evaluate(self, node: fx.Node, done: dict[fx.Node, Any]) -> Any:
        if node in self._known:
            return self._known[node]
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._tracer.root)
        if node not in done:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: self._evaluate(source, done))
            if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                args = (args[0].clone(), *args[1:])  # type: ignore[union-attr]
            done[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return done[node]


def changing_state(name: str, module: str) -> ExportError:
    return ExportError(
        f"'{name}' is state that changes between calls, which an ONNX file cannot keep. "
        "Pass it in as an input and return its new value.",
        module=module,
    )
