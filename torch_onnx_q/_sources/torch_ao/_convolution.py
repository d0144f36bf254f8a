"""Convolutions on packed weights, static and dynamic."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._execution._calls import Function
from torch_onnx_q._graph._fx_nodes import example_size
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._sources.torch_ao._linear import Activation, identity
from torch_onnx_q._sources.torch_ao._packed_layers import layer_of
from torch_onnx_q._sources.torch_ao._table import operator
from torch_onnx_q._tracing._packed import Packed
from torch_onnx_q._tracing._table import Check
from torch_onnx_q._tracing._trace import current, decided, untraced
from torch_onnx_q._tracing._values import Scalar, dequantize, dequantize_weight, params, quantize

quantized = torch.ops.quantized
_STATIC_CONV = "QDQ Conv"


def _convolve(x: Tensor, packed: Packed, dynamic: bool = False) -> Tensor:
    layer, axes = layer_of(packed), x.dim() - 2
    weight = layer.weight_in_1d if layer.integer_weight.codes.dim() > x.dim() else layer.integer_weight
    if not dynamic:
        layer.meets_all_codes()
    transposed = bool(packed.transpose())
    stride, padding, dilation = packed.stride()[-axes:], packed.padding()[-axes:], packed.dilation()[-axes:]
    settings = (
        stride,
        padding,
        dilation,
        transposed,
        packed.output_padding()[-axes:] if transposed else [0] * axes,
        packed.groups(),
    )
    if transposed:
        batch = 1 if decided(x.shape[0] == 1) else 2  # Some kernels get only the first sample right.
        _refuse_if_kernel_is_wrong([batch, *map(example_size, x.shape[1:])], packed, weight, settings, dynamic)
    return torch.ops.aten.convolution(x, dequantize_weight(weight), layer.stored_bias(), *settings)


def _refuse_if_kernel_is_wrong(
    shape: list[int], packed: Packed, weight: Weight, settings: Sequence[object], dynamic: bool
) -> None:
    """Each engine's transposed convolution returns garbage for some shapes, and which ones depends on the CPU."""
    name, bias = f"conv_transpose{len(shape) - 2}d", layer_of(packed).bias
    with untraced():
        codes = torch.randint(128, shape, generator=torch.Generator().manual_seed(0))  # 7 bits cannot saturate.
        codes.view(-1)[0], codes.view(-1)[-1] = 0, 127
        x = (codes - 64) / 32
        expected = torch.ops.aten.convolution(x, weight.values(), bias, *settings)
        if dynamic:
            step, actual = 1 / 32, _second_call(f"{name}_dynamic", x, packed.real, True)
            actual, expected = actual.clamp(-1.9, 1.9), expected.clamp(-1.9, 1.9)
        else:
            step = float(expected.abs().max()) / 120 or 1.0
            probe = torch.quantize_per_tensor(x, 1 / 32, 64, torch.quint8)
            actual = _second_call(name, probe, packed.real, step, 128).dequantize()
        if actual.shape != expected.shape or (actual - expected).abs().max() > 4 * step:
            raise Unsupported(
                f"PyTorch's own kernel returns wrong values for this layer under the {torch.backends.quantized.engine} "
                "engine, so the model that you validated is broken. Quantize under another engine."
            )


def _second_call(name: str, *args: object) -> Tensor:
    """Some kernels read memory that they never set. That can hold zeros at first, and then the last call's sums."""
    kernel = getattr(quantized, name)
    kernel(*args)
    return kernel(*args)


@operator("quantized::conv1d conv2d conv3d _quantized::conv2d", _STATIC_CONV)
@operator("quantized::conv1d_relu conv2d_relu conv3d_relu _quantized::conv2d_relu", _STATIC_CONV, then=torch.relu)
@operator("quantized::conv_transpose1d conv_transpose2d conv_transpose3d", "QDQ ConvTranspose")
@operator("_quantized::conv_transpose1d conv_transpose2d", "QDQ ConvTranspose")
def _static_conv(x: Tensor, packed: Packed, *rest: Scalar, then: Activation = identity) -> Tensor:
    # The older overloads repeat the stride and so on before the output's parameters. PyTorch ignores those.
    *_, scale, zero_point = rest
    output = params(x).rescaled(scale, zero_point).derived(channels_last=True)
    return quantize(then(_convolve(dequantize(x), packed)), output)


@operator("quantized::conv2d_add", "Conv, Add, QuantizeLinear")
@operator("quantized::conv2d_add_relu", "Conv, Add, QuantizeLinear", then=torch.relu)
def _conv_add(
    x: Tensor, other: Tensor, packed: Packed, scale: Scalar, zero_point: Scalar, then: Activation = identity
) -> Tensor:
    return quantize(then(_convolve(dequantize(x), packed) + dequantize(other)), params(x).rescaled(scale, zero_point))


def _dynamic_conv(x: Tensor, packed: Packed, reduce_range: bool, *, kernel: Function) -> Tensor:
    current().warn("PyTorch's dynamic convolution clips its output to the range of its input. The file does too.")
    sizes = list(layer_of(packed).integer_weight.codes.shape[2:])[2 - x.dim() :]
    dilation, padding = packed.dilation()[-len(sizes) :], packed.padding()[-len(sizes) :]
    reach = [(size - 1) * step + 2 * pad + 2 for size, step, pad in zip(sizes, dilation, padding)]
    levels = layer_of(packed).levels(reduce_range, kernel, [2, int(x.shape[1]), *reach])
    codes, scale, zero_point = _ops.quantize_dynamic(x, levels, True)
    y = _convolve(_ops.dequantize_blocks(codes, scale, zero_point, None), packed, dynamic=True)
    return _ops.dequantize_blocks(
        _ops.quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8), scale, zero_point, None
    )


for _kind, _form in (("conv", "QLinearConv"), ("conv_transpose", "ConvTranspose")):
    for _name in (f"{_kind}{rank}d_dynamic" for rank in (1, 2, 3)):
        _row = operator(
            f"quantized::{_name}",
            f"Range of the input, {_form}",
            check=Check.BOTH_ENDS,
            kernel=getattr(quantized, _name),
        )
        _row(_dynamic_conv)
