"""The state of one trace: which values are constant, what is stored, and where each node came from."""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies._position import Position
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    ancestry,
    evaluate,
    holds_codes,
    is_random,
    storage_of,
    writes_in_place,
)
from torch_onnx_q._graph._sizes import Axes, Trial, pins_a_size
from torch_onnx_q._graph._source_lines import user_frame

_current: contextvars.ContextVar[Trace] = contextvars.ContextVar("torch_onnx_q.trace")


def current() -> Trace:
    return _current.get()


def is_traced(value: Any) -> bool:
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
    """Treat quantized values as their codes, as handlers do. Gives the function that brings real values in."""
    mode = _upstream.pop_function_mode()
    try:
        yield mode.enter
    finally:
        _upstream.push_function_mode(mode)


class Trace:
    def __init__(self, position: Position, findings: Findings, user_operators: frozenset[object], axes: Axes) -> None:
        self.position, self.findings, self.user_operators = position, findings, user_operators
        self.axes = axes
        self.stored: list[tuple[Tensor, str]] = []
        self.names: dict[int, str] = {}  # Of real tensors that the model owns and torch.export does not see.
        self.folded_names: dict[int, str] = {}  # Of real tensors computed from those.
        self.settings: set[int] = set()  # Real tensors, ours to change, on which operators run at once.
        self.opaque_calls: list[Any] = []
        self.saturating_weights: set[str] = set()
        self.decomposed_layers: set[str] = set()  # Modules whose subclass was traced through.
        self.memo: dict[Any, Any] = {}
        self.violations: list[Tensor] = []  # Each is true where an input breaks what `assume` assumed.
        self._examples: dict[fx.Node, Tensor] | None = None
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

    def warn_of_size(self, message: str, values: Iterable[object]) -> None:
        """Names the axes that the symbolic ones among `values` come from."""
        nodes = (getattr(value, "node", value) for value in values)
        symbols = [symbol for node in nodes if hasattr(node, "expr") for symbol in node.expr.free_symbols]
        self.warn(f"{message} This concerns {self.axes.label(symbols)}.")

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
        return self._evaluate(ancestry(self._node(tensor)), {})

    def allow_assuming(self, examples: list[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a traced input and its real value."""
        self._examples = {self._node(traced): example for traced, example in examples}

    def assume(self, flag: Tensor) -> bool | None:
        """The example's value of a flag that depends only on sizes and on the inputs that `allow_assuming` named."""
        if self._examples is None or flag.dtype != torch.bool:
            return None
        self.catch_up()
        steps = list(ancestry(self._node(flag), lambda node: _example_number(node) is not None))
        inputs = [node for node in steps if node.op == "placeholder" and node not in self._known]
        if not all(node in self._examples for node in inputs):
            return None
        with untraced():
            value = bool(self._evaluate(steps, self._examples))
        self.violations.append(flag.reshape(1) != value)
        message = "The file holds the side that the example takes, and ONNX Runtime fails on the other."
        if inputs:
            self.warn(f"The model branches on the values of an integer input, such as a mask. {message}")
        else:
            self.findings.note(f"The model branches on a tensor made from sizes. {message}", self.position.module)
        return value

    def origin(self, tensor: Tensor) -> Tensor | None:
        """The largest parameter or buffer that a constant was computed from."""
        if not is_traced(tensor):
            return tensor
        found = (self._known[node] for node in ancestry(self._node(tensor)) if node in self._known)
        return max(found, key=lambda real: real.shape.numel(), default=None)

    def is_made_from_codes(self, tensor: Tensor) -> bool:
        if not is_traced(tensor) or not self.is_constant(tensor):
            return False
        return any(holds_codes(self._known[node]) for node in ancestry(self._node(tensor)) if node in self._known)

    def depends_on(self, tensor: Tensor, sources: Iterable[Tensor]) -> bool:
        """Whether it is computed from the values of one of these, and not just from their shapes."""

        def reads_no_values(node: fx.Node) -> bool:
            name = getattr(getattr(node.target, "_schema", None), "name", "")
            return name == "aten::sym_size" or name.startswith("aten::new_") or name.endswith("_like")

        return not set(map(self._node, sources)).isdisjoint(ancestry(self._node(tensor), reads_no_values))

    def last_quantizer(self, tensor: Tensor) -> object:
        """The dequantizing primitive that a value comes from through operators of one tensor, or None."""
        node = self._node(tensor)
        while node is not None and node.target not in (_ops.dequantize, _ops.dequantize_blocks):
            sources = [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), Tensor)]
            node = sources[0] if len(sources) == 1 and node.target is not _ops.checkpoint else None
        return None if node is None else node.target

    def call_at_any_size(
        self, name: str, func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Trace a call, and refuse it if what that records holds only for sizes like the example's."""
        self.axes.new_conditions()
        result = func(*args, **kwargs)
        if conditions := self.axes.new_conditions():
            self.axes.refuse_false_conditions(conditions, name, self.position.module)
            # The node has the call's own arguments, unless one was made a number. Then values must be compared.
            has_sizes = any(isinstance(leaf, SYMBOLS) for leaf in _upstream.pytree.tree_leaves((args, kwargs)))
            by_value = has_sizes or any(map(pins_a_size, conditions))
            with untraced():
                for trial in self.axes.trials(conditions):
                    if self._differs(trial, func, (args, kwargs), result, by_value):
                        raise self.axes.refusal(trial, name, self.position.module)
        return result

    def _differs(
        self, trial: Trial, func: Callable[..., object], arguments: object, result: object, by_value: bool
    ) -> bool:
        tensors = {self._node(leaf): leaf for leaf in _upstream.pytree.tree_leaves(arguments) if is_traced(leaf)}

        def sample(value: object) -> object:
            if not isinstance(value, Tensor):
                return trial.number(value) if isinstance(value, SYMBOLS) else value
            return trial.tensor(value, self._node(value) or id(value), "cpu" if by_value else "meta")

        def original() -> object:
            args, kwargs = _upstream.pytree.tree_map(sample, arguments)
            return func(*args, **kwargs)

        def given(node: fx.Node) -> object:
            value = tensors.get(node, node.meta.get("val"))
            return sample(value) if node in tensors or isinstance(value, SYMBOLS) else None

        def recorded() -> list[Tensor]:
            nodes = [self._node(leaf) for leaf in _upstream.pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
            return [evaluate(ancestry(node, lambda step: given(step) is not None), given) for node in nodes]

        return trial.finds_fault(original, result, recorded if by_value else None)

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
        is_operator = hasattr(node.target, "_schema") and not is_random(node)
        computes = is_operator or node.op == "get_attr" or node.target is operator.getitem
        is_marker = node.target in (_ops.loop_enter, _ops.loop_exit, _ops.opaque)
        constant = computes and not is_marker and all(source in self._constant for source in node.all_input_nodes)
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            self._constant.update([node] if constant else [])
            return
        storage = storage_of(value)
        if writes_in_place(node):
            if storage in self._state and torch.Tag.inplace_view not in node.target.tags:  # type: ignore[union-attr]
                raise changing_state(self._state[storage], self.position.module)
            self._constant.difference_update(self._aliases.pop(storage, ()))
        self._aliases.setdefault(storage, []).append(node)
        self._constant.update([node] if constant else [])

    def _node(self, tensor: Tensor) -> Any:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return None if slot is None else slot.proxy.node

    def _evaluate(self, steps: Iterable[fx.Node], given: Mapping[fx.Node, Tensor]) -> Any:
        def stored(node: fx.Node) -> Any:
            if node.op == "get_attr":
                return operator.attrgetter(str(node.target))(self._tracer.root)
            return self._known.get(node, given.get(node, _example_number(node)))

        with untraced():
            return evaluate(steps, stored).detach()


def _example_number(node: fx.Node) -> int | None:
    value = node.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) else None


def changing_state(name: str, module: str) -> ExportError:
    return ExportError(
        f"'{name}' is state that changes between calls, which an ONNX file cannot keep. "
        "Pass it in as an input and return its new value.",
        module=module,
    )


def known(condition: Any) -> bool | None:
    """The condition's value, if it is the same for all inputs."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    return (
        True if statically_known_true(condition) else False if statically_known_true(torch.sym_not(condition)) else None
    )
