"""Reads and sets the attributes of a stand-in by their paths, to find its state and to feed it."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import cast

from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._state import SizeOf, State, StateTensor
from torch_onnx_q._errors import ExportError
from torch_onnx_q._execution._kinds import is_quantized_tensor
from torch_onnx_q._execution._restoring import MOST_ITEMS, has_own_storage
from torch_onnx_q._text._paths import qualified

pytree = _upstream.pytree
Table = MutableMapping[str, object]
Snapshot = dict[str, object]

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, dict, collections.deque)
_MISSING = object()


class Attributes:
    def __init__(self, modules: Mapping[nn.Module, str], others: Mapping[str, Table]) -> None:
        """`others` are, by path, the attributes that no Python object holds."""
        self._modules, self._others = modules, others

    def _tables(self) -> dict[str, Table]:
        """Those of modules, and of the helper objects that they hold."""
        tables: dict[str, Table] = {}
        for module, path in self._modules.items():
            tables[path] = vars(module)
            for name, value in vars(module).items():
                if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, (Tensor, *_CONTAINERS)):
                    tables[qualified(path, name)] = vars(value)
        return {**tables, **self._others}

    def is_in_archive(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._others

    def snapshot(self, is_wanted: Callable[[object], bool], with_buffers: bool) -> Snapshot:
        buffers = [(path, cast(Table, module._buffers)) for module, path in self._modules.items() if with_buffers]
        named = (
            (qualified(path, name), table[name])
            for path, table in (*self._tables().items(), *buffers)
            for name in table
            if isinstance(name, str) and name not in _MODULE_INTERNALS
        )
        return {name: _copied(value) for name, value in named if _is_data(value) and is_wanted(value)}

    @contextlib.contextmanager
    def holding(self, state: State, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Iterator[None]:
        """Afterwards they are as before, or torch.export would take the change for one of its own to export."""
        given = dict(zip(state.tensors, tensors, strict=True))
        for tensor, value in given.items():
            for axis, size in tensor.followed_axes.items():
                _upstream.assume(value.shape[axis] == size.among(inputs))

        def fill(leaf: object) -> object:
            if isinstance(leaf, SizeOf):
                return leaf.among(inputs)
            leaf = given[leaf] if isinstance(leaf, StateTensor) else leaf
            return leaf.clone() if isinstance(leaf, Tensor) else leaf

        tables, buffers = self._tables(), {path: module._buffers for module, path in self._modules.items()}
        with contextlib.ExitStack() as stack:
            for attribute, template in state.attributes.items():
                path, _, name = attribute.rpartition(".")
                stack.enter_context(_set(tables[path], name, pytree.tree_map(fill, template)))
                if name in buffers.get(path, ()):
                    stack.enter_context(_set(buffers[path], name, _MISSING))  # type: ignore[arg-type]
            yield

    def read(self, state: State) -> list[Tensor]:
        tables, found = self._tables(), dict[StateTensor, Tensor]()
        for attribute, template in state.attributes.items():
            path, _, name = attribute.rpartition(".")
            if not any(isinstance(leaf, StateTensor) for leaf in pytree.tree_leaves(template)):
                continue
            module = next((module for module, own in self._modules.items() if own == path), None)
            value = tables[path][name] if name in tables[path] else getattr(module, name, None)
            if pytree.tree_structure(value).num_leaves != pytree.tree_structure(template).num_leaves:
                raise ExportError(f"'{attribute}' holds another number of tensors after each call. Join them into one.")
            pairs = zip(pytree.tree_leaves(template), pytree.tree_leaves(value))
            found.update((leaf, own) for leaf, own in pairs if isinstance(leaf, StateTensor))
        return [found[tensor] for tensor in state.tensors]


@contextlib.contextmanager
def _set(table: Table, name: str, value: object) -> Iterator[None]:
    def put(value: object) -> None:
        if value is _MISSING:
            table.pop(name, None)
        else:
            table[name] = value

    before = table.get(name, _MISSING)
    put(value)
    try:
        yield
    finally:
        put(before)


def _is_data(value: object) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) <= MOST_ITEMS
    return value is None or isinstance(value, (Tensor, int, float, str))


def _can_be_compared(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (has_own_storage(leaf) or is_quantized_tensor(leaf))


def _copied(value: object) -> object:
    return pytree.tree_map(lambda leaf: leaf.detach().clone() if _can_be_compared(leaf) else leaf, value)


def same(a: object, b: object) -> bool:
    """By value, in any nesting. Objects that are no data count as equal."""
    (left, structure), (right, other) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    return structure == other and all(map(_same_leaf, left, right))


def _same_leaf(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if not (_can_be_compared(a) and _can_be_compared(b)):
            return True
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return a.equal(b) or (a.is_floating_point() and bool(((a == b) | (a.isnan() & b.isnan())).all()))
    return a is b or (type(a) is type(b) and (not _is_data(a) or a == b))
