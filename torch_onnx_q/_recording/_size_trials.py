"""This module traces one call, and tries what that recorded at other sizes."""

from collections.abc import Mapping, Sequence

import sympy
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Function
from torch_onnx_q._graph._fx_nodes import SYMBOLS, ancestry, evaluate
from torch_onnx_q._graph._guards import Cause
from torch_onnx_q._graph._sizes import Trial, pins_a_size
from torch_onnx_q._recording._trace import Trace, current, is_traced, untraced


def call_at_any_size(name: str, func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Trace a call, with guards if what that records holds only for sizes like the example's."""
    trace = current()
    trace.axes.new_conditions()
    result = func(*args, **kwargs)
    if conditions := trace.axes.new_conditions():
        trace.axes.refuse_false_conditions(conditions, name, trace.position.module)
        # The node has the call's own arguments, unless one was made a number. Then values must be compared.
        has_sizes = any(isinstance(leaf, SYMBOLS) for leaf in _upstream.pytree.tree_leaves((args, kwargs)))
        by_value = has_sizes or any(map(pins_a_size, conditions))
        with untraced():
            trials = trace.axes.trials(conditions)
            is_kept = any(_differs(trace, trial, func, (args, kwargs), result, by_value) for trial in trials)
        if is_kept:
            trace.size_decisions.note(sympy.And(*conditions), Cause.CALL)
    return result


def _differs(trace: Trace, trial: Trial, func: Function, arguments: object, result: object, by_value: bool) -> bool:
    tensors = {trace.node_of(leaf): leaf for leaf in _upstream.pytree.tree_leaves(arguments) if is_traced(leaf)}

    def sample(value: object) -> object:
        if not isinstance(value, Tensor):
            return trial.number(value) if isinstance(value, SYMBOLS) else value
        return trial.tensor(value, trace.node_of(value) or id(value), "cpu" if by_value else "meta")

    def original() -> object:
        args, kwargs = _upstream.pytree.tree_map(sample, arguments)
        return func(*args, **kwargs)

    def given(node: fx.Node) -> object:
        value = tensors.get(node, node.meta.get("val"))
        return sample(value) if node in tensors or isinstance(value, SYMBOLS) else None

    def recorded() -> list[Tensor]:
        nodes = [trace.node_of(leaf) for leaf in _upstream.pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        return [evaluate(ancestry(node, lambda step: given(step) is not None), given) for node in nodes]

    return trial.finds_fault(original, result, recorded if by_value else None)
