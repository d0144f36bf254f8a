"""These tables run TorchScript's operators on numbers, strings, lists and dicts, and let symbolic sizes through."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._calls._operators import DTYPE_NUMBERS, DTYPES
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS
from torch_onnx_q._recording._trace import decided, is_traced, untraced
from torch_onnx_q._recording._values import scalar_tensor
from torch_onnx_q._tensor_tools._nesting import leaves
from torch_onnx_q._torchscript import _fast_paths

UNINITIALIZED = object()  # What one side of a branch gives for the values of a side that returned early.


@dataclasses.dataclass(frozen=True)
class Number:
    """A `Number` is a size that a trace wrapped in a tensor. Keeping it a number keeps shapes symbolic."""

    value: Any


def as_tensors(value: object) -> Any:
    return scalar_tensor(value.value) if isinstance(value, Number) else value


def _number(value: object) -> Any:
    if isinstance(value, Number):
        return value.value
    return value.item() if isinstance(value, Tensor) else value


def _bool(value: object) -> object:
    flag = _number(value.bool() if isinstance(value, Tensor) else value)
    return flag if isinstance(flag, (bool, torch.SymBool)) else flag != 0


def _int(value: object) -> Any:
    value = _number(value.long() if isinstance(value, Tensor) else value)
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else torch.sym_int(value)


def _divide(a: int, b: int, rounding: str | None = None) -> Any:
    if rounding is None:
        return a / b
    if rounding == "floor":
        return a // b
    if not all(isinstance(value, (int, torch.SymInt)) for value in (a, b)):
        return torch.sym_float(math.trunc(a / b))
    return _truncating_quotient(a, b)


def _truncating_quotient(a: int, b: int) -> float:
    """Divide towards zero without asking for a sign, which would keep the example's."""
    if decided(b < 0):
        return -_truncating_quotient(a, -b)
    if not decided(b >= 0):
        return torch.div(scalar_tensor(a), scalar_tensor(b), rounding_mode="trunc").item()
    return a // b if decided(a >= 0) else torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pick, values[0] if len(values) == 1 else values)


def _in_place(method: str) -> Callable[..., Any]:
    def change(container: object, *arguments: object) -> Any:
        getattr(container, method)(*arguments)
        return container

    return change


def _sort(items: list[object], reverse: bool) -> None:
    if not all(isinstance(leaf, (int, float, str, *SYMBOLS)) for leaf in leaves(items)):
        raise Unsupported("It sorts a list of tensors or objects. Stack them, and use torch.sort.")
    items.sort(reverse=reverse)


def _range_length(start: int, stop: int, step: int) -> Any:
    return torch.sym_max((stop - start + step - (1 if step > 0 else -1)) // step, 0)


def _tensor(data: object, dtype: int | None = None, *placement: object) -> Tensor:
    tensor = scalar_tensor(data) if isinstance(data, SYMBOLS) else torch.tensor(data)
    return tensor if dtype is None else tensor.to(DTYPES[dtype])


def _through_a_tensor(name: str) -> Callable[[Any], Any]:
    """Return a math function that takes symbolic numbers too. TorchScript's own would take the example's value."""

    def compute(value: object) -> Any:
        if not isinstance(value, SYMBOLS):
            return getattr(torch.ops.aten, name)(value)
        return getattr(torch, name)(scalar_tensor(value).float()).item()

    return compute


_MATH = ("exp", "expm1", "log10", "log1p", "sin", "cos", "tan", "atan", "tanh", "erf", "round")
_LOG = _through_a_tensor("log")

# For calls in which no argument is itself a tensor.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "aten::sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "aten::rsub": lambda a, b, alpha=1: b - a * alpha,
    "aten::div": _divide,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": lambda value: torch.sym_float(value) ** 0.5,
    **{f"aten::{name}": _through_a_tensor(name) for name in _MATH},
    "aten::log": lambda value, *base: _LOG(value) / _LOG(*base) if base else _LOG(value),
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": torch.sym_not,
    "prim::abs": abs,
    "prim::max": _extreme(torch.sym_max),
    "prim::min": _extreme(torch.sym_min),
    **{f"aten::{name}": getattr(operator, name) for name in ("mul", "neg", "pow", "floordiv")},
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten::__range_length": _range_length,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::slice": lambda items, start, stop, step: items[start:stop:step],
    "aten::sum": sum,
    "aten::add_": operator.iadd,
    "aten::list": list,
    "aten::copy": lambda container: container.copy(),
    "aten::dict": dict,
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::tensor": _tensor,
    "aten::as_tensor": _tensor,
}

# For calls on a list. These change that very list.
ON_LISTS: dict[str, Callable[..., object]] = {"aten::add_": operator.iadd, "aten::mul_": operator.imul}

# For calls on a list, whose items they compare.
COMPARE_ITEMS: dict[str, Callable[..., object]] = {
    "aten::sort": _sort,
    "aten::remove": list.remove,
    "aten::__contains__": operator.contains,
}

# For any arguments.
ALWAYS: dict[str, Callable[..., Any]] = {
    "aten::Int": _int,
    "aten::IntImplicit": _int,
    "aten::Float": lambda value: float(value) if isinstance(value, str) else torch.sym_float(_number(value)),
    "aten::FloatImplicit": lambda value: torch.sym_float(_number(value)),
    "aten::Bool": _bool,
    "aten::ScalarImplicit": _number,
    "aten::item": _number,
    "prim::NumToTensor": Number,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__contains__": operator.contains,
    "aten::__getitem__": operator.getitem,
    "prim::TupleIndex": operator.getitem,
    "aten::Delete": operator.delitem,
    "aten::get": lambda mapping, key, default=None: mapping.get(key, default),
    "aten::pop": lambda container, *key: container.pop(*key),
    "aten::setdefault": lambda mapping, key, default: mapping.setdefault(key, default),
    "aten::_set_item": _in_place("__setitem__"),
    **{f"aten::{name}": _in_place(name) for name in ("append", "extend", "insert", "reverse", "clear", "update")},
    "aten::len": lambda value: value.shape[0] if isinstance(value, Tensor) else len(value),
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.size(dim),
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::is_contiguous": lambda x, *order: x.is_contiguous(),
    "aten::is_floating_point": lambda x: x.is_floating_point(),
    "aten::format": lambda template, *values: template.format(*("?" if is_traced(v) else v for v in values)),
    "aten::str": lambda value: "?" if is_traced(value) else str(value),
    "aten::_nested_tensor_from_mask_left_aligned": lambda *values: True,  # See `_padded_rows`.
    "aten::_native_multi_head_attention": _fast_paths.multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": _fast_paths.encoder_layer,
    "aten::is_autocast_enabled": lambda *device: False,
    "aten::is_autocast_cpu_enabled": lambda: False,
    "aten::has_torch_function": lambda *values: False,
    "aten::__interpolate": torch.nn.functional.interpolate,
    "aten::_convolution": lambda *arguments: torch.ops.aten.convolution(*arguments[:9]),
    "prim::shape": lambda x: list(x.shape),
    "prim::dtype": lambda x: DTYPE_NUMBERS[x.dtype],
    "prim::layout": lambda x: 0,
    "prim::type": lambda device: device.type,
    "prim::tolist": lambda x, *types: x.tolist(),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    "prim::Uninitialized": lambda: UNINITIALIZED,
    **{
        f"prim::{name}": operator.attrgetter(name)
        for name in ("device", "data", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_quantized")
    },
    **dict.fromkeys(("prim::unchecked_cast", "aten::_unwrap_optional", "prim::unchecked_unwrap_optional"), lambda x: x),
    **dict.fromkeys(
        ("aten::warn", "prim::Print", "aten::set_grad_enabled", "prim::Enter", "prim::Exit"), lambda *values: None
    ),
}


def on_wrapped_numbers(kind: str, values: list[Any]) -> Any:
    """Do the arithmetic on sizes that a trace recorded on tensors. Return None if this is not such a call."""
    if not any(isinstance(value, Number) for value in values):
        return None
    if kind in ("aten::detach", "aten::clone", "aten::contiguous"):
        return values[0]
    if kind == "aten::to":
        dtype = next((DTYPES[value] for value in values[1:] if type(value) is int), None)
        convert = torch.sym_float if dtype is not None and dtype.is_floating_point else _int
        return Number(convert(values[0].value)) if dtype in (torch.int64, torch.float32, torch.float64) else None
    function = ON_NUMBERS.get(kind) or ON_NUMBERS.get(kind.removesuffix("_"))
    tensors = [value for value in values if isinstance(value, Tensor)]
    if function is None or any(is_traced(tensor) or tensor.dim() for tensor in tensors):
        return None
    with untraced():
        numbers = [_number(value) for value in values]
    return Number((ON_NUMBERS["aten::add"] if kind == "aten::add_" else function)(*numbers))
