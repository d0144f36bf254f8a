"""This module points references to the user's modules at their stand-ins, so that hooks and helpers run those."""

import copy
import functools
import operator
import types
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._text._log import tolerated

_HOLDERS = (types.MethodType, types.FunctionType, functools.partial, list, tuple, dict)


def _unchanged(new: Iterable[object], old: Iterable[object]) -> bool:
    return all(map(operator.is_, new, old))


class Rebinder:
    """Whatever refers to no module stays shared, so that all who write and read it still meet."""

    def __init__(self, twins: Mapping[int, nn.Module]) -> None:
        """Take the stand-ins, keyed by the ids of their originals."""
        self._twins = twins
        self._done: ByIdentity[object] = ByIdentity()

    def __call__(self, value: object) -> Any:
        if isinstance(value, nn.Module):
            return self._twins.get(id(value), value)
        if not (isinstance(value, _HOLDERS) and value):
            return value
        if value not in self._done:
            self._done[value] = value  # It may refer to itself.
            self._done[value] = self._rebind(value)
        return self._done[value]

    def _rebind(self, value: object) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in self._twins:
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if type(value) is functools.partial:
            rebound = functools.partial(self(value.func), *self(value.args), **self(value.keywords))
            vars(rebound).update(vars(value))
            return rebound
        if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
            items = list(map(self, value))
            return value if _unchanged(items, value) else type(value)(items)
        if isinstance(value, dict):
            keys, items = list(map(self, value)), list(map(self, value.values()))
            if not (_unchanged(keys, value) and _unchanged(items, value.values())):
                mapping = copy.copy(value)
                mapping.clear()
                mapping.update(zip(keys, items))
                return mapping
        return value

    def _cell(self, cell: types.CellType) -> types.CellType:
        with tolerated("a closure's variable has no value yet", ValueError):
            is_followed = isinstance(cell.cell_contents, (nn.Module, types.MethodType, types.FunctionType))
            if is_followed and (content := self(cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(content)
        return cell

    def _function(self, function: types.FunctionType) -> Any:
        cells, defaults = tuple(map(self._cell, function.__closure__ or ())), self(function.__defaults__)
        if _unchanged(cells, function.__closure__ or ()) and defaults is function.__defaults__:
            return function
        rebound = types.FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        rebound.__kwdefaults__, rebound.__module__ = function.__kwdefaults__, function.__module__
        vars(rebound).update(vars(function))
        return rebound
