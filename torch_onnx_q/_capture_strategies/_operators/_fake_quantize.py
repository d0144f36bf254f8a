"""Fake quantization, as QAT models have it before they are converted."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._table import Check, operator
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._capture_strategies._values import dequantize_weight, from_codes, name_of, number, to_codes
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import Weight, along

fake = functools.partial(operator, exported_as="QDQ. A weight is stored as its codes", check=Check.CODES)


def code_type(low: int, high: int) -> torch.dtype:
    fitting = (torch.uint8, torch.int8, torch.int32)
    return next(dtype for dtype in fitting if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def fake_quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    """Parameters are numbers, or tensors of the rank of `x`."""
    trace, dtype = current(), code_type(low, high)
    real = [trace.constant(value) if isinstance(value, Tensor) else value for value in (x, scale, zero_point)]
    if x.dim() > 1 and all(value is not None for value in real):
        name = name_of(x)
        with untraced():
            values, scales, zero_points = (torch.as_tensor(value) for value in real)
            codes = _ops.quantize_blocks(values.float(), scales.float(), zero_points, low, high, dtype)
            weight = Weight.of(name, codes, scales.float(), zero_points)
        return dequantize_weight(weight).to(x.dtype)
    codes = to_codes(x, scale, zero_point, low, high, dtype)
    if not isinstance(scale, Tensor) and not isinstance(zero_point, Tensor) and real[0] is None:
        grid = (scale, int(zero_point), dtype != torch.uint8)
        codes = _ops.checkpoint(codes, trace.position.checkpoint("out0", grid).label())
    return from_codes(codes, scale, zero_point).to(x.dtype)


@fake("fake_quantize_per_tensor_affine")
def _per_tensor(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    return fake_quantize(x, number(scale), number(zero_point), low, high)


@fake("fake_quantize_per_channel_affine quantized_decomposed::fake_quant_per_channel")
def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Tensor:
    scale, zero_point = scale.reshape(along(axis, x.dim())), zero_point.reshape(along(axis, x.dim()))
    if not zero_point.is_floating_point():
        return fake_quantize(x, scale, zero_point, low, high)
    return _fractional_zero_points(x, scale, zero_point, low, high)


def _fractional_zero_points(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """Embedding tables have them. They are added before rounding."""
    trace = current()
    codes = (x * (1 / scale) + zero_point).round().clamp(low, high).to(code_type(low, high))
    real = trace.constant(codes)
    return _ops.dequantize_blocks(codes if real is None else trace.store(real, name_of(x)), scale, zero_point, None)


@fake("_fake_quantize_learnable_per_tensor_affine")
def _learnable(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, gradient_factor: float) -> Tensor:
    return _per_tensor(x, scale, zero_point.round().clamp(low, high), low, high)


@fake("_fake_quantize_learnable_per_channel_affine")
def _learnable_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, _: float
) -> Tensor:
    return _per_channel(x, scale, zero_point.round().clamp(low, high).int(), axis, low, high)


@fake("fused_moving_avg_obs_fake_quant")
def _fused(x: Tensor, observing: Tensor, enabled: Tensor, *rest: Any) -> Tensor:
    _, _, scale, zero_point, _, low, high, axis, per_channel, _ = rest
    observing, enabled = number(observing), number(enabled)
    if isinstance(observing, Tensor) or isinstance(enabled, Tensor):
        raise Unsupported("It is switched on and off by a value computed at run time.")
    if observing:
        current().warn("Observers are still on. The file has their current parameters.")
    if not enabled:
        return x
    return (
        _per_channel(x, scale, zero_point, axis, low, high)
        if per_channel
        else _per_tensor(x, scale, zero_point, low, high)
    )
