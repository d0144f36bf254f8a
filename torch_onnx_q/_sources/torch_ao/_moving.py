"""These rows record the aten operators that only move the codes of quantized tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._calls._operators import Function, Keywords, operator_name
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording import _plain_calls
from torch_onnx_q._recording._table import DROPS_AT_RANDOM
from torch_onnx_q._recording._values import Params, Scalar, dequantize, number, params, params_of, quantize, tag
from torch_onnx_q._sources.torch_ao._arithmetic import requantize
from torch_onnx_q._sources.torch_ao._aten import first_quantized, same_qparams
from torch_onnx_q._sources.torch_ao._table import on_quantized
from torch_onnx_q._sources.torch_ao._table import unchecked_on_quantized as unchecked
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves

_MOVES = "The same operator on the codes"


@unchecked("view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze", _MOVES, folds=True)
@unchecked("permute transpose t T mT movedim moveaxis swapaxes swapdims rot90 flip fliplr flipud", _MOVES, folds=True)
@unchecked("__getitem__ select slice narrow index index_select diagonal unfold", _MOVES, folds=True)
@unchecked("chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split unbind __iter__", _MOVES)
@unchecked("expand expand_as broadcast_to repeat tile repeat_interleave", _MOVES)
@unchecked("channel_shuffle pixel_shuffle pixel_unshuffle squeeze_ unsqueeze_ transpose_ t_", _MOVES)
@unchecked("contiguous clone detach alias data cpu to type_as empty_like", "Nothing")
def _move(func: Function, *args: Any, **kwargs: object) -> Any:
    x = first_quantized(args, kwargs)
    parameters, name = params(x), operator_name(func).removeprefix("aten::")
    if args and isinstance(args[0], Tensor) and not params_of(args[0]):  # The quantized tensor only lends its shape.
        return func(*args, **kwargs)
    if name in ("to", "type_as", "cpu"):
        return x
    if name == "empty_like":
        return tag(torch.zeros_like(x), parameters.derived())
    on_codes: dict[str, Function] = {"view_as": Tensor.reshape_as, "channel_shuffle": _channel_shuffle}
    func = functools.partial(_plain_calls.call, f"aten::{name}", on_codes.get(name, func))
    if name in ("pixel_shuffle", "pixel_unshuffle", "diagonal"):  # Their translations take floats only.
        return quantize(func(*map(dequantize, args), **kwargs), parameters)
    result = func(*args, **kwargs)
    result = list(result) if name == "__iter__" else result
    if parameters.axis is None or name in ("contiguous", "clone", "detach", "alias", "data"):
        kept = parameters.derived(channels_last=parameters.channels_last and name in ("detach", "alias"))
        tagged = map_leaves(lambda codes: tag(codes, kept), result)
    else:
        tagged = _move_channels(func, args, kwargs, result)
    return iter(tagged) if name == "__iter__" else tagged


def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _move_channels(func: Function, args: Sequence[Any], kwargs: Keywords, result: object) -> Any:
    """Move per-channel parameters to wherever their codes go."""
    x, parameters = args[0], params(args[0])

    def moved(parameter: Scalar) -> list[Any]:
        if not isinstance(parameter, Tensor):
            return [parameter] * len(list(leaves([result])))
        return list(leaves([func(parameter.expand(x.shape), *args[1:], **kwargs)]))

    for codes, scale, zero_point in zip(leaves([result]), moved(parameters.scale), moved(parameters.zero_point)):
        tag(codes, parameters.derived(scale=scale, zero_point=zero_point))
    return result


@unchecked("dropout dropout_ dropout1d dropout2d dropout3d feature_dropout alpha_dropout", "Nothing")
def _dropout(func: Function, input: Tensor, p: float = 0.5, train: bool = True, **flags: bool) -> Tensor:
    if p and flags.get("training", train):
        raise Unsupported(DROPS_AT_RANDOM)
    return input


@on_quantized("cat concat concatenate stack hstack vstack dstack", "Concat of codes, with the first input's parameters")
def _join(func: Function, tensors: Sequence[Tensor], *args: int, **kwargs: object) -> Tensor:
    qparams = params(tensors[0]).derived()
    return tag(func([requantize(tensor, qparams) for tensor in tensors], *args, **kwargs), qparams)


@on_quantized("pad", "Pad on the codes")
def _pad(
    func: Function, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    qparams = params(input)
    if not qparams.is_static:
        return same_qparams(functional.pad, input, pad, mode, value)
    code = _code_of(value or 0.0, qparams) if mode == "constant" else None
    return tag(functional.pad(input, pad, mode, code), qparams.derived())


@on_quantized("constant_pad_nd", "Pad on the codes", mode="constant")
@on_quantized("reflection_pad1d reflection_pad2d", "Pad on the codes", mode="reflect")
def _pad_in_one_mode(
    func: Function, input: Tensor, pad: Sequence[int], value: float | None = None, *, mode: str
) -> Tensor:
    return _pad(func, input, pad, mode, value)


def _code_of(value: float, qparams: Params) -> int:
    steps = np.rint(np.float32(number(value)) * (np.float32(1) / np.float32(qparams.scale)))
    return int(np.clip(steps + qparams.zero_point, *qparams.limits))


@unchecked("__setitem__ index_put_ _index_put_impl_ index_put", "The same, on codes with the target's parameters")
def _put(func: Function, target: Tensor, index: object, value: Scalar, *flags: bool, **named: bool) -> Any:
    qparams = params(target)
    codes = requantize(value, qparams) if isinstance(value, Tensor) and not params_of(value) else value
    if not isinstance(value, Tensor):
        codes = quantize(torch.scalar_tensor(value), qparams)
    elif params_of(value) and requantize(value, qparams) is not value:
        raise Unsupported("PyTorch copies the codes and drops their scale here. Give both tensors the same parameters.")
    result = func(target, index, codes, *flags, **named)
    return result if result is None or result is target else tag(result, qparams.derived())


@unchecked("copy_", "The source's codes and parameters")
def _copy(func: Function, target: Tensor, source: Tensor, *flags: bool) -> Tensor:
    return source if params_of(source) else quantize(source, params(target))
