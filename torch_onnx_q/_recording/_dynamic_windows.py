"""These rules record pools on dynamic axes, whose sizes PyTorch's own kernels would turn into the example's numbers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._graph._fx_nodes import same_sizes
from torch_onnx_q._repairs import per_axis

_SETTINGS = {
    "avg": ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"),
    "max": ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"),
}


def _pool(kind: str, rank: int, input: Tensor, *args: int | list[int], **kwargs: int | list[int]) -> object:
    """Turn a window as long as its axis into a reduction. Leave any other that depends on a size to be refused."""
    settings = dict(zip(_SETTINGS[kind], args)) | kwargs
    if settings.pop("return_indices", False) or settings.get("divisor_override") is not None:
        return NotImplemented
    window = per_axis(settings["kernel_size"], rank)
    stride = per_axis(settings["stride"] if settings.get("stride") not in (None, [], ()) else window, rank)
    padding, dilation = (per_axis(settings.get(name, no_op), rank) for name, no_op in (("padding", 0), ("dilation", 1)))
    dynamic_axes = [axis for axis in range(-rank, 0) if not isinstance(window[axis], int)]
    others = (axis for axis in range(-rank, 0) if axis not in dynamic_axes)
    if not all(isinstance(setting[axis], int) for axis in others for setting in (stride, padding, dilation)):
        return NotImplemented
    if not dynamic_axes:
        is_fixing = kind == "max" and rank == 1 and not all(isinstance(size, int) for size in input.shape)
        return _max_pool_in_2d(input, window, stride, padding, dilation, settings) if is_fixing else NotImplemented
    if not all(same_sizes([window[a], padding[a], dilation[a]], [input.shape[a], 0, 1]) for a in dynamic_axes):
        return NotImplemented
    y = (torch.mean if kind == "avg" else torch.amax)(input, dynamic_axes, keepdim=True)
    for axis in dynamic_axes:
        window[axis] = stride[axis] = 1
    if window == stride == [1] * rank and not any(padding):
        return y
    return getattr(functional, f"{kind}_pool{rank}d")(y, **settings | {"kernel_size": window, "stride": stride})


def _max_pool_in_2d(
    x: Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    settings: dict[str, int | list[int]],
) -> Tensor:
    widened = ([1, *window], [1, *stride], [0, *padding], [1, *dilation])
    return torch.max_pool2d(x.unsqueeze(-2), *widened, bool(settings.get("ceil_mode"))).squeeze(-2)


RULES: dict[str, Callable[..., object]] = {
    f"aten::{kind}_pool{rank}d": functools.partial(_pool, kind, rank) for kind in _SETTINGS for rank in (1, 2, 3)
}
