"""These functions walk lists, tuples and dicts. They cost much less than pytree, and run on every call of a trace."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

Values = TypeVar("Values")  # Tensors, in any nesting.


def leaves(values: Iterable[object]) -> Iterator[Any]:
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, (list, tuple, dict)):
            yield from leaves(value)
        else:
            yield value


def map_leaves(function: Callable[[Any], object], value: object) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
