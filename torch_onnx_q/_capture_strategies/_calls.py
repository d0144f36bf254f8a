"""Reads an intercepted call: its operator's name, its table row and its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies._table import OPERATORS, Operator, When

# By the number that a schema gives each type.
DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    *(torch.bfloat16, torch.quint4x2, torch.quint2x4),
)
MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


@functools.lru_cache(maxsize=4096)
def _name_of(func: Any) -> str:
    if isinstance(func, _upstream.OpOverload):
        return func._schema.name
    if isinstance(func, _upstream.OpOverloadPacket):
        return func._qualified_op_name
    name = getattr(func, "__name__", type(func).__name__)
    return f"aten::{func.__self__.__name__ if name in ('__get__', '__set__') else name}"


def operator_name(func: Any) -> str:
    """One name for a function, a method, a property and an overload: all four `relu`s are 'aten::relu'."""
    try:
        return _name_of(func)
    except TypeError:  # Unhashable.
        return _name_of.__wrapped__(func)


def leaves(values: Any) -> Iterator[Any]:
    """Much cheaper than pytree, which matters on every call of a trace."""
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, (list, tuple, dict)):
            yield from leaves(value)
        else:
            yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if not isinstance(value, (list, tuple)):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def is_tensor_subclass(value: Any) -> bool:
    """A tensor with a representation of its own, as torchao's weights have."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
        and not isinstance(value, _upstream.FakeTensor)
    )


def find_row(name: str, has_quantized: bool, has_subclass: bool) -> Operator | None:
    if has_subclass:
        return OPERATORS.get((name, When.SUBCLASS))
    return OPERATORS.get((name, When.ALWAYS)) or (OPERATORS.get((name, When.QUANTIZED)) if has_quantized else None)


def packet_of(name: str) -> Any:
    namespace, short = name.split("::")
    return getattr(getattr(torch.ops, namespace), short, None)


def bind(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Any]] | None:
    """The overload that takes this call, and all its arguments in order."""
    if isinstance(func, _upstream.OpOverload):
        overloads = [func]
    else:
        packet = packet_of(operator_name(func))
        overloads = [getattr(packet, name) for name in packet.overloads()] if packet is not None else []
    for overload in overloads:
        values = _bind_schema(overload._schema.arguments, args, dict(kwargs))
        if values is not None:
            return overload, values
    return None


def _bind_schema(parameters: list[Any], args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    values = list(args)
    for parameter in parameters[len(args) :]:
        name = "input" if parameter.name == "self" and "input" in kwargs else parameter.name
        if name not in kwargs and not parameter.has_default_value():
            return None
        values.append(kwargs.pop(name, from_number(parameter, parameter.default_value)))
    if kwargs or len(values) != len(parameters):
        return None
    return values if all(map(_accepts, (str(parameter.type) for parameter in parameters), values)) else None


def from_number(parameter: Any, value: Any) -> Any:
    """Schemas and TorchScript hold these three types as numbers."""
    if type(value) is not int:
        return value
    kind = str(parameter.real_type)
    if "ScalarType" in kind:
        return DTYPES[value]
    if "MemoryFormat" in kind:
        return MEMORY_FORMATS[value]
    return torch.strided if "Layout" in kind else value


def _accepts(kind: str, value: Any) -> bool:
    """Only as strict as it takes to tell overloads apart."""
    if kind == "Tensor":
        return isinstance(value, Tensor) or value is None
    if kind.startswith("List[") and kind != "List[int]":
        return isinstance(value, (list, tuple)) and all(_accepts(kind[5:-1], item) for item in value)
    return not isinstance(value, Tensor) if kind.startswith("__torch__") else True


def is_in_place(name: str, ordered: list[Any], kwargs: dict[str, Any]) -> bool:
    if name == "quantized::relu6":  # `quantized::leaky_relu` has the flag too, and ignores it.
        return bool(ordered[1])
    return (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def is_float_input(value: Any) -> bool:
    """Whether an argument of a dynamic layer is an activation or a state, and not a quantized weight or a bias."""
    return isinstance(value, Tensor) and not is_tensor_subclass(value) and value.is_floating_point() and value.dim() > 1
