"""These repairs cover pooling."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q import _upstream
from torch_onnx_q._repairs._table import Call, Size, is_static, per_axis, repairs

_KEEPS_WINDOWS = "It keeps the example's windows, or has none for uneven ones"


def _rank(call: Call) -> int:
    return int(_upstream.schema_of(call.operator).name[-2])


def _windows(x: Tensor, axis: int, count: Size) -> tuple[Tensor, Tensor]:
    """Return the positions of each of `count` windows along a negative axis, and which of those lie inside it."""
    size, index = x.shape[axis], torch.arange(count).unsqueeze(1)
    starts, ends = index * size // count, ((index + 1) * size + (count - 1)) // count
    positions = starts + torch.arange((size + count - 1) // count + 1)
    return torch.minimum(positions, ends - 1), positions < ends


def _gather(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return x.index_select(x.dim() + axis, positions.flatten()).unflatten(axis, positions.shape)


def _sizes(call: Call) -> list[tuple[Size, Size]]:
    """Return the input size and the output size of each pooled axis."""
    return list(zip(call.x.shape[-_rank(call) :], per_axis(call.output_size, _rank(call))))


def _has_dynamic_windows(call: Call) -> bool:
    is_global = all(is_static(count) and count == 1 for _, count in _sizes(call))
    return not is_global and (_rank(call) == 3 or not all(is_static(*pair) for pair in _sizes(call)))


@repairs(
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d",
    _KEEPS_WINDOWS,
    _has_dynamic_windows,
)
def _adaptive_average(call: Call) -> Tensor:
    y = call.x
    for axis, (size, count) in enumerate(_sizes(call), -_rank(call)):
        if is_static(count) and count == 1:
            y = y.mean(axis, keepdim=True)
        elif str(size) != str(count):
            positions, inside = _windows(y, axis, count)
            inside = inside.reshape(*inside.shape, *[1] * (-1 - axis))
            y = torch.where(inside, _gather(y, axis, positions), 0).sum(axis) / inside.sum(1)
    return y.clone()


def _has_uneven_windows(call: Call) -> bool:
    return not all(is_static(size, count) and count and size % count == 0 for size, count in _sizes(call))


@repairs("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", _KEEPS_WINDOWS, _has_uneven_windows)
def _adaptive_maximum(call: Call) -> tuple[Tensor, Tensor]:
    y, image = call.x, call.x.shape[-_rank(call) :]
    places = torch.arange(math.prod(image)).reshape(image).expand(y.shape)
    for axis, (_, count) in reversed(list(enumerate(_sizes(call), -_rank(call)))):  # So a tie goes to the first row.
        positions, _ = _windows(y, axis, count)
        values = _gather(y, axis, positions)
        places = _gather(places, axis, positions).gather(axis, values.argmax(axis, keepdim=True)).squeeze(axis)
        y = values.amax(axis)
    return y, places


@repairs("avg_pool2d avg_pool3d", "It drops `divisor_override`", lambda call: call.divisor_override is not None)
def _average_with_divisor(call: Call) -> Tensor:
    rank = _rank(call)
    pads: list[int] = []
    window, stride = per_axis(call.kernel_size, rank), per_axis(call.stride or call.kernel_size, rank)
    for size, length, step, pad in zip(call.x.shape[-rank:], window, stride, per_axis(call.padding, rank)):
        after = pad
        if call.ceil_mode:  # Room for the last window, which must not start in the padding.
            last = torch.sym_min((size + 2 * pad - length + step - 1) // step, (size + pad - 1) // step)
            after = torch.sym_max(last * step + length - size - pad, 0)
        pads = [pad, after, *pads]
    means = getattr(functional, f"avg_pool{rank}d")(functional.pad(call.x, pads), window, stride)
    return means * (math.prod(window) / call.divisor_override)
