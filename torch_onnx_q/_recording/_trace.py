"""A `Trace` knows which values are constant, what is stored, and where each node came from."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._calls._log import CallLog
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._calls._position import NOTED_CALL, Position
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    evaluate,
    is_random,
    schema_name,
    storage_of,
    writes_in_place,
)
from torch_onnx_q._graph._sizes import Axes
from torch_onnx_q._graph._source_lines import user_frame
from torch_onnx_q._ops._opaque_call import OpaqueCall
from torch_onnx_q._recording._size_decisions import SizeDecisions
from torch_onnx_q._stand_in._devices import on_cpu
from torch_onnx_q._tensor_tools._identity import ByIdentity

_READ_ONLY_SHAPES = {
    "aten::sym_size",
    *(f"aten::new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    *(f"aten::{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
}

EXPOSE_IT = (
    "options(expose_state=True), or --expose-state, makes it an input and an output. "
    "expose_state=False, or --no-expose-state, freezes it at its present value."
)

Key = TypeVar("Key")
Made = TypeVar("Made")

_current: contextvars.ContextVar[Trace] = contextvars.ContextVar("torch_onnx_q.trace")


def current() -> Trace:
    return _current.get()


def current_or_none() -> Trace | None:
    return _current.get(None)


def once_per_trace(make: Callable[[Key], Made]) -> Callable[[Key], Made]:
    """Remember the result for each object, until the trace ends."""

    @functools.wraps(make)
    def remembered(key: Key) -> Made:
        results = current().results.setdefault(make, ByIdentity())
        if key not in results:
            results[key] = make(key)
        return cast(Made, results[key])

    return remembered


def is_traced(value: object) -> bool:
    return isinstance(value, _upstream.FakeTensor)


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
    """Treat quantized values as their codes, as handlers do. Yield the function that brings real values in."""
    mode = _upstream.pop_function_mode()
    try:
        yield mode.enter
    finally:
        _upstream.push_function_mode(mode)


class Trace:
    def __init__(self, position: Position, findings: Findings, user_operators: frozenset[object], axes: Axes) -> None:
        self.position, self.findings, self.user_operators = position, findings, user_operators
        self.axes = axes
        self.size_decisions = SizeDecisions(lambda: (position.module, position.source))
        self.wants_both_sides: Callable[[SymNode], bool] = lambda test: False  # Of a branch on sizes.
        self.squeezes_at_run_time = False  # Whether the file decides which axes a plain `squeeze()` drops.
        self.observing: list[str] = []  # The modules that call an observer which is still on.
        self.log = CallLog(position)
        self.stored: list[tuple[Tensor, str]] = []
        self.names: ByIdentity[str] = ByIdentity()  # Of real tensors that the model owns and torch.export does not see.
        self.folded_names: ByIdentity[str] = ByIdentity()  # Of real tensors computed from those.
        self.settings: ByIdentity[bool] = ByIdentity()  # Real tensors, ours to change, on which operators run at once.
        self.opaque_calls: list[OpaqueCall] = []
        # A refused call's result has the example's sizes, so what follows may fail too.
        self.first_refusal: ExportError | None = None
        self.saturating_weights: set[str] = set()
        self.decomposed_layers: set[str] = set()  # Modules whose subclass was traced through.
        self.results: dict[object, ByIdentity[object]] = {}  # By the function under `once_per_trace`.
        self.loop_keys = itertools.count()
        # Each gets a plain call's function, arguments and result, and gives the result to go on with.
        self.after_calls: list[Callable[[Function, Sequence[object], Keywords, object], object]] = []
        # From a source file to the side of its branches on run-time sizes that is right for all, if that is known.
        self.general_side: Callable[[str], bool | None] = lambda file: None
        self.has_read_modules = False  # Whether a source has recorded a module's call in its own way.
        self.is_sealed = False  # Inside such a call, which PyTorch's own run makes of other calls.
        self._traced: ByIdentity[Tensor] = ByIdentity()  # Of stored tensors.
        self.violations: list[Tensor] = []  # Each is true where an input breaks what `assume` assumed.
        self._examples: dict[fx.Node, Tensor] | None = None
        self._values: dict[fx.Node, Tensor] = {}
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

    def set_value(self, traced: Tensor, real: Tensor) -> None:
        if (node := self.node_of(traced)) is not None:
            self._values[node] = real
            self._constant.add(node)

    def store(self, real: Tensor, name: str) -> Tensor:
        """Return a traced tensor for a real one, which the program will hold under `name`."""
        if real not in self._traced:
            with untraced():
                values = on_cpu(real)
                shape, dtype = list(real.shape), real.dtype
            self.stored.append((values, name))
            traced = self._traced[real] = _ops.stored(len(self.stored) - 1, shape, dtype)
            self.catch_up()
            self.set_value(traced, values)
            self._state[storage_of(traced)] = name
        return self._traced[real]

    def is_constant(self, tensor: Tensor) -> bool:
        self.catch_up()
        return not is_traced(tensor) or self.node_of(tensor) in self._constant

    def constant(self, tensor: Tensor) -> Tensor | None:
        """Return the real value of a tensor that does not depend on the inputs."""
        if not is_traced(tensor):
            return tensor
        if not self.is_constant(tensor):
            return None
        return self._evaluate(ancestry(self.node_of(tensor)), {})

    def allow_assuming(self, examples: list[tuple[Tensor, Tensor]]) -> None:
        """Name the inputs that `assume` may read. Each pair is a traced input and its real value."""
        self._examples = {self.node_of(traced): example for traced, example in examples}

    def assume(self, flag: Tensor) -> bool | None:
        """Return the example's value of a flag that depends only on sizes and on the inputs of `allow_assuming`."""
        if self._examples is None or flag.dtype != torch.bool:
            return None
        self.catch_up()
        steps = list(ancestry(self.node_of(flag), lambda node: _example_number(node) is not None))
        inputs = [node for node in steps if node.op == "placeholder" and node not in self._values]
        if not all(node in self._examples for node in inputs):
            return None
        with untraced():
            value = bool(self._evaluate(steps, self._examples))
        self.violations.append(flag.reshape(1) != value)
        message = "The file stops with an error on an input that takes the other side than the example."
        if inputs:
            self.warn(f"The model branches on the values of an integer input, such as a mask. {message}")
        else:
            self.findings.note(f"The model branches on a tensor made from sizes. {message}", self.position.module)
        return value

    def value_with(self, node: fx.Node, examples: Mapping[fx.Node, Tensor]) -> object:
        """Compute a node from the real values of all inputs."""
        self.catch_up()
        return self._evaluate(ancestry(node, lambda node: _example_number(node) is not None), examples)

    def nodes(self) -> Iterable[fx.Node]:
        return self._tracer.graph.nodes

    def origin(self, tensor: Tensor) -> Tensor | None:
        """Return the largest parameter or buffer that a constant was computed from."""
        if not is_traced(tensor):
            return tensor
        found = (self._values[node] for node in ancestry(self.node_of(tensor)) if node in self._values)
        return max(found, key=lambda real: real.shape.numel(), default=None)

    def depends_on(self, tensor: Tensor, sources: Iterable[Tensor]) -> bool:
        """Tell whether a tensor is computed from the values of one of these, and not just from their shapes."""

        def reads_no_values(node: fx.Node) -> bool:
            return schema_name(node) in _READ_ONLY_SHAPES

        return not set(map(self.node_of, sources)).isdisjoint(ancestry(self.node_of(tensor), reads_no_values))

    def note_call(self, result: object) -> None:
        """Note the call that was counted last on its result. Recognition decides later whether it gets labels."""
        if is_traced(result) and not self.is_sealed:
            self.annotate(cast(Tensor, result), NOTED_CALL, self.position.latest_call.label())

    def annotate(self, tensor: Tensor, key: str, text: str) -> None:
        """Put a text on a tensor's node, in the metadata that PyTorch's own passes keep."""
        if (node := self.node_of(tensor)) is not None:
            node.meta["custom"] = {**node.meta.get("custom", {}), key: text}

    def catch_up(self) -> None:
        """Note the origin and constness of the nodes added since the last call."""
        new = []
        for node in reversed(self._tracer.graph.nodes):
            if node in self._seen:
                break
            new.append(node)
        self._seen.update(new)
        source = new and (self.position.source or user_frame())
        for node in reversed(new):
            if node.op == "call_function":
                origin = {"module": self.position.module, "source": source}
                node.meta["custom"] = {**node.meta.get("custom", {}), "torch_onnx_q": origin}
            self._classify(node)

    def _classify(self, node: fx.Node) -> None:
        is_operator = _upstream.has_schema(node.target) and not is_random(node)
        computes = is_operator or node.op == "get_attr" or node.target is operator.getitem
        is_marker = node.target in (_ops.loop_enter, _ops.loop_exit, _ops.opaque)
        is_constant = computes and not is_marker and all(source in self._constant for source in node.all_input_nodes)
        value = node.meta.get("val")
        if isinstance(value, Tensor) and value.layout == torch.strided:
            self._note_alias(node, storage_of(value))
        if is_constant:
            self._constant.add(node)

    def _note_alias(self, node: fx.Node, storage: int) -> None:
        """Note a view of a storage. After a write, earlier views no longer have the values that their nodes compute."""
        if writes_in_place(node):
            if storage in self._state and torch.Tag.inplace_view not in node.target.tags:  # type: ignore[union-attr]
                raise changing_state(self._state[storage], self.position.module)
            self._constant.difference_update(self._aliases.pop(storage, ()))
        self._aliases.setdefault(storage, []).append(node)

    def node_of(self, tensor: Tensor) -> Any:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return None if slot is None else slot.proxy.node

    def _evaluate(self, steps: Iterable[fx.Node], given: Mapping[fx.Node, Tensor]) -> Any:
        def stored(node: fx.Node) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(self._tracer.root)
            return self._values.get(node, given.get(node, _example_number(node)))

        with untraced():
            value = evaluate(steps, stored)
            return value.detach() if isinstance(value, Tensor) else value


def _example_number(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) else None


def changing_state(name: str, module: str) -> ExportError:
    return ExportError(
        f"'{name}' is state that changes between calls, which an ONNX file cannot keep. {EXPOSE_IT}",
        module=module,
    )


def decided(condition: object) -> bool | None:
    """Return the condition's value, if it is the same for all inputs."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    if statically_known_true(condition):
        return True
    return False if statically_known_true(torch.sym_not(condition)) else None
