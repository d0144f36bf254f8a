"""A helper is an object that a module holds, that is no module, and that has attributes of its own."""

import collections
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from torch import Tensor, nn

from torch_onnx_q._text._paths import qualified

Container = dict[object, object] | list[object] | set[object] | collections.deque[object]
_CONTAINERS = (dict, list, set, tuple, collections.deque)
MOST_ITEMS = 1000  # A larger container is data, such as a vocabulary, and is not searched for further ones.
_DEEPEST = 2  # A helper's helper. Beyond it may lie a whole trainer, with its data.


def _is_helper(value: object, depth: int) -> bool:
    """Tell whether a value inside `depth` helpers is one too. Inside one, loggers, optimizers and the like are not."""
    if depth >= _DEEPEST or isinstance(value, (type, types.ModuleType)):
        return False
    package = str(type(value).__module__).partition(".")[0]
    is_plumbing = package == "torch" or package in sys.stdlib_module_names
    is_wanted = depth == 0 or not is_plumbing or isinstance(value, types.SimpleNamespace)
    return is_wanted and isinstance(getattr(value, "__dict__", None), dict)


def _walk(
    items: Iterable[tuple[object, object]], keys: tuple[object, ...], seen: set[int], depth: int
) -> Iterator[tuple[tuple[object, ...], object, int]]:
    """Yield each container and helper, once, with the keys that lead to it and its depth."""
    for key, value in items:
        if value is None or isinstance(value, (str, int, float, Tensor, nn.Module)) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _CONTAINERS):
            yield (*keys, key), value, depth
            if 0 < len(value) <= MOST_ITEMS:
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                yield from _walk(inner, (*keys, key), seen, depth)
        elif _is_helper(value, depth):
            yield (*keys, key), value, depth
            yield from _walk(vars(value).items(), (*keys, key), seen, depth + 1)


def helpers_in(table: Mapping[str, object], path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, object]]:
    """Yield each helper once, with its path, also from inside containers."""
    for keys, value, _ in _walk(table.items(), (), seen, depth):
        if not isinstance(value, _CONTAINERS):
            yield qualified(path, ".".join(map(str, keys))), value


def containers_of(owners: Iterable[object]) -> Iterator[tuple[Container, bool]]:
    """Yield each mutable container, tables of attributes included, and whether it belongs to a helper."""
    for _, value, depth in _walk(enumerate(map(vars, owners)), (), set(), 0):
        if not isinstance(value, _CONTAINERS):
            yield cast(Container, vars(value)), True
        elif not isinstance(value, tuple):
            yield value, depth > 0
