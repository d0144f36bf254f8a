"""These functions find the helpers that a method of transformers calls by name, and call it with others."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping

from torch import nn

from torch_onnx_q._tensor_tools._kinds import is_from


def _wrapped_by(function: types.FunctionType) -> types.FunctionType | None:
    """Return what a decorator wraps. That for offloaded weights does not say so itself."""
    return getattr(function, "__wrapped__", None) or inspect.getclosurevars(function).nonlocals.get("forward_func")


@functools.cache
def _names_in(function: types.FunctionType) -> set[str]:
    if (inner := _wrapped_by(function)) is not None:
        return _names_in(inner)
    comprehensions = (each for each in function.__code__.co_consts if isinstance(each, types.CodeType))
    return {name for code in (function.__code__, *comprehensions) for name in code.co_names}


def calls_any(module: nn.Module, helpers: Iterable[str], method: str = "forward") -> bool:
    """Tell whether a module of transformers calls one of these functions in a method of its own."""
    function = getattr(type(module), method, None)
    if not (is_from(type(module), "transformers") and isinstance(function, types.FunctionType)):
        return False
    return not set(helpers).isdisjoint(_names_in(function))


def with_helpers(module: nn.Module, helpers: Mapping[str, object], method: str = "forward") -> Callable[..., object]:
    """Return a copy of a module's method with these among its globals. The library's own stays as it is."""
    return types.MethodType(_copy(getattr(type(module), method), helpers), module)


def _copy(function: types.FunctionType, helpers: Mapping[str, object]) -> types.FunctionType:
    inner, names, cells = _wrapped_by(function), function.__globals__, function.__closure__ or ()
    if inner is None:
        names = names | dict(helpers)
    else:
        cells = tuple(types.CellType(_copy(inner, helpers)) if cell.cell_contents is inner else cell for cell in cells)
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)  # type: ignore[return-value]
