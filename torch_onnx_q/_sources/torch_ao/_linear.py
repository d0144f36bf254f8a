"""These rows record linear layers on packed weights: dynamic, float16 and static."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._calls._operators import Function
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._table import Check, Trait
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import (
    Params,
    Scalar,
    dequantize,
    dequantize_weight,
    name_of,
    number,
    params,
    quantize,
)
from torch_onnx_q._sources.torch_ao._kernel_faults import refuse_if_bias_wraps
from torch_onnx_q._sources.torch_ao._packed_layers import as_floats, layer_of
from torch_onnx_q._sources.torch_ao._table import operator, refuse

quantized = torch.ops.quantized
Activation = Callable[[Tensor], Tensor]
_DYNAMIC = "Range of the input, QuantizeLinear, MatMulInteger"
_HALF = "MatMul on a float16 weight"
_STATIC_LINEAR = "QDQ Gemm"
_FLOAT16_MAX = 65504.0


def identity(x: Tensor) -> Tensor:
    return x


def linear_levels(packed: Packed, reduce_range: bool, kernel: Function = quantized.linear_dynamic) -> int:
    return layer_of(packed).levels(reduce_range, kernel, [4, layer_of(packed).integer_weight.codes.shape[1]])


dynamic = functools.partial(operator, check=Check.INPUTS_AND_OUTPUTS, traits=Trait.DYNAMIC)


@dynamic("quantized::linear_dynamic _quantized::linear_dynamic", _DYNAMIC)
@dynamic("quantized::linear_relu_dynamic", f"{_DYNAMIC}, Relu", relu=True)
@operator("quantized::linear_dynamic_fp16", _HALF, check=Check.INPUTS_AND_OUTPUTS)
@operator("quantized::linear_relu_dynamic_fp16", f"{_HALF}, Relu", check=Check.INPUTS_AND_OUTPUTS, relu=True)
def dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False, *, relu: bool = False) -> Tensor:
    layer = layer_of(packed)
    if isinstance(layer.weight, Weight):
        kernel = quantized.linear_relu_dynamic if relu else quantized.linear_dynamic
        levels = linear_levels(packed, reduce_range, kernel)
        if layer.has_fused_relu is None:
            layer.has_fused_relu = relu
        elif layer.has_fused_relu != relu:
            _refuse_if_relu_sticks(packed, layer.weight)
        y = _ops.dynamic_linear(x, *layer.stored_vectors, layer.stored_bias(), levels)
    else:
        y = functional.linear(x, *as_floats(packed))
    return torch.relu(y) if relu else y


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


@operator("quantized::linear_dynamic_fp16_unpacked_weight", _HALF, check=Check.INPUTS_AND_OUTPUTS)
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
def _static_linear(
    x: Tensor, packed: Packed, scale: Scalar, zero_point: Scalar, *, then: Activation = identity
) -> Tensor:
    layer, output = layer_of(packed), params(x).rescaled(scale, zero_point).derived(channels_last=False)

    def on_floats(sample: Tensor) -> Tensor:
        return functional.linear(sample, layer.integer_weight.values(), layer.bias)

    refuse_if_bias_wraps(x, packed, output, quantized.linear, on_floats, axis=-1)
    return quantize(then(_float_linear(x, packed)), output)


def _float_linear(x: Tensor, packed: Packed) -> Tensor:
    layer_of(packed).meets_all_codes()
    return functional.linear(
        dequantize(x), dequantize_weight(layer_of(packed).integer_weight), layer_of(packed).stored_bias()
    )


@operator("quantized::linear_leaky_relu", "MatMulInteger, LeakyRelu, QuantizeLinear")
def _linear_leaky_relu(x: Tensor, packed: Packed, scale: Scalar, zero_point: Scalar, slope: float) -> Tensor:
    return _static_linear(x, packed, scale, zero_point, then=lambda y: functional.leaky_relu(y, slope))


_FLOAT_OUT = "QuantizeLinear, MatMulInteger"


@operator("quantized::linear_with_input_q_dq_qweight_dq_output_fp32", _FLOAT_OUT, check=Check.INPUTS_AND_OUTPUTS)
@operator(
    "quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32",
    _FLOAT_OUT,
    check=Check.INPUTS_AND_OUTPUTS,
    then=torch.relu,
)
def _float_out_linear(
    x: Tensor, scale: Scalar, zero_point: Scalar, packed: Packed, *, then: Activation = identity
) -> Tensor:
    return then(_float_linear(quantize(x, Params(number(scale), number(zero_point), torch.quint8)), packed))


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
