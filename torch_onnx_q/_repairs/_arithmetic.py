"""These repairs cover pointwise operators, ranges and reductions."""

import math
import operator

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_onnx_q import _upstream
from torch_onnx_q._repairs._table import Call, Size, always, is_empty, is_static, repairs, size_as_tensor

aten = torch.ops.aten


@repairs("atan2 arctan2", "It takes the wrong side of zero", always)
def _atan2(call: Call) -> Tensor:
    dtype = torch.result_type(call.x, call.other)
    y, x = (part.to(dtype if dtype.is_floating_point else torch.float32) for part in (call.x, call.other))
    is_below, is_left = ((part < 0) | (1 / part < 0) for part in (y, x))  # The reciprocal shows the sign of a zero.
    angle = torch.where(y == 0, 0, torch.atan((y / x).abs()))
    angle = torch.where(x.isinf() & y.isinf(), math.pi / 4, angle)
    angle = torch.where(is_left, math.pi - angle, angle)
    return torch.where(is_below, -angle, angle)


def _density_over_tail(depth: Tensor) -> Tensor:
    """Compute Laplace's continued fraction for the normal distribution, which is exact enough from a depth of 2."""
    fraction = depth
    for term in range(24, 0, -1):
        fraction = depth + term / fraction
    return fraction


@repairs("special_erfcx erfc special_erfc", "Its upper tail underflows, or is NaN", always)
def _erfc(call: Call) -> Tensor:
    x = call.x if call.x.is_floating_point() else call.x.float()
    tail, near = math.sqrt(2 / math.pi) / _density_over_tail(x.clamp(min=1.5) * math.sqrt(2)), 1 - torch.erf(x)
    if call.operator is aten.special_erfcx.default:
        return torch.where(x > 1.5, tail, near * (x * x).exp())
    return torch.where(x > 1.5, tail * (-x * x).exp(), near)


@repairs("logit special_logit", "It clamps another way", lambda call: call.eps is not None and call.eps > 0.5)
def _logit(call: Call) -> Tensor:
    x = call.x if call.x.is_floating_point() else call.x.float()
    clamped = torch.where(x < call.eps, call.eps, torch.where(x > 1 - call.eps, 1 - call.eps, x))
    return (clamped / (1 - clamped)).log()


@repairs("special_log_ndtr", "Its lower tail underflows", always)
def _log_ndtr(call: Call) -> Tensor:
    x = call.x if call.x.is_floating_point() else call.x.float()
    depth = (-x).clamp(min=2)
    tail = -depth * depth / 2 - math.log(2 * math.pi) / 2 - _density_over_tail(depth).log()
    return torch.where(x < -2, tail, torch.log((1 + torch.erf(x / math.sqrt(2))) / 2))


@repairs("logcumsumexp _logcumsumexp", "It underflows far below the largest value", lambda call: call.x.dim() > 0)
def _running_log_sum(call: Call) -> Tensor:
    """Compute the running sum in rounds, each of which doubles the span that a position has summed."""
    y = call.x.transpose(call.dim, -1)
    length = y.shape[-1]
    places = torch.arange(length)
    for power in range((length - 1).bit_length() if is_static(length) else 31):
        earlier = y.index_select(-1, (places - 2**power).clamp(min=0))
        larger = torch.maximum(y, earlier)
        total = torch.where(larger.isinf(), larger, larger + (-(y - earlier).abs()).exp().log1p())
        y = torch.where(places >= 2**power, total, y)
    return y.transpose(call.dim, -1).clone()


def _mixes_types(call: Call) -> bool:
    operands = [value for value in (call.x, call.other) if isinstance(value, Tensor)]
    return any(operand.dtype != call.result.dtype for operand in operands) or len(operands) < 2


def _compares_types(call: Call) -> bool:
    return not isinstance(call.other, Tensor) or call.other.dtype != call.x.dtype


_UNPROMOTED = "PyTorch's type promotion does not know this name"
for _alias, _name in (("divide", "div"), ("true_divide", "div"), ("multiply", "mul"), ("subtract", "sub")):
    repairs(_alias, _UNPROMOTED, _mixes_types)(operator.methodcaller("again", getattr(aten, _name)))
for _alias, _name in (
    ("greater", "gt"),
    ("greater_equal", "ge"),
    ("less", "lt"),
    ("less_equal", "le"),
    ("not_equal", "ne"),
):
    repairs(_alias, _UNPROMOTED, _compares_types)(operator.methodcaller("again", getattr(aten, _name)))


@repairs("add sub", "PyTorch's type promotion takes `alpha` by name only", lambda call: len(call.node.args) > 2)
def _with_alpha(call: Call) -> Tensor:
    term = call.other * call.alpha
    return call.x + term if _upstream.schema_of(call.operator).name == "aten::add" else call.x - term


@repairs(
    "clamp clip",
    "PyTorch's type promotion fails on one whole and one fractional bound",
    lambda call: {type(call.min), type(call.max)} == {int, float},
)
def _with_float_bounds(call: Call) -> Tensor:
    return call.again(min=float(call.min), max=float(call.max))


def _is_rounded(call: Call) -> bool:
    """Tell whether float32 does not hold the numbers of a range. Range then adds up the error of each step."""
    bounds = (getattr(call, "start", 0), call.end, getattr(call, "step", 1))
    if not all(isinstance(bound, (int, float)) for bound in bounds) or not call.result.is_floating_point():
        return False
    start, end, step = (float(np.float32(bound)) for bound in bounds)
    is_exact = bounds[0] * 1024 % 1 == bounds[2] * 1024 % 1 == 0
    return not is_exact or max(math.ceil((end - start) / step), 0) != call.result.shape[0]


@repairs("arange", "In float32 it has another length, or other last bits", _is_rounded)
def _arange(call: Call) -> Tensor:
    """Store PyTorch's own numbers. They are often the bounds of buckets, where a last bit decides."""
    with _upstream.disable_dispatch_modes():
        values = call.again().tolist()
    return torch.tensor(values, dtype=call.dtype or torch.float32)


def _lacks_axes(call: Call) -> bool:
    return not call.dim and call.x.dim() > 0 and (call.keepdim or "norm" not in _upstream.schema_of(call.operator).name)


@repairs("amax amin linalg_vector_norm", "It needs its axes spelled out", _lacks_axes)
def _over_all_axes(call: Call) -> Tensor:
    return call.again(dim=list(range(call.x.dim())))


def _averaged_sizes(call: Call) -> list[Size]:
    return [call.x.shape[axis] for axis in getattr(call, "dim", None) or range(call.x.dim())] if call.x.dim() else []


def _may_average_nothing(call: Call) -> bool:
    return is_empty(call.x) or has_free_unbacked_symbols(_averaged_sizes(call))


@repairs("mean", "The mean of nothing is 0, and not NaN", _may_average_nothing)
def _mean(call: Call) -> Tensor:
    total = call.x.sum(getattr(call, "dim", None), getattr(call, "keepdim", False), dtype=call.dtype)
    return total / size_as_tensor(math.prod(_averaged_sizes(call)), total.dtype)


@repairs("scatter_reduce", "It keeps the last value", lambda call: call.reduce == "mean")
def _scattered_mean(call: Call) -> Tensor:
    total = call.again(reduce="sum")
    count = torch.full_like(call.x, int(call.include_self)).scatter_add(call.dim, call.index, torch.ones_like(call.src))
    return total / count.clamp(min=1) if total.is_floating_point() else total // count.clamp(min=1)


@repairs("all any", "It takes no axes for all of them", lambda call: getattr(call, "dim", None) in ([], ()))
def _over_no_axes(call: Call) -> Tensor:
    return call.x != 0
