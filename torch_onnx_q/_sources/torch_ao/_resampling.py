"""These rows record pools and resizing of quantized tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._calls._operators import Function, ordered_arguments
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import same_sizes
from torch_onnx_q._recording._kernel_samples import matches_kernel
from torch_onnx_q._recording._table import Trait
from torch_onnx_q._recording._trace import current
from torch_onnx_q._recording._values import dequantize, params, quantize, tag
from torch_onnx_q._sources.torch_ao._aten import KEEPS, same_qparams
from torch_onnx_q._sources.torch_ao._table import on_quantized
from torch_onnx_q._tensor_tools._nesting import leaves

pool = functools.partial(on_quantized, traits=Trait.POOLS)


def _refuse_if_scrambled(func: Function, x: Tensor, *args: object, **kwargs: object) -> None:
    """Refuse a kernel that enlarges a 1x1 image, which fits both layouts, in one layout and labels it the other."""
    is_pixel = x.dim() == 4 and same_sizes(x.shape[2:], [1, 1]) and not params(x).channels_last
    if is_pixel and params(x).is_static and matches_kernel(func, func, (x, *args), kwargs) is None:
        raise Unsupported("PyTorch's kernel scrambles the channels of a pooled 1x1 image. Dequantize it first.")


@pool("max_pool2d max_pool3d", "MaxPool on the codes")
def _max_pool(func: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    _refuse_if_scrambled(func, input, *args, **kwargs)
    return same_qparams(func, input, *args, qnnpack=True, **kwargs)


@pool("max_pool1d", "MaxPool on the codes", in_2d=torch.ops.aten.max_pool2d.default)
@pool("avg_pool1d", f"QDQ, {KEEPS}", in_2d=torch.ops.aten.avg_pool2d.default)
def _pool_1d(func: Function, *args: object, in_2d: Function, **kwargs: object) -> Tensor:
    """Record it as a 2-D pool of height 1, because tracing the 1-D one fixes the length."""
    kwargs.pop("return_indices", None)
    x, *settings = ordered_arguments(func, args, {key: value for key, value in kwargs.items() if value is not None})
    settings[1] = settings[1] or settings[0]
    unit = (1, 1, 0, 1)  # Window, stride, padding and dilation along the new axis.
    widened = [s if isinstance(s, bool) else [unit[n], *leaves([s])] for n, s in enumerate(settings)]
    image = tag(x.unsqueeze(-2), params(x).derived())
    if in_2d is torch.ops.aten.avg_pool2d.default:
        pooled = _average_pool(in_2d, image, *widened)
    else:
        pooled = same_qparams(in_2d, image, *widened, qnnpack=True)
    return tag(pooled.squeeze(-2), params(pooled))


@pool("avg_pool2d", f"QDQ, {KEEPS}")
def _average_pool(func: Function, *args: object, **kwargs: object) -> Tensor:
    x, *window, ceil_mode, count_padding, divisor = ordered_arguments(func, args, kwargs)
    if torch.backends.quantized.engine != "qnnpack":
        _refuse_if_scrambled(func, x, *window, ceil_mode, count_padding, divisor)
    if torch.backends.quantized.engine == "qnnpack" and x.dtype == torch.uint8 and not ceil_mode:
        if divisor is not None or (not count_padding and any(leaves([window[2]]))):
            current().warn("qnnpack's avg_pool2d ignores count_include_pad and divisor_override. The file does too.")
        count_padding, divisor = True, None
    if divisor is None:
        return same_qparams(functional.avg_pool2d, x, *window, ceil_mode, count_padding)
    if ceil_mode:
        raise Unsupported("divisor_override with ceil_mode has no ONNX form. Drop one of the two.")
    area = int(np.prod(np.broadcast_to(window[0], 2)))
    return quantize(functional.avg_pool2d(dequantize(x), *window) * (area / divisor), params(x))


@pool("adaptive_avg_pool1d", f"QDQ, {KEEPS}", rank=1)
@pool("adaptive_avg_pool2d _adaptive_avg_pool2d", f"QDQ, {KEEPS}", rank=2)
@pool("adaptive_avg_pool3d _adaptive_avg_pool3d", f"QDQ, {KEEPS}", rank=3)
def _adaptive_pool(func: Function, input: Tensor, output_size: int | Sequence[int | None], *, rank: int) -> Tensor:
    _refuse_if_scrambled(func, input, output_size)
    given = list(output_size) if isinstance(output_size, Sequence) else [output_size]
    sizes = input.shape[-rank:]
    wanted = [size if count is None else count for size, count in zip(sizes, given * (rank // len(given)))]
    y = dequantize(input)
    if all(isinstance(count, int) and count == 1 for count in wanted):
        y = y.mean(list(range(-rank, 0)), keepdim=True)
    elif all(isinstance(size * count, int) and size % count == 0 for size, count in zip(sizes, wanted)):
        y = getattr(functional, f"avg_pool{rank}d")(y, [size // count for size, count in zip(sizes, wanted)])
    else:  # Windows of uneven length, as differences of a running total along each axis.
        for axis, size, count in zip(range(-rank, 0), sizes, wanted):
            index = torch.arange(count)
            starts, ends = index * size // count, ((index + 1) * size + count - 1) // count
            totals = functional.pad(y.cumsum(axis), [0, 0] * (-1 - axis) + [1, 0])
            sums = totals.index_select(axis, ends) - totals.index_select(axis, starts)
            y = sums / (ends - starts).reshape(-1, *[1] * (-1 - axis))
    return quantize(
        y, params(input).derived(channels_last=params(input).channels_last and not same_sizes(wanted, [1, 1]))
    )


@on_quantized("interpolate", f"Resize, {KEEPS}", traits=Trait.TRUNCATES)
@on_quantized("__interpolate", f"Resize, {KEEPS}")
def _interpolate(func: Function, input: Tensor, *args: object, **kwargs: object) -> Tensor:
    names = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    settings: dict[str, Any] = dict(zip(names, args)) | kwargs
    _refuse_if_scrambled(functional.interpolate, input, **settings)
    resized = functional.interpolate(dequantize(input), **settings)
    if settings.get("mode") == "area":
        adaptive = getattr(functional, f"adaptive_avg_pool{input.dim() - 2}d")
        return _adaptive_pool(adaptive, input, list(resized.shape[2:]), rank=input.dim() - 2)
    if settings.get("mode", "nearest") not in ("nearest", "nearest-exact"):
        has_factor = np.any(np.not_equal(settings.get("scale_factor") or 1, 1))
        if has_factor and not settings.get("recompute_scale_factor") and same_sizes(resized.shape, input.shape):
            raise Unsupported("Its factor changes no size, and PyTorch then resamples some layouts only. Remove it.")
        return quantize(resized, params(input))
    factors = None if settings.get("recompute_scale_factor") else settings.get("scale_factor")
    return _nearest(input, resized, factors, settings.get("mode") == "nearest-exact")


@on_quantized("upsample_nearest2d upsample_nearest3d", f"Resize, {KEEPS}")
@on_quantized("_upsample_nearest_exact2d _upsample_nearest_exact3d", f"Resize, {KEEPS}", centred=True)
def _upsample(
    func: Function,
    x: Tensor,
    size: Sequence[int] | None,
    *factors: float | Sequence[float] | None,
    centred: bool = False,
) -> Tensor:
    _refuse_if_scrambled(func, x, size, *factors)
    given = [factor for factor in leaves(factors) if factor is not None]
    return _nearest(x, func(dequantize(x), size, *factors), given or None, centred)


def _nearest(x: Tensor, resized: Tensor, factors: float | Sequence[float] | None, centred: bool) -> Tensor:
    """Resize to the nearest pixel. Whole factors use Resize, and others need PyTorch's float32 index arithmetic."""
    axes = range(2, x.dim())
    per_axis = [None] * len(axes) if factors is None else np.broadcast_to(factors, len(axes)).tolist()
    ratios = [resized.shape[axis] / x.shape[axis] if f is None else f for axis, f in zip(axes, per_axis)]
    if not centred and all(isinstance(ratio, (int, float)) and ratio in (1, 2, 3, 4, 8) for ratio in ratios):
        return quantize(resized, params(x))
    codes = x
    sizes = [[torch.scalar_tensor(tensor.shape[axis], dtype=torch.float32) for tensor in (x, resized)] for axis in axes]
    unchanged = torch.stack([before == after for before, after in sizes]).all()  # Then PyTorch copies.
    for axis, factor, (before, after) in zip(axes, per_axis, sizes):
        step = before / after if factor is None else torch.where(unchanged, 1.0, 1 / factor)
        source = ((torch.arange(resized.shape[axis]).float() + 0.5 * centred) * step).floor().long()
        codes = codes.index_select(axis, source.clamp(max=x.shape[axis] - 1))
    return tag(codes, params(x).derived())
