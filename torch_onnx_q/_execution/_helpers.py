"""Helper objects: what a module holds that is no module, and has attributes of its own."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from torch_onnx_q._text._paths import qualified

MOST_ITEMS = 1000  # A larger container is data, such as a vocabulary, and is not searched for further ones.
_DEEPEST = 2  # A helper's helper. Beyond it may lie a whole trainer, with its data.


def is_searched(value: object, depth: int) -> bool:
    """`depth` counts the helpers around it. Inside one, loggers, optimizers and the like are left alone."""
    if depth >= _DEEPEST or isinstance(value, (Tensor, nn.Module, type, types.ModuleType)):
        return False
    package = str(type(value).__module__).partition(".")[0]
    is_plumbing = package == "torch" or package in sys.stdlib_module_names
    is_wanted = depth == 0 or not is_plumbing or isinstance(value, types.SimpleNamespace)
    return is_wanted and isinstance(getattr(value, "__dict__", None), dict)


def helpers_in(table: Mapping[str, object], path: str, seen: set[int], depth: int = 0) -> Iterator[tuple[str, object]]:
    """By path, also from inside containers. Each comes once."""
    for name, value in table.items():
        if value is None or isinstance(value, (str, int, float, Tensor)) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (list, tuple, dict, collections.deque)):
            if 0 < len(value) <= MOST_ITEMS:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from helpers_in({str(key): item for key, item in items}, qualified(path, name), seen, depth)
        elif is_searched(value, depth):
            yield qualified(path, name), value
            yield from helpers_in(vars(value), qualified(path, name), seen, depth + 1)
