"""`len()`, `int()` and `float()` must return a plain number. Where that has stopped a trace, they get stand-ins."""

import linecache
import re
import types
from collections.abc import Sized

import torch
from torch import Tensor

from torch_onnx_q._process._patches import Namespace
from torch_onnx_q._recording._trace import current, is_traced
from torch_onnx_q._stand_in._namespaces import own_functions

_QUESTIONS = ({"isinstance", "int"}, {"isinstance", "SymInt"}, {"is_compiling"}, {"is_exporting"})


def _len(value: Sized) -> int:
    return value.shape[0] if isinstance(value, Tensor) and is_traced(value) and value.dim() else len(value)


class _Like(type):
    """A class of this kind passes for its base."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__mro__[1])

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.__mro__[1])

    def __eq__(cls, other: object) -> bool:
        return other is cls.__mro__[1] or other is cls

    def __hash__(cls) -> int:
        return hash(cls.__mro__[1])

    def __call__(cls, *values: object, **base: int) -> object:
        real, value = cls.__mro__[1], values[0] if len(values) == 1 else None
        if isinstance(value, Tensor) and is_traced(value) and not current().is_constant(value):
            return (value.long() if real is int else value.double()).item()
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            return torch.sym_int(value) if real is int else torch.sym_float(value)
        return real(*values, **base)


class _Int(int, metaclass=_Like):
    pass


class _Float(float, metaclass=_Like):
    pass


def stand_ins_for(frame: types.FrameType) -> Namespace:
    """Return stand-ins for the built-ins that the frame's function names."""
    wanted = {"len": _len, "int": _Int, "float": _Float}
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    for name in set(re.findall(r"\bis (?:not )?(int|float)\b", source)):
        del wanted[name]  # No stand-in can pass that test.
    return {
        name: each for name, each in wanted.items() if name in frame.f_code.co_names and name not in frame.f_globals
    }


def _isinstance(value: object, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(0 if isinstance(value, torch.SymInt) else value, kinds)


def functions_that_ask(model: object) -> list[types.FunctionType]:
    """Return the model's own functions that may ask whether they are traced."""
    functions = own_functions(model.modules() if isinstance(model, torch.nn.Module) else ())
    return [function for function in functions if any(names <= {*function.__code__.co_names} for names in _QUESTIONS)]


def with_sizes_as_ints(model: object) -> list[tuple[Namespace, Namespace]]:
    """Return stand-ins that make `isinstance(size, int)` true in those functions."""
    return [(function.__globals__, {"isinstance": _isinstance}) for function in functions_that_ask(model)]
