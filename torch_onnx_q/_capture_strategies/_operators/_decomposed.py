"""`quantized_decomposed`, the operators of PT2E."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._table import operator, unchecked
from torch_onnx_q._capture_strategies._values import from_codes, number, to_codes
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import along

_RANGE = "ReduceMin, ReduceMax and arithmetic"
_EXPLICIT_QUANTIZE, _EXPLICIT_DEQUANTIZE = "Mul, Round, Add, Clip", "Cast, Sub, Mul, or an integer kernel"


@operator("quantized_decomposed::quantize_per_tensor", "QuantizeLinear, and Clip for a narrow range", folds=True)
def _quantize(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype) -> Tensor:
    scale, zero_point, low, high = map(number, (scale, zero_point, low, high))
    if isinstance(low, Tensor) or isinstance(high, Tensor) or dtype.is_floating_point:
        steps = (x.float() * (1 / scale)).round() + zero_point
        return steps.clamp(min=low).clamp(max=high).to(dtype)
    return to_codes(x, scale, zero_point, low, high, dtype)


@unchecked("quantized_decomposed::dequantize_per_tensor", "DequantizeLinear")
def _dequantize(codes: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: Any, result: Any) -> Tensor:
    return from_codes(codes, number(scale), number(zero_point)).to(result or torch.float32)


@operator("quantized_decomposed::quantize_per_channel", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_channels(x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, *limits: Any) -> Tensor:
    shape = along(axis, x.dim())
    return to_codes(x, scales.reshape(shape), zero_points.reshape(shape), *limits)


@unchecked("quantized_decomposed::dequantize_per_channel", _EXPLICIT_DEQUANTIZE)
def _dequantize_channels(codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *rest: Any) -> Tensor:
    return dequantize_blocks(codes, scales, zero_points, along(axis, codes.dim()), rest[-1])


def dequantize_blocks(codes: Tensor, scales: Tensor, zero_points: Tensor | None, shape: Any, dtype: Any) -> Tensor:
    zero_points = None if zero_points is None else zero_points.reshape(shape)
    return _ops.dequantize_blocks(codes, scales.reshape(shape), zero_points, None).to(dtype or torch.float32)


@operator("quantized_decomposed::quantize_per_token", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_tokens(x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    # Here the zero point is added before rounding, in the type of the scales.
    return (x * (1 / scales) + zero_points).round().clamp(low, high).to(dtype)


@unchecked("quantized_decomposed::dequantize_per_token", _EXPLICIT_DEQUANTIZE)
def _dequantize_tokens(codes: Tensor, scales: Tensor, zero_points: Tensor, *rest: Any) -> Tensor:
    return dequantize_blocks(codes, scales, zero_points, [*codes.shape[:-1], 1], rest[-1])


@operator("quantized_decomposed::quantize_per_channel_group", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_groups(x: Tensor, scales: Tensor, zero_points: Tensor, *rest: Any) -> Tensor:
    groups = x.reshape(-1, min(rest[-1], x.shape[-1]))
    return _quantize_tokens(groups, scales.reshape(-1, 1), zero_points.reshape(-1, 1), *rest[:-1]).reshape(x.shape)


@unchecked("quantized_decomposed::dequantize_per_channel_group", _EXPLICIT_DEQUANTIZE)
def _dequantize_groups(codes: Tensor, scales: Tensor, zero_points: Tensor | None, *rest: Any) -> Tensor:
    groups = max(codes.shape[-1] // rest[-2], 1)
    return dequantize_blocks(codes, scales, zero_points, [*codes.shape[:-1], groups], rest[-1])


def choose_affine(smallest: Tensor, largest: Tensor, low: int, high: int, eps: float) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover a range and zero. PT2E and torchao share this rule."""
    smallest = smallest.clamp(max=0)
    scale = ((largest.clamp(min=0) - smallest) / float(high - low)).clamp(min=eps)
    return scale, (low - (smallest / scale).round()).clamp(low, high)


def choose_symmetric(smallest: Tensor, largest: Tensor, low: int, high: int, eps: float) -> Tensor:
    return (torch.maximum(-smallest, largest) / ((high - low) / 2)).clamp(min=eps)


@unchecked("quantized_decomposed::choose_qparams", _RANGE)
@unchecked("quantized_decomposed::choose_qparams_symmetric", _RANGE, symmetric=True)
def _choose(
    x: Tensor, low: int, high: int, eps: float, dtype: Any, *, symmetric: bool = False
) -> tuple[Tensor, Tensor]:
    if symmetric:
        scale = choose_symmetric(x.min(), x.max(), low, high, eps)
        zero_point = torch.scalar_tensor(128 if dtype == torch.uint8 else 0)
    else:
        scale, zero_point = choose_affine(x.min(), x.max(), low, high, eps)
    return scale.double().reshape(1), zero_point.long().reshape(1)


@unchecked("quantized_decomposed::choose_qparams_per_token", _RANGE)
def _choose_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if dtype != torch.int8:
        raise Unsupported("PyTorch defines it for int8 only.")
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 127
    return scale, torch.zeros_like(scale)


@unchecked(
    "quantized_decomposed::choose_qparams_per_token_asymmetric _choose_qparams_per_token_asymmetric_impl", _RANGE
)
def _choose_per_token_affine(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    smallest, largest = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scale = ((largest - smallest) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    below, above = smallest / scale, largest / scale
    zero_point = torch.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scale.double(), zero_point.clamp(-128, 127).round().long()


@unchecked("quantized_decomposed::convert_element_type", "Cast")
def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)
