"""These repairs cover calls on integers and booleans."""

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._repairs._table import Call, repairs, size_as_tensor

_NO_KERNEL = "ONNX Runtime has no kernel for this integer or boolean type"
_NARROW = (torch.uint8, torch.int8, torch.int16)
_NEVER_UNIQUE = (torch.bool, torch.uint8, torch.int16, torch.int32)


@repairs("__rshift__ __lshift__", "It has none under this name", lambda call: isinstance(call.other, Tensor))
def _shift(call: Call) -> Tensor:
    dtype = torch.promote_types(call.x.dtype, call.other.dtype) if call.other.dim() else call.x.dtype
    shift = torch.bitwise_right_shift if "rshift" in call.operator.name() else torch.bitwise_left_shift
    return shift(call.x.to(dtype), call.other.to(dtype))


@repairs(
    "__rshift__ __lshift__ bitwise_right_shift bitwise_left_shift",
    "It takes uint8 for int8",
    lambda call: call.result.dtype == torch.uint8 and isinstance(call.x, Tensor),
)
def _shift_of_bytes(call: Call) -> Tensor:
    other = call.other.int() if isinstance(call.other, Tensor) else call.other
    return (call.again(x=call.x.int(), other=other) & 255).to(torch.uint8)


def _is_on_integers(call: Call) -> bool:
    return not (call.x.is_floating_point() or call.x.is_complex())


@repairs("addmm", _NO_KERNEL, _is_on_integers)
def _addmm(call: Call) -> Tensor:
    return call.x * call.beta + call.mat1 @ call.mat2 * call.alpha


@repairs("linear", _NO_KERNEL, _is_on_integers)
def _linear(call: Call) -> Tensor:
    y = call.x @ call.weight.t()
    return y if call.bias is None else y + call.bias


@repairs("relu", _NO_KERNEL, lambda call: call.x.dtype in (torch.int16, torch.int64))
def _relu(call: Call) -> Tensor:
    return call.x * (call.x > 0)


@repairs("pixel_shuffle", _NO_KERNEL, lambda call: _is_on_integers(call) and call.x.dtype != torch.uint8)
def _pixel_shuffle(call: Call) -> Tensor:
    *batch, channels, height, width = call.x.shape
    factor = call.upscale_factor
    pieces = call.x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    pixels = pieces.movedim((-4, -3), (-3, -1))
    return pixels.reshape(*batch, channels // factor**2, height * factor, width * factor)


def _first_tensor(call: Call) -> Tensor:
    return next(leaf for leaf in _upstream.pytree.tree_leaves(call.given) if isinstance(leaf, Tensor))


@repairs("tril triu einsum pow", _NO_KERNEL, lambda call: _first_tensor(call).dtype == call.result.dtype in _NARROW)
@repairs("_unique _unique2 unique_dim", _NO_KERNEL, lambda call: call.x.dtype in _NEVER_UNIQUE)
@repairs("scatter_reduce", _NO_KERNEL, lambda call: call.x.dtype == torch.bool and call.reduce in ("amax", "amin"))
def _in_int64(call: Call) -> Tensor | tuple[Tensor, ...]:
    pytree, dtype = _upstream.pytree, _first_tensor(call).dtype
    first, *others = pytree.tree_leaves(call.again(**pytree.tree_map_only(Tensor, Tensor.long, call.given)))
    return (first.to(dtype), *others) if others else first.to(dtype)


def _choice(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    first, second = (value.bool() if isinstance(value, Tensor) else bool(value) for value in (chosen, other))
    return (condition & first) | (~condition & second)


@repairs("where", _NO_KERNEL, lambda call: hasattr(call, "other") and call.result.dtype == torch.bool)
def _where(call: Call) -> Tensor:
    return _choice(call.condition, call.self, call.other)


@repairs("masked_fill", _NO_KERNEL, lambda call: call.x.dtype == torch.bool)
def _masked_fill(call: Call) -> Tensor:
    return _choice(call.mask, call.value, call.x)


@repairs("remainder", "It takes no size as its divisor", lambda call: isinstance(call.given.get("other"), torch.SymInt))
def _remainder_by_a_size(call: Call) -> Tensor:
    return torch.remainder(call.x, size_as_tensor(call.other, torch.int64)).to(torch.result_type(call.x, 1))
