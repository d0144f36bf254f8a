"""This module reads an intercepted call: its operator's name and its arguments."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream

Function = Callable[..., Any]  # What a mode intercepts: a function, a method, a property or an operator.
Keywords = Mapping[str, Any]

_DTYPE_NAMES = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32", "complex64"),
    *("complex128", "bool", "qint8", "quint8", "qint32", "bfloat16", "quint4x2", "quint2x4"),
)
# By the number that a schema gives each type. A torch may lack the quantized ones.
DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name) for number, name in enumerate(_DTYPE_NAMES) if hasattr(torch, name)
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


@functools.lru_cache(maxsize=4096)
def _name_of(func: object) -> str:
    if isinstance(func, _upstream.OpOverload):
        return _upstream.schema_of(func).name
    if isinstance(func, _upstream.OpOverloadPacket):
        return _upstream.qualified_name(func)
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        name = cast(types.MethodWrapperType, func).__self__.__name__  # type: ignore[attr-defined]
    return f"aten::{name}"


def operator_name(func: object) -> str:
    """Return one name for a function, a method, a property and an overload: all four `relu`s are 'aten::relu'."""
    return _name_of(func) if isinstance(func, Hashable) else _name_of.__wrapped__(func)


def packet_of(name: str) -> Any:
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short, None)


class Bound(NamedTuple):
    overload: _upstream.OpOverload
    arguments: list[Any]  # All of them, in the schema's order.


def bind(func: Function, args: Sequence[object], kwargs: Keywords) -> Bound | None:
    """Return the overload that takes this call, if one does."""
    if isinstance(func, _upstream.OpOverload):
        overloads = [func]
    else:
        packet = packet_of(operator_name(func))
        overloads = [getattr(packet, name) for name in packet.overloads()] if packet is not None else []
    for overload in overloads:
        values = _bind_schema(_upstream.schema_of(overload).arguments, args, dict(kwargs))
        if values is not None:
            return Bound(overload, values)
    return None


def ordered_arguments(func: Function, args: Sequence[object], kwargs: Keywords) -> list[Any]:
    """Return the arguments of a call that PyTorch has accepted, in the schema's order."""
    bound = bind(func, args, kwargs)
    if bound is None:
        raise TypeError(f"No overload of {operator_name(func)} takes these arguments")
    return bound.arguments


def _bind_schema(
    parameters: list[torch.Argument], args: Sequence[object], kwargs: dict[str, object]
) -> list[object] | None:
    values = list(args)
    for parameter in parameters[len(args) :]:
        name = "input" if parameter.name == "self" and "input" in kwargs else parameter.name
        if name not in kwargs and not parameter.has_default_value():
            return None
        values.append(kwargs.pop(name, from_number(parameter, parameter.default_value)))
    if kwargs or len(values) != len(parameters):
        return None
    return values if all(map(_accepts, (str(parameter.type) for parameter in parameters), values)) else None


def from_number(parameter: torch.Argument, value: object) -> Any:
    """Decode a dtype, a memory format or a layout, which schemas and TorchScript hold as numbers."""
    if type(value) is not int:
        return value
    kind: Any = parameter.real_type
    while kind.containedTypes():  # Optional, or a list.
        kind = kind.containedTypes()[0]
    if kind.kind() == "ScalarTypeType":
        return DTYPES[value]
    if kind.kind() == "MemoryFormatType":
        return MEMORY_FORMATS[value]
    return torch.strided if kind.kind() == "LayoutType" else value


def _accepts(kind: str, value: object) -> bool:
    """Tell whether a value fits a schema's type, only as strictly as it takes to tell overloads apart."""
    if kind == "Tensor":
        return isinstance(value, Tensor) or value is None
    if kind.startswith("List[") and kind != "List[int]":
        return isinstance(value, (list, tuple)) and all(_accepts(kind[5:-1], item) for item in value)
    return not isinstance(value, Tensor) if kind.startswith("__torch__") else True


def is_in_place(name: str, kwargs: Keywords) -> bool:
    """Tell whether a call is in place. PyTorch spells that with one trailing underscore, or with a flag."""
    return (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))
