"""Small tools for reading FX nodes and their fake values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._findings import TensorSpec

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def fake_values(arguments: Any) -> Any:
    return fx.node.map_arg(arguments, lambda node: node.meta["val"])


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def arguments(node: fx.Node) -> list[Any]:
    """Every argument of an operator call in schema order, with defaults filled in."""
    rest = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def only_user(node: fx.Node) -> fx.Node | None:
    """The one node that reads this node's values. Reading its shape does not count."""
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    return users[0] if len(users) == 1 else None


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return str(list(stack.values())[-1][0]) if stack else ""


def example_size(size: Any) -> Any:
    """The number that a symbolic size or scalar had for the example inputs, without adding a guard."""
    if not isinstance(size, SYMBOLS):
        return size
    return 2 if size.node.hint is None else size.node.hint


def without_values(value: Any) -> Any:
    """An argument with each tensor reduced to its shape and type."""
    if isinstance(value, torch.Tensor):
        return TensorSpec(tuple(map(example_size, value.shape)), str(value.dtype))
    if isinstance(value, (list, tuple)):
        return [without_values(item) for item in value]
    if isinstance(value, dict):
        return {key: without_values(item) for key, item in value.items()}
    return example_size(value)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in _upstream.pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def is_always_one(size: int | torch.SymInt) -> bool:
    """Not a dynamic size, even if an earlier call has made the trace take it for 1."""
    return isinstance(size, int) and size == 1


def holds_codes(tensor: Tensor) -> bool:
    """Whether a stored tensor can be a quantized weight: integers, booleans or 8-bit floats."""
    return tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def writes_in_place(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def shape_of(node: Any) -> Any:
    return node.meta["val"].shape


def same_sizes(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """By their text, because comparing symbolic sizes would add a guard."""
    return str(list(a)) == str(list(b))


def ancestry(node: fx.Node, is_leaf: Callable[[fx.Node], bool] = lambda node: False) -> Iterator[fx.Node]:
    """A node and all that it is computed from, each once and after its own sources."""
    seen, pending = set(), [(node, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((source, False) for source in ([] if is_leaf(node) else node.all_input_nodes))]


def evaluate(nodes: Iterable[fx.Node], stored: Callable[[fx.Node], Any]) -> Any:
    """Run an ancestry for the value of its last node. `stored` gives a real tensor, or None for a call to run."""
    values: dict[fx.Node, Any] = {}
    for node in nodes:
        if (value := stored(node)) is None:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            args = (args[0].clone(), *args[1:]) if writes_in_place(node) else args  # type: ignore[union-attr]
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        values[node] = value
    return value
