"""This source supports PT2E: the operators of `quantized_decomposed`."""

import functools
import importlib

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import along
from torch_onnx_q._recording._ranges import choose_affine, choose_symmetric, dequantize_reshaped
from torch_onnx_q._recording._table import Check, Table, Trait
from torch_onnx_q._recording._values import Scalar, from_codes, number, to_codes
from torch_onnx_q._sources._source import Source

TABLE = Table()
unchecked = functools.partial(TABLE.operator, check=Check.NOTHING)

_RANGE = "ReduceMin, ReduceMax and arithmetic"
_EXPLICIT_QUANTIZE, _EXPLICIT_DEQUANTIZE = "Mul, Round, Add, Clip", "Cast, Sub, Mul, or an integer kernel"


@TABLE.operator(
    "quantized_decomposed::quantize_per_tensor",
    "QuantizeLinear, and Clip for a narrow range",
    folds=True,
    traits=Trait.QUANTIZES,
)
def _quantize(
    x: Tensor, scale: Scalar, zero_point: Scalar, low: int | Tensor, high: int | Tensor, dtype: torch.dtype
) -> Tensor:
    scale, zero_point, low, high = map(number, (scale, zero_point, low, high))
    if isinstance(low, Tensor) or isinstance(high, Tensor) or dtype.is_floating_point:
        steps = (x.float() * (1 / scale)).round() + zero_point
        return steps.clamp(min=low).clamp(max=high).to(dtype)
    return to_codes(x, scale, zero_point, low, high, dtype)


@unchecked("quantized_decomposed::dequantize_per_tensor", "DequantizeLinear")
def _dequantize(
    codes: Tensor,
    scale: Scalar,
    zero_point: Scalar,
    low: object,
    high: object,
    dtype: torch.dtype,
    result_type: torch.dtype | None,
) -> Tensor:
    return from_codes(codes, number(scale), number(zero_point)).to(result_type or torch.float32)


@TABLE.operator("quantized_decomposed::quantize_per_channel", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_channels(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    shape = along(axis, x.dim())
    return to_codes(x, scales.reshape(shape), zero_points.reshape(shape), low, high, dtype)


@unchecked("quantized_decomposed::dequantize_per_channel", _EXPLICIT_DEQUANTIZE)
def _dequantize_channels(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    low: int,
    high: int,
    dtype: torch.dtype,
    result_type: torch.dtype | None,
) -> Tensor:
    return dequantize_reshaped(codes, scales, zero_points, along(axis, codes.dim()), result_type)


@TABLE.operator("quantized_decomposed::quantize_per_token", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_tokens(x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    # Here the zero point is added before rounding, in the type of the scales.
    return (x * (1 / scales) + zero_points).round().clamp(low, high).to(dtype)


@unchecked("quantized_decomposed::dequantize_per_token", _EXPLICIT_DEQUANTIZE)
def _dequantize_tokens(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    low: int,
    high: int,
    dtype: torch.dtype,
    result_type: torch.dtype,
) -> Tensor:
    return dequantize_reshaped(codes, scales, zero_points, [*codes.shape[:-1], 1], result_type)


@TABLE.operator("quantized_decomposed::quantize_per_channel_group", _EXPLICIT_QUANTIZE, folds=True)
def _quantize_groups(
    x: Tensor, scales: Tensor, zero_points: Tensor, low: int, high: int, dtype: torch.dtype, group_size: int
) -> Tensor:
    groups = x.reshape(-1, min(group_size, x.shape[-1]))
    return _quantize_tokens(groups, scales.reshape(-1, 1), zero_points.reshape(-1, 1), low, high, dtype).reshape(
        x.shape
    )


@unchecked("quantized_decomposed::dequantize_per_channel_group", _EXPLICIT_DEQUANTIZE)
def _dequantize_groups(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    low: int,
    high: int,
    dtype: torch.dtype,
    group_size: int,
    result_type: torch.dtype,
) -> Tensor:
    groups = max(codes.shape[-1] // group_size, 1)
    return dequantize_reshaped(codes, scales, zero_points, [*codes.shape[:-1], groups], result_type)


@unchecked("quantized_decomposed::choose_qparams", _RANGE)
@unchecked("quantized_decomposed::choose_qparams_symmetric", _RANGE, symmetric=True)
def _choose(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype, *, symmetric: bool = False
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


class Pt2e(Source):
    table = TABLE

    def register_operators(self) -> None:
        importlib.import_module("torch.ao.quantization.fx._decomposed")


SOURCE = Pt2e()
