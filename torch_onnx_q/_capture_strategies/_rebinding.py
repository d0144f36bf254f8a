"""Points what a module's attributes refer to at the stand-in, so that hooks and helpers stay within it."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn


def is_container(value: Any) -> bool:
    is_standard = type(value).__module__ in ("builtins", "collections")
    return is_standard and isinstance(value, (dict, list, set, collections.deque))


def refill(container: Any, source: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(source)


class Rebinder:
    def __init__(self, twins: Mapping[int, nn.Module], attributes: Iterable[Any]) -> None:
        """`twins` are by the id of their originals."""
        self._done: dict[int, Any] = dict(twins)
        self._owned = {id(value) for value in attributes}
        self._alive: list[Any] = []  # Keeps ids from being reused.

    def __call__(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)]
        if isinstance(value, types.MethodType) and id(value.__self__) in self._done:
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if type(value) is functools.partial:
            return self._partial(value)
        if type(value) is tuple:
            return tuple(map(self, value))
        return self._container(value) if is_container(value) else value

    def _remember(self, value: Any, rebound: Any) -> None:
        self._alive.append(value)
        self._done[id(value)] = rebound

    def _container(self, value: Any) -> Any:
        self._remember(value, rebound := copy.copy(value))
        if isinstance(value, dict):
            for key, item in value.items():
                rebound[key] = self(item)
        else:
            refill(rebound, map(self, value))
        return rebound

    def _captured(self, value: Any) -> Any:
        """A list that only a hook knows is the user's own log, and stays shared."""
        refers = isinstance(value, (nn.Module, types.MethodType, types.FunctionType))
        return self(value) if refers or (is_container(value) and id(value) in self._owned) else value

    def _partial(self, value: functools.partial[Any]) -> Any:
        keywords = {key: self._captured(item) for key, item in value.keywords.items()}
        rebound = functools.partial(self._captured(value.func), *map(self._captured, value.args), **keywords)
        vars(rebound).update(vars(value))
        return rebound

    def _cell(self, cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            if (content := self._captured(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(content)
        return cell

    def _function(self, function: types.FunctionType) -> Any:
        self._remember(function, function)  # It may refer to itself.
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        new_cells, new_defaults = tuple(map(self._cell, cells)), tuple(map(self._captured, defaults))
        if all(new is old for new, old in zip(new_cells + new_defaults, cells + defaults)):
            return function
        rebound = types.FunctionType(function.__code__, function.__globals__, None, new_defaults, new_cells)
        rebound.__kwdefaults__, rebound.__module__ = function.__kwdefaults__, function.__module__
        vars(rebound).update(vars(function))
        self._remember(function, rebound)
        return rebound
