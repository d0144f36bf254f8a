"""Linear layers and convolutions on packed weights: dynamic, float16 and static."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._packed import Packed
from torch_onnx_q._capture_strategies._table import Check, operator, refuse
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._capture_strategies._values import (
    Params,
    dequantize,
    dequantize_weight,
    name_of,
    number,
    params,
    quantize,
)
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._weights import Weight

quantized = torch.ops.quantized
Activation = Callable[[Tensor], Tensor]
_DYNAMIC = "Range of the input, QuantizeLinear, MatMulInteger"
_HALF = "MatMul on a float16 weight"
_STATIC_LINEAR = "QDQ Gemm"
_STATIC_CONV = "QDQ Conv"
_FLOAT16_MAX = 65504.0


def _identity(x: Tensor) -> Tensor:
    return x


def _integer_weight(packed: Packed) -> Weight:
    weight = packed.weight_and_bias[0]
    if not isinstance(weight, Weight):
        raise Unsupported("It needs an int8 weight, and got a float16 one.")
    return weight


def linear_levels(packed: Packed, reduce_range: bool, kernel: Any = quantized.linear_dynamic) -> int:
    return packed.levels(reduce_range, kernel, [4, _integer_weight(packed).codes.shape[1]])


@operator("quantized::linear_dynamic _quantized::linear_dynamic", _DYNAMIC, check=Check.BOTH_ENDS)
@operator("quantized::linear_relu_dynamic", f"{_DYNAMIC}, Relu", check=Check.BOTH_ENDS, relu=True)
@operator("quantized::linear_dynamic_fp16", _HALF, check=Check.BOTH_ENDS)
@operator("quantized::linear_relu_dynamic_fp16", f"{_HALF}, Relu", check=Check.BOTH_ENDS, relu=True)
def dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False, *, relu: bool = False) -> Tensor:
    weight, store = packed.weight_and_bias[0], current().store
    if isinstance(weight, Weight):
        kernel = quantized.linear_relu_dynamic if relu else quantized.linear_dynamic
        levels = linear_levels(packed, reduce_range, kernel)
        if packed.memo.setdefault("relu", relu) != relu:
            _refuse_if_relu_sticks(packed, weight)
        if "vectors" not in packed.memo:
            packed.memo["vectors"] = store_vectors(weight)
        y = _ops.dynamic_linear(x, *packed.memo["vectors"], packed.stored_bias(), levels)
    else:
        y = functional.linear(x, store(weight, packed.name).float(), packed.stored_bias())
    return torch.relu(y) if relu else y


def store_vectors(weight: Weight) -> list[Any]:
    with untraced():
        parts = weight.stored_as_vectors(lambda tensor, name: (tensor, name))
    return [part and current().store(*part) for part in parts]


def _refuse_if_relu_sticks(packed: Packed, weight: Weight) -> None:
    with untraced():
        probe = torch.randn(8, weight.codes.shape[1], generator=torch.Generator().manual_seed(0)) * 100
        kernels = (quantized.linear_dynamic, quantized.linear_relu_dynamic)
        results = [kernel(probe, packed.real, True) for kernel in kernels]
        if torch.equal(*results) and results[0].any():
            raise Unsupported(
                "On onednn, a weight used both with and without a fused ReLU repeats whichever ran first. "
                "Use another engine, or pack the weight twice."
            )


@operator("quantized::linear_dynamic_fp16_unpacked_weight", _HALF, check=Check.BOTH_ENDS)
def _half_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    real = current().constant(weight)
    with untraced():
        half = None if real is None else real.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
    if half is None:
        return functional.linear(x, weight.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half().float(), bias)
    return functional.linear(x, current().store(half, name_of(weight)).float(), bias)


@operator("quantized::linear _quantized::linear", _STATIC_LINEAR)
@operator("quantized::linear_relu", _STATIC_LINEAR, then=torch.relu)
@operator("quantized::linear_tanh", "MatMulInteger, Tanh, QuantizeLinear", then=torch.tanh)
def _static_linear(x: Tensor, packed: Packed, scale: Any, zero_point: Any, *, then: Activation = _identity) -> Tensor:
    return quantize(then(_float_linear(x, packed)), params(x).rescaled(scale, zero_point).but(channels_last=False))


def _float_linear(x: Tensor, packed: Packed) -> Tensor:
    return functional.linear(dequantize(x), dequantize_weight(_integer_weight(packed)), packed.stored_bias())


@operator("quantized::linear_leaky_relu", "MatMulInteger, LeakyRelu, QuantizeLinear")
def _linear_leaky_relu(x: Tensor, packed: Packed, scale: Any, zero_point: Any, slope: float) -> Tensor:
    return _static_linear(x, packed, scale, zero_point, then=lambda y: functional.leaky_relu(y, slope))


_FLOAT_OUT = "QuantizeLinear, MatMulInteger"


@operator("quantized::linear_with_input_q_dq_qweight_dq_output_fp32", _FLOAT_OUT, check=Check.BOTH_ENDS)
@operator(
    "quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32", _FLOAT_OUT, check=Check.BOTH_ENDS, then=torch.relu
)
def _float_out_linear(
    x: Tensor, scale: Any, zero_point: Any, packed: Packed, *, then: Activation = _identity
) -> Tensor:
    return then(_float_linear(quantize(x, Params(number(scale), number(zero_point), torch.quint8)), packed))


def _convolve(x: Tensor, packed: Packed) -> Tensor:
    weight, axes = _integer_weight(packed), x.dim() - 2
    if weight.codes.dim() > x.dim():  # A 1-D convolution is packed as a 2-D one.
        with untraced():
            weight = packed.memo.setdefault("1d", weight.map(lambda tensor: tensor.squeeze(2)))
    transposed = bool(packed.transpose())
    if transposed and axes == 3 and torch.backends.quantized.engine == "qnnpack":
        raise Unsupported("The qnnpack kernel for it returns wrong values. Quantize under another engine.")
    kernel = dequantize_weight(weight)
    stride, padding, dilation = packed.stride()[-axes:], packed.padding()[-axes:], packed.dilation()[-axes:]
    extra = packed.output_padding()[-axes:] if transposed else [0] * axes
    bias = packed.stored_bias()
    return torch.ops.aten.convolution(x, kernel, bias, stride, padding, dilation, transposed, extra, packed.groups())


@operator("quantized::conv1d conv2d conv3d _quantized::conv2d", _STATIC_CONV)
@operator("quantized::conv1d_relu conv2d_relu conv3d_relu _quantized::conv2d_relu", _STATIC_CONV, then=torch.relu)
@operator("quantized::conv_transpose1d conv_transpose2d conv_transpose3d", "QDQ ConvTranspose")
@operator("_quantized::conv_transpose1d conv_transpose2d", "QDQ ConvTranspose")
def _static_conv(x: Tensor, packed: Packed, *rest: Any, then: Activation = _identity) -> Tensor:
    # The older overloads repeat the stride and so on before the output's parameters. PyTorch ignores those.
    output = params(x).rescaled(*rest[-2:]).but(channels_last=True)
    return quantize(then(_convolve(dequantize(x), packed)), output)


@operator("quantized::conv2d_add", "Conv, Add, QuantizeLinear")
@operator("quantized::conv2d_add_relu", "Conv, Add, QuantizeLinear", then=torch.relu)
def _conv_add(x: Tensor, other: Tensor, packed: Packed, *output: Any, then: Activation = _identity) -> Tensor:
    return quantize(then(_convolve(dequantize(x), packed) + dequantize(other)), params(x).rescaled(*output))


def _dynamic_conv(x: Tensor, packed: Packed, reduce_range: bool, *, kernel: Any) -> Tensor:
    current().warn("PyTorch's dynamic convolution clips its output to the range of its input. The file does too.")
    sizes = list(_integer_weight(packed).codes.shape[2:])[2 - x.dim() :]
    reach = [(size - 1) * step + 2 * pad + 2 for size, step, pad in zip(sizes, *_last(packed, x.dim() - 2))]
    levels = packed.levels(reduce_range, kernel, [2, int(x.shape[1]), *reach])
    codes, scale, zero_point = _ops.quantize_dynamic(x, levels, True)
    y = _convolve(_ops.dequantize_blocks(codes, scale, zero_point, None), packed)
    return _ops.dequantize_blocks(
        _ops.quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8), scale, zero_point, None
    )


def _last(packed: Packed, axes: int) -> tuple[list[int], list[int]]:
    return packed.dilation()[-axes:], packed.padding()[-axes:]


for _name in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"):
    _form = "Range of the input, " + ("ConvTranspose" if "transpose" in _name else "QLinearConv")
    _kernel = getattr(quantized, f"{_name}_dynamic")
    operator(f"quantized::{_name}_dynamic", _form, check=Check.BOTH_ENDS, kernel=_kernel)(_dynamic_conv)

refuse(
    "_quantized::conv3d conv3d_relu linear_prepack_legacy linear_prepack_fp16_legacy "
    "quantized::linear_prepack_legacy linear_prepack_fp16_legacy linear_unpack.legacy linear_unpack_fp16.legacy",
    "PyTorch has no kernel for it.",
)
refuse(
    "_quantized::_wrapped_linear_prepack _wrapped_quantized_linear_prepacked wrapped_quantized_linear "
    "wrapped_fbgemm_pack_gemm_matrix_fp16 wrapped_fbgemm_linear_fp16_weight",
    "It is internal to Inductor. Export the model before it is compiled.",
)
refuse(
    "sparse::qlinear qlinear_relu qlinear_dynamic qlinear_relu_dynamic qlinear_prepack qlinear_unpack",
    "ONNX has no block-sparse weights. Convert to the dense quantized Linear.",
)
