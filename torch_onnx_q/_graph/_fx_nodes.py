"""These helpers read FX nodes and their fake values."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)


def fake_values(arguments: fx.node.Argument) -> Any:
    return fx.node.map_arg(arguments, lambda node: node.meta["val"])


def calls(node: object, *targets: object) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and node.op == "call_function" and node.target in targets


def schema_name(node: fx.Node) -> str:
    """Return a name such as 'aten::add' for any overload, or '' for a node that calls no operator."""
    return getattr(_upstream.schema_if_any(node.target), "name", "")


def is_of_a_library(node: fx.Node) -> bool:
    """Tell whether a node calls an operator that is neither PyTorch's nor ours."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "torch_onnx_q", "higher_order")


def source_of(node: fx.Node) -> fx.Node:
    """Return the tensor that a call of one tensor works on."""
    return cast(fx.Node, node.args[0])


def index_of(item: fx.Node) -> int:
    """Return the index of the result that a `getitem` node picks."""
    _, index = item.args
    return cast(int, index)


def only_user(node: fx.Node) -> fx.Node | None:
    """Return the one node that reads this node's values. Reading its shape does not count."""
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    return users[0] if len(users) == 1 else None


def module_path(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    return str(list(stack.values())[-1][0]) if stack else ""


def example_size(size: object) -> Any:
    """Return the number that a symbolic size or scalar had for the example inputs, without adding a guard."""
    if not isinstance(size, SYMBOLS):
        return size
    return 2 if size.node.hint is None else size.node.hint


def symbol_of(size: object) -> object:
    """Return the symbol of a dynamic size that is no expression of others, or None."""
    return size.node.expr if isinstance(size, SYMBOLS) and size.node.expr.is_symbol else None


def size_with(size: object, symbols: Mapping[object, int]) -> Any:
    """Return a size's value with these numbers for its symbols. Give all of them, or none for the example's value."""
    if not isinstance(size, SYMBOLS) or size.node.expr.free_symbols.isdisjoint(symbols):
        return example_size(size)
    return size.node.pytype(size.node.expr.subs(symbols))


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A `TensorSpec` describes a tensor without its values."""

    shape: tuple[int, ...]
    dtype: str
    is_quantized: bool = dataclasses.field(default=False, repr=False)


def without_values(value: object) -> Any:
    """Return an argument with each tensor reduced to its shape and type."""
    if isinstance(value, torch.Tensor):
        return TensorSpec(tuple(map(example_size, value.shape)), str(value.dtype))
    if isinstance(value, (list, tuple)):
        return [without_values(item) for item in value]
    if isinstance(value, dict):
        return {key: without_values(item) for key, item in value.items()}
    return example_size(value)


def storage_of(tensor: Tensor) -> int:
    return _upstream.address_of(tensor.untyped_storage())


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in _upstream.pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def is_always_one(size: int | torch.SymInt) -> bool:
    """Tell whether a size is a static 1. A dynamic size is not, even if the trace has come to take it for 1."""
    return isinstance(size, int) and size == 1


def holds_codes(tensor: Tensor) -> bool:
    """Tell whether a stored tensor can be a quantized weight: integers, booleans or 8-bit floats."""
    return tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_float_cast(node: object) -> TypeGuard[fx.Node]:
    """Tell whether a node casts between floats of at least 16 bits, which changes only the last bits."""
    if not calls(node, *CASTS, aten._to_copy.default):
        return False
    return not any(holds_codes(end.meta["val"]) for end in (node, source_of(node)))


def behind_casts(node: fx.Node) -> fx.Node:
    while is_float_cast(node):
        node = source_of(node)
    return node


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def writes_in_place(node: fx.Node) -> bool:
    return getattr(_upstream.schema_if_any(node.target), "is_mutable", False)


def shape_of(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape


def rank_of(node: fx.Node) -> int:
    return node.meta["val"].dim()


def dtype_of(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def same_sizes(a: Sequence[object], b: Sequence[object]) -> bool:
    """Compare sizes by their expressions, because comparing symbolic sizes would add a guard."""

    def expressions(sizes: Sequence[object]) -> list[object]:
        return [size.node.expr if isinstance(size, SYMBOLS) else size for size in sizes]

    return expressions(a) == expressions(b)


def ancestry(node: fx.Node, is_leaf: Callable[[fx.Node], bool] = lambda node: False) -> Iterator[fx.Node]:
    """Yield a node and all that it is computed from, each once and after its own sources."""
    seen, pending = set(), [(node, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not is_leaf(node):
                pending += [(source, False) for source in node.all_input_nodes]


def evaluate(nodes: Iterable[fx.Node], stored: Callable[[fx.Node], object]) -> Any:
    """Run an ancestry for the value of its last node. `stored` gives a real tensor, or None for a call to run."""
    steps = list(nodes)
    last_reader = {source: node for node in steps for source in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}
    for node in steps:
        values[node] = call_on_values(node, values) if (value := stored(node)) is None else value
        for source in node.all_input_nodes:
            if last_reader[source] is node:  # Each may be as large as a weight.
                values.pop(source, None)
    return values[steps[-1]]


def call_on_values(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    args = (args[0].clone(), *args[1:]) if writes_in_place(node) else args  # type: ignore[union-attr]
    return node.target(*args, **kwargs)  # type: ignore[operator]
