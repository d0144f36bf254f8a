"""This module reads and sets the attributes of a stand-in by their paths, to find its state and to feed it."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._state import SizeOf, State, StateTensor
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._stand_in._helpers import MOST_ITEMS, helpers_in
from torch_onnx_q._stand_in._restoring import has_own_storage, is_small_array
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor
from torch_onnx_q._text._paths import qualified

pytree = _upstream.pytree
Table = MutableMapping[str, object]
Snapshot = dict[str, object]

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CONTAINERS = (list, tuple, dict, collections.deque)
_MISSING = object()


class Attributes:
    def __init__(
        self, modules: Mapping[nn.Module, str], others: Mapping[str, Table], variables: Mapping[str, Table]
    ) -> None:
        """Take the tables. `others` has, by path, what no Python object holds. `variables` lie outside the model."""
        self._modules, self._others, self._variables = modules, others, variables

    def _tables(self) -> dict[str, Table]:
        """Return the attribute tables of the modules, and of the helper objects that they hold."""
        tables: dict[str, Table] = {path: vars(module) for module, path in self._modules.items()}
        seen: set[int] = set()
        for path, table in list(tables.items()):
            own = {name: value for name, value in table.items() if name not in _MODULE_INTERNALS}
            tables.update((name, vars(helper)) for name, helper in helpers_in(own, path, seen))
        found = (helpers_in(table, path, seen, depth=1) for path, table in self._variables.items())
        outside = {name: vars(helper) for helpers in found for name, helper in helpers}
        return {**tables, **self._others, **self._variables, **outside}

    def _values(self) -> Iterator[tuple[str, object]]:
        buffers = [(path, cast(Table, _upstream.own_buffers(module))) for module, path in self._modules.items()]
        for path, table in (*self._tables().items(), *buffers):
            names = (name for name in table if isinstance(name, str) and name not in _MODULE_INTERNALS)
            yield from ((qualified(path, name), table[name]) for name in names)

    def _data(self) -> Iterator[tuple[str, object]]:
        return ((name, value) for name, value in self._values() if _is_data(value))

    def _parameters(self) -> Iterator[tuple[str, object]]:
        for module, path in self._modules.items():
            yield from ((qualified(path, name), value) for name, value in _upstream.own_parameters(module).items())

    def all(self) -> dict[str, object]:
        """Return each attribute, buffer and parameter by its path, but for large containers such as a vocabulary."""
        pairs = (*self._values(), *self._parameters())
        return {name: each for name, each in pairs if not (isinstance(each, _CONTAINERS) and len(each) > MOST_ITEMS)}

    def snapshot(self, is_wanted: Callable[[object], bool]) -> Snapshot:
        return {name: _copied(value) for name, value in self._data() if is_wanted(value)}

    @contextlib.contextmanager
    def noting_writes(self) -> Iterator[list[str]]:
        """List each attribute whose tensors the block replaces or writes to, even with equal values."""

        def tensors() -> dict[str, list[tuple[Tensor, int]]]:
            return {
                name: [(leaf, 0 if leaf.is_inference() else _upstream.version_of(leaf)) for leaf in tensors_in(value)]
                for name, value in (*self._data(), *self._parameters())
            }

        def marks(pairs: Sequence[tuple[Tensor, int]]) -> list[tuple[int, int]]:
            return [(id(tensor), version) for tensor, version in pairs]

        before, written = tensors(), list[str]()
        yield written
        written += [name for name, pairs in tensors().items() if marks(pairs) != marks(before.get(name, ()))]

    @contextlib.contextmanager
    def holding(self, state: State, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> Iterator[None]:
        """Set the state for a block only, or torch.export would take the change for one of its own to export."""
        given = dict(zip(state.tensors, tensors, strict=True))
        for tensor, value in given.items():
            for axis, size in tensor.followed_axes.items():
                _upstream.assume(value.shape[axis] == size.among(inputs))

        def fill(leaf: object) -> object:
            if isinstance(leaf, SizeOf):
                return leaf.among(inputs)
            leaf = given[leaf] if isinstance(leaf, StateTensor) else leaf
            return leaf.clone() if isinstance(leaf, Tensor) else leaf

        tables = self._tables()
        buffers = {path: _upstream.own_buffers(module) for module, path in self._modules.items()}
        with contextlib.ExitStack() as stack:
            for attribute, template in state.attributes.items():
                path, _, name = attribute.rpartition(".")
                stack.enter_context(_set(tables[path], name, pytree.tree_map(fill, template)))
                if name in buffers.get(path, ()):
                    stack.enter_context(_set(buffers[path], name, _MISSING))  # type: ignore[arg-type]
            yield

    @contextlib.contextmanager
    def overwritten(self, name: str, change: Callable[[object], object]) -> Iterator[None]:
        """Change each leaf of an attribute. Its containers stay the same objects, since others may hold them."""
        path, _, key = name.rpartition(".")
        buffers = (cast(Table, _upstream.own_buffers(module)) for module, own in self._modules.items() if own == path)
        with contextlib.ExitStack() as stack:
            for table in (table for table in (self._tables().get(path, {}), *buffers) if key in table):
                if path.startswith("<") and path not in self._variables:  # Nothing else would put its numbers back.
                    stack.enter_context(_set(table, key, pytree.tree_map(change, table[key])))
                else:
                    table[key] = _changed(table[key], change)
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


def _changed(value: object, change: Callable[[object], object]) -> object:
    if isinstance(value, dict):
        value.update({key: _changed(item, change) for key, item in value.items()})
    elif isinstance(value, (list, collections.deque)):
        for index, item in enumerate(list(value)):
            value[index] = _changed(item, change)
    else:
        return pytree.tree_map(change, value)
    return value


def _is_data(value: object) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) <= MOST_ITEMS
    return value is None or isinstance(value, (Tensor, int, float, str, np.generic)) or is_small_array(value)


def _can_be_compared(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (has_own_storage(leaf) or is_quantized_tensor(leaf))


def _copied(value: object) -> object:
    def copy(leaf: object) -> object:
        if is_small_array(leaf):
            return leaf.copy()
        return cast(Tensor, leaf).detach().clone() if _can_be_compared(leaf) else leaf

    return pytree.tree_map(copy, value)


def same(a: object, b: object) -> bool:
    """Compare by value, in any nesting. Objects that are no data count as equal."""
    (left, structure), (right, other) = pytree.tree_flatten(a), pytree.tree_flatten(b)
    return structure == other and all(map(_same_leaf, left, right))


def _same_leaf(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if not (_can_be_compared(a) and _can_be_compared(b)):
            return True
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return False
        return a.equal(b) or (a.is_floating_point() and bool(((a == b) | (a.isnan() & b.isnan())).all()))
    if is_small_array(a) and is_small_array(b):
        return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.shape == b.shape
    return a is b or (type(a) is type(b) and (not _is_data(a) or a == b))
