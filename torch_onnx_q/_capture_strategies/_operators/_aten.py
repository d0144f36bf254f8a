"""aten operators on quantized tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._capture_strategies import _float_twin
from torch_onnx_q._capture_strategies._calls import bind, leaves, map_leaves, operator_name
from torch_onnx_q._capture_strategies._operators._arithmetic import on_grid
from torch_onnx_q._capture_strategies._table import Check, on_quantized
from torch_onnx_q._capture_strategies._trace import current
from torch_onnx_q._capture_strategies._values import Params, dequantize, number, params, params_of, quantize, tag
from torch_onnx_q._errors import Unsupported

unchecked = functools.partial(on_quantized, check=Check.NOTHING)
_MOVES = "The same operator on the codes"


def _first(args: Any, kwargs: Any) -> Tensor:
    return next(value for value in leaves((args, kwargs)) if params_of(value))


def check_against_qnnpack(func: Any, twin: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Several qnnpack kernels scramble channels-last tensors or mishandle their settings."""
    if torch.backends.quantized.engine == "qnnpack" and _float_twin.matches_kernel(func, twin, args, kwargs) is None:
        raise Unsupported(
            "The qnnpack kernel returns wrong values for this call. Call contiguous() before it, use ReLU "
            "for ReLU6, or quantize under another engine."
        )


@unchecked("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze", _MOVES, folds=True)
@unchecked("permute transpose t T mT movedim moveaxis swapaxes swapdims rot90 flip fliplr flipud", _MOVES, folds=True)
@unchecked("__getitem__ select slice narrow index index_select diagonal unfold", _MOVES, folds=True)
@unchecked("chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split unbind __iter__", _MOVES)
@unchecked("expand expand_as broadcast_to repeat tile repeat_interleave", _MOVES)
@unchecked("channel_shuffle pixel_shuffle pixel_unshuffle squeeze_ unsqueeze_ transpose_ t_", _MOVES)
@unchecked("contiguous clone detach alias data cpu to type_as empty_like", "Nothing")
def _move(func: Any, *args: Any, **kwargs: Any) -> Any:
    x = _first(args, kwargs)
    parameters, name = params(x), operator_name(func).removeprefix("aten::")
    if name in ("to", "type_as", "cpu"):
        return x
    if name == "empty_like":
        return tag(torch.zeros_like(x), parameters.but())
    func = {"view": lambda x, *shape, size=None: x.reshape(*shape or [size]), "view_as": Tensor.reshape_as}.get(
        name, func
    )
    if name == "channel_shuffle":
        func = _channel_shuffle
    if name in ("pixel_shuffle", "pixel_unshuffle", "diagonal"):  # Their translations take floats only.
        return quantize(func(*map(dequantize, args), **kwargs), parameters)
    result = func(*args, **kwargs)
    result = list(result) if name == "__iter__" else result
    if parameters.axis is None or name in ("contiguous", "clone", "detach", "alias", "data"):
        kept = parameters.but(channels_last=parameters.channels_last and name in ("detach", "alias"))
        tagged = map_leaves(lambda codes: tag(codes, kept), result)
    else:
        tagged = _move_channels(func, args, kwargs, result)
    return iter(tagged) if name == "__iter__" else tagged


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _move_channels(func: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Per-channel parameters go wherever their codes go."""
    x, parameters = args[0], params(args[0])

    def moved(parameter: Any) -> list[Any]:
        if not isinstance(parameter, Tensor):
            return [parameter] * len(list(leaves([result])))
        return list(leaves([func(parameter.expand(x.shape), *args[1:], **kwargs)]))

    for codes, scale, zero_point in zip(leaves([result]), moved(parameters.scale), moved(parameters.zero_point)):
        tag(codes, parameters.but(scale=scale, zero_point=zero_point))
    return result


@unchecked("dropout dropout_ dropout1d dropout2d dropout3d feature_dropout alpha_dropout", "Nothing")
def _dropout(func: Any, input: Tensor, p: float = 0.5, train: bool = True, **flags: Any) -> Tensor:
    if p and flags.get("training", train):
        raise Unsupported("It is in training mode, where it drops values at random. Call model.eval().")
    return input


@on_quantized("cat concat concatenate stack hstack vstack dstack", "Concat of codes, with the first input's parameters")
def _join(func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
    grid = params(tensors[0]).but()
    return tag(func([on_grid(tensor, grid) for tensor in tensors], *args, **kwargs), grid)


_KEEPS = "with the input's parameters"


@on_quantized("relu relu_ relu6 relu6_ hardtanh hardtanh_ clamp clip", "Clip on the codes", qnnpack=True)
@on_quantized("max_pool1d max_pool2d max_pool3d", "MaxPool on the codes", qnnpack=True)
@on_quantized("leaky_relu leaky_relu_ gelu gelu_ threshold _threshold mean std", f"QDQ, {_KEEPS}")
@on_quantized("avg_pool1d avg_pool3d", f"QDQ, {_KEEPS}")
@on_quantized("upsample_bilinear2d grid_sample grid_sampler grid_sampler_2d", f"QDQ, {_KEEPS}")
@on_quantized("max min sort topk masked_fill masked_fill_ fill_", f"QDQ, {_KEEPS}")
@unchecked("eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ equal argsort", "On dequantized values")
def _same_grid(func: Any, *args: Any, qnnpack: bool = False, **kwargs: Any) -> Any:
    if "out" in kwargs:
        raise Unsupported("It writes to an `out` tensor. Use the overload that returns its result.")
    if qnnpack:
        check_against_qnnpack(func, func, args, kwargs)
    grid = params(_first(args, kwargs))
    float_args, float_kwargs = map_leaves(dequantize, (args, kwargs))
    result = func(*float_args, **float_kwargs)
    return map_leaves(lambda y: quantize(y, grid) if isinstance(y, Tensor) and y.is_floating_point() else y, result)


@on_quantized("avg_pool2d", f"QDQ, {_KEEPS}")
def _average_pool(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    x, *window, ceil_mode, count_padding, divisor = bind(func, args, kwargs)[1]  # type: ignore[index]
    if torch.backends.quantized.engine == "qnnpack" and x.dtype == torch.uint8 and not ceil_mode:
        if divisor is not None or (not count_padding and np.any(window[2])):
            current().warn("qnnpack's avg_pool2d ignores count_include_pad and divisor_override. The file does too.")
        count_padding, divisor = True, None
    if divisor is None:
        return _same_grid(functional.avg_pool2d, x, *window, ceil_mode, count_padding)
    if ceil_mode:
        raise Unsupported("divisor_override with ceil_mode has no ONNX form. Drop one of the two.")
    area = int(np.prod(np.broadcast_to(window[0], 2)))
    return quantize(functional.avg_pool2d(dequantize(x), *window) * (area / divisor), params(x))


@on_quantized("adaptive_avg_pool1d", f"QDQ, {_KEEPS}", rank=1)
@on_quantized("adaptive_avg_pool2d _adaptive_avg_pool2d", f"QDQ, {_KEEPS}", rank=2)
@on_quantized("adaptive_avg_pool3d _adaptive_avg_pool3d", f"QDQ, {_KEEPS}", rank=3)
def _adaptive_pool(func: Any, input: Tensor, output_size: Any, *, rank: int) -> Tensor:
    given = list(output_size) if isinstance(output_size, (list, tuple)) else [output_size]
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
    return quantize(y, params(input).but(channels_last=params(input).channels_last and str(wanted) != "[1, 1]"))


@on_quantized("sigmoid", "QDQ, with a scale of 1/256", span=1)
@on_quantized("hardsigmoid hardsigmoid_", "QDQ, with a scale of 1/256", span=1)
@on_quantized("tanh", "QDQ, with a scale of 1/128", span=2)
def _fixed_grid(func: Any, input: Tensor, *, span: int, **kwargs: Any) -> Tensor:
    """Their outputs lie in [0, 1] or [-1, 1], whatever the input's parameters."""
    own = params(input)
    low, high = own.limits
    zero_point = 0 if own.dtype == torch.qint32 else low if span == 1 else (low + high + 1) // 2
    return quantize(func(dequantize(input), **kwargs), own.rescaled(span / (high - low + 1), zero_point))


@on_quantized("pad constant_pad_nd reflection_pad1d reflection_pad2d", "Pad on the codes")
def _pad(func: Any, input: Tensor, pad: Any, *rest: Any, **kwargs: Any) -> Tensor:
    name, grid = operator_name(func), params(input)
    settings = dict(zip(["value"] if "constant" in name else ["mode", "value"], rest)) | kwargs
    mode = "reflect" if "reflection" in name else settings.get("mode", "constant")
    if not grid.is_static:
        return _same_grid(functional.pad, input, pad, mode, settings.get("value"))
    code = _code_of(settings.get("value") or 0.0, grid) if mode == "constant" else None
    return tag(functional.pad(input, pad, mode, code), grid.but())


def _code_of(value: float, grid: Params) -> int:
    steps = np.rint(np.float32(number(value)) * (np.float32(1) / np.float32(grid.scale)))
    return int(np.clip(steps + grid.zero_point, *grid.limits))


@on_quantized("interpolate __interpolate", f"Resize, {_KEEPS}")
def _interpolate(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    settings = dict(zip(names, args)) | kwargs
    resized = functional.interpolate(dequantize(input), **settings)
    if settings.get("mode") == "area":
        return _adaptive_pool(None, input, list(resized.shape[2:]), rank=input.dim() - 2)
    if not settings.get("mode", "nearest").startswith("nearest"):
        scales = np.any(np.not_equal(settings.get("scale_factor") or 1, 1)) and not settings.get(
            "recompute_scale_factor"
        )
        if scales and str(resized.shape) == str(input.shape):
            raise Unsupported("Its factor changes no size, and PyTorch then resamples some layouts only. Remove it.")
        if str(list(input.shape[2:])) == "[1, 1]" and not params(input).channels_last and input.shape[1] != 1:
            call = functools.partial(functional.interpolate, **settings)
            if _float_twin.matches_kernel(call, call, (input,), {}) is None:
                raise Unsupported("PyTorch's kernel scrambles the channels of a 1x1 image. Use mode='nearest'.")
        return quantize(resized, params(input))
    factors = None if settings.get("recompute_scale_factor") else settings.get("scale_factor")
    return _nearest(input, resized, factors, settings.get("mode") == "nearest-exact")


@on_quantized("upsample_nearest2d upsample_nearest3d", f"Resize, {_KEEPS}")
@on_quantized("_upsample_nearest_exact2d _upsample_nearest_exact3d", f"Resize, {_KEEPS}", centred=True)
def _upsample(func: Any, x: Tensor, size: Any, *factors: Any, centred: bool = False) -> Tensor:
    given = [factor for factor in leaves(factors) if factor is not None]
    return _nearest(x, func(dequantize(x), size, *factors), given or None, centred)


def _nearest(x: Tensor, resized: Tensor, factors: Any, centred: bool) -> Tensor:
    """Whole factors can use Resize. For the others, only PyTorch's float32 index arithmetic picks the same pixels."""
    axes = range(2, x.dim())
    factors = [None] * len(axes) if factors is None else np.broadcast_to(factors, len(axes)).tolist()
    ratios = [resized.shape[axis] / x.shape[axis] if f is None else f for axis, f in zip(axes, factors)]
    if not centred and all(isinstance(ratio, (int, float)) and ratio in (1, 2, 3, 4, 8) for ratio in ratios):
        return quantize(resized, params(x))
    codes = x
    sizes = [[torch.scalar_tensor(tensor.shape[axis], dtype=torch.float32) for tensor in (x, resized)] for axis in axes]
    unchanged = torch.stack([before == after for before, after in sizes]).all()  # Then PyTorch copies.
    for axis, factor, (before, after) in zip(axes, factors, sizes):
        step = before / after if factor is None else torch.where(unchanged, 1.0, 1 / factor)
        source = ((torch.arange(resized.shape[axis]).float() + 0.5 * centred) * step).floor().long()
        codes = codes.index_select(axis, source.clamp(max=x.shape[axis] - 1))
    return tag(codes, params(x).but())


@unchecked("__setitem__ index_put_ _index_put_impl_ index_put", "The same, on codes with the target's parameters")
def _put(func: Any, target: Tensor, index: Any, value: Any, *flags: Any, **named: Any) -> Any:
    grid = params(target)
    codes = on_grid(value, grid) if isinstance(value, Tensor) and not params_of(value) else value
    if not isinstance(value, Tensor):
        codes = quantize(torch.scalar_tensor(value), grid)
    elif params_of(value) and on_grid(value, grid) is not value:
        raise Unsupported("PyTorch copies the codes and drops their scale here. Give both tensors the same parameters.")
    result = func(target, index, codes, *flags, **named)
    return result if result is None or result is target else tag(result, grid.but())


@unchecked("copy_", "The source's codes and parameters")
def _copy(func: Any, target: Tensor, source: Tensor, *flags: Any) -> Tensor:
    return source if params_of(source) else quantize(source, params(target))
