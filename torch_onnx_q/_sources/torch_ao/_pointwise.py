"""These rows record `quantized::` activations, norms and pools as float operators between dequantize and quantize."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._calls._operators import Function, packet_of
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import along
from torch_onnx_q._recording._table import DROPS_AT_RANDOM, Trait
from torch_onnx_q._recording._trace import current
from torch_onnx_q._recording._values import Scalar, dequantize, params, quantize
from torch_onnx_q._sources.torch_ao._aten import check_against_qnnpack
from torch_onnx_q._sources.torch_ao._table import on_quantized, operator

aten = torch.ops.aten


def _between(x: Tensor, *rest: Any, function: Callable[..., Tensor], output_at: int | None) -> Tensor:
    """Dequantize, apply `function` and quantize.

    `output_at` is where the output's scale and zero point stand in `rest`. None keeps the input's.
    """
    settings, output = list(rest), params(x)
    if output_at is not None:
        start = output_at % len(rest)
        output = output.rescaled(*settings[start : start + 2])
        del settings[start : start + 2]
    return quantize(function(dequantize(x), *map(dequantize, settings)), output)


def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if scale == 1 and input_scale == 1:
        return functional.elu(x, alpha)
    return torch.where(x >= 0, x, alpha * (torch.exp(x * input_scale) - 1)) * scale


def _group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    y = functional.group_norm(x, groups, None, None, eps)
    y = y if weight is None else y * weight.reshape(along(1, x.dim()))
    return y if bias is None else y + bias.reshape(along(1, x.dim()))


# Names, what ONNX gets between its DequantizeLinear and QuantizeLinear, the float function, `output_at`.
_ROWS: list[tuple[str, str, Callable[..., Tensor], int | None]] = [
    ("quantized::batch_norm batch_norm1d batch_norm2d batch_norm3d", "BatchNormalization", _batch_norm, -2),
    ("quantized_batch_norm", "BatchNormalization", _batch_norm, -2),
    (
        "quantized::batch_norm_relu batch_norm1d_relu batch_norm2d_relu batch_norm3d_relu",
        "BatchNormalization",
        lambda *args: _batch_norm(*args).relu(),
        -2,
    ),
    ("quantized::layer_norm", "LayerNormalization", functional.layer_norm, -2),
    ("quantized::group_norm", "InstanceNormalization", _group_norm, -2),
    ("quantized::instance_norm", "InstanceNormalization", lambda x, *rest: _group_norm(x, x.shape[1], *rest), -2),
    ("quantized::hardswish", "HardSwish", functional.hardswish, 0),
    ("quantized::sigmoid", "Sigmoid", torch.sigmoid, 0),
    ("quantized::softmax", "Softmax", torch.softmax, -2),
    ("quantized::elu", "Elu", _elu, 0),
    ("quantized::celu", "Celu", lambda x, alpha: _elu(x, alpha, 1, 1 / alpha), 0),
    ("quantized::leaky_relu", "LeakyRelu", lambda x, slope, in_place: functional.leaky_relu(x, slope), -2),
    ("quantized::threshold", "Where", lambda x, threshold, value: torch.where(x > threshold, x, value), None),
]
for _names, _form, _function, _output_at in _ROWS:
    operator(_names, f"QDQ {_form}", function=_function, output_at=_output_at)(_between)


def _on_codes(x: Tensor, *rest: object, name: str, function: Callable[..., Tensor]) -> Tensor:
    check_against_qnnpack(packet_of(name), function, (x, *rest), {})
    return _between(x, *rest, function=function, output_at=None)


def _clip(name: str, function: Callable[..., Tensor], in_place_flag: int | None = None) -> None:
    operator(name, "Clip on the codes", in_place_flag=in_place_flag, name=name, function=function)(_on_codes)


# `quantized::leaky_relu` has an in-place flag too, and ignores it.
_clip("quantized::relu6", lambda x, in_place: x.clamp(0, 6), in_place_flag=1)
_clip("quantized::clamp", torch.clamp)

for _name, _function in {
    "quantized::max_pool1d": aten.max_pool1d,
    "quantized::max_pool2d": aten.max_pool2d,
    "aten::quantized_max_pool1d": aten.max_pool1d,
    "aten::quantized_max_pool2d": aten.max_pool2d,
    "aten::quantized_max_pool3d": aten.max_pool3d,
}.items():
    operator(_name, "MaxPool on the codes", traits=Trait.POOLS, name=_name, function=_function)(_on_codes)


@operator("quantized::dropout", "Nothing")
def _dropout(x: Tensor, scale: Scalar, zero_point: Scalar, probability: float, training: bool) -> Tensor:
    if training and probability:
        raise Unsupported(DROPS_AT_RANDOM)
    return quantize(dequantize(x), params(x))


@operator("quantized::prelu", "QDQ Where")
def _prelu(x: Tensor, weight: Tensor, scale: Scalar, zero_point: Scalar) -> Tensor:
    current().warn(
        "PyTorch's quantized PReLU multiplies positive values by 1.0 as its weight's scale rounds and clips it. "
        "The file does too."
    )
    one = dequantize(quantize(torch.ones(1), params(weight)))
    values, slopes = dequantize(x), dequantize(weight)
    slopes = slopes.reshape(along(1, x.dim())) if x.dim() > 1 and slopes.dim() == 1 else slopes
    return quantize(values * torch.where(values > 0, one, slopes), params(x).rescaled(scale, zero_point))


@on_quantized("prelu _prelu_kernel", "QDQ Where")
def _aten_prelu(func: Function, x: Tensor, weight: Tensor) -> Tensor:
    return _prelu(x, weight, params(x).scale, params(x).zero_point)
