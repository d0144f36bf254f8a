"""Convolutions on packed weights, static and dynamic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._operators._linear import Activation, identity, integer_weight
from torch_onnx_q._capture_strategies._packed import Packed
from torch_onnx_q._capture_strategies._table import Check, operator
from torch_onnx_q._capture_strategies._trace import current, known, untraced
from torch_onnx_q._capture_strategies._values import (
    dequantize,
    dequantize_weight,
    params,
    quantize,
)
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import example_size
from torch_onnx_q._graph._weights import Weight

quantized = torch.ops.quantized
_STATIC_CONV = "QDQ Conv"


def _convolve(x: Tensor, packed: Packed, dynamic: bool = False) -> Tensor:
    weight, axes = integer_weight(packed), x.dim() - 2
    if weight.codes.dim() > x.dim():  # A 1-D convolution is packed as a 2-D one.
        with untraced():
            weight = packed.memo.setdefault("1d", weight.map(lambda tensor: tensor.squeeze(2)))
    if not dynamic:
        packed.meets_all_codes()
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
        batch = 1 if known(x.shape[0] == 1) else 2  # Some kernels get only the first sample right.
        _refuse_if_kernel_is_wrong([batch, *map(example_size, x.shape[1:])], packed, weight, settings, dynamic)
    return torch.ops.aten.convolution(x, dequantize_weight(weight), packed.stored_bias(), *settings)


def _refuse_if_kernel_is_wrong(shape: list[int], packed: Packed, weight: Weight, settings: Any, dynamic: bool) -> None:
    """Each engine's transposed convolution returns garbage for some shapes, and which ones depends on the CPU."""
    name, bias = f"conv_transpose{len(shape) - 2}d", packed.weight_and_bias[1]
    with untraced():
        codes = torch.randint(128, shape, generator=torch.Generator().manual_seed(0))  # 7 bits cannot saturate.
        codes.view(-1)[0], codes.view(-1)[-1] = 0, 127
        x = (codes - 64) / 32
        expected = torch.ops.aten.convolution(
            x, _ops.dequantize_blocks(weight.codes, *weight.parameters), bias, *settings
        )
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


def _second_call(name: str, *args: Any) -> Tensor:
    """Some kernels read memory that they never set. That can hold zeros at first, and then the last call's sums."""
    kernel = getattr(quantized, name)
    kernel(*args)
    return kernel(*args)


@operator("quantized::conv1d conv2d conv3d _quantized::conv2d", _STATIC_CONV)
@operator("quantized::conv1d_relu conv2d_relu conv3d_relu _quantized::conv2d_relu", _STATIC_CONV, then=torch.relu)
@operator("quantized::conv_transpose1d conv_transpose2d conv_transpose3d", "QDQ ConvTranspose")
@operator("_quantized::conv_transpose1d conv_transpose2d", "QDQ ConvTranspose")
def _static_conv(x: Tensor, packed: Packed, *rest: Any, then: Activation = identity) -> Tensor:
    # The older overloads repeat the stride and so on before the output's parameters. PyTorch ignores those.
    output = params(x).rescaled(*rest[-2:]).but(channels_last=True)
    return quantize(then(_convolve(dequantize(x), packed)), output)


@operator("quantized::conv2d_add", "Conv, Add, QuantizeLinear")
@operator("quantized::conv2d_add_relu", "Conv, Add, QuantizeLinear", then=torch.relu)
def _conv_add(x: Tensor, other: Tensor, packed: Packed, *output: Any, then: Activation = identity) -> Tensor:
    return quantize(then(_convolve(dequantize(x), packed) + dequantize(other)), params(x).rescaled(*output))


def _dynamic_conv(x: Tensor, packed: Packed, reduce_range: bool, *, kernel: Any) -> Tensor:
    current().warn("PyTorch's dynamic convolution clips its output to the range of its input. The file does too.")
    sizes = list(integer_weight(packed).codes.shape[2:])[2 - x.dim() :]
    reach = [(size - 1) * step + 2 * pad + 2 for size, step, pad in zip(sizes, *_last(packed, x.dim() - 2))]
    levels = packed.levels(reduce_range, kernel, [2, int(x.shape[1]), *reach])
    codes, scale, zero_point = _ops.quantize_dynamic(x, levels, True)
    y = _convolve(_ops.dequantize_blocks(codes, scale, zero_point, None), packed, dynamic=True)
    return _ops.dequantize_blocks(
        _ops.quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8), scale, zero_point, None
    )


def _last(packed: Packed, axes: int) -> tuple[list[int], list[int]]:
    return packed.dilation()[-axes:], packed.padding()[-axes:]


for _name in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"):
    _form = "Range of the input, " + ("ConvTranspose" if "transpose" in _name else "QLinearConv")
    _kernel = getattr(quantized, f"{_name}_dynamic")
    operator(f"quantized::{_name}_dynamic", _form, check=Check.BOTH_ENDS, kernel=_kernel)(_dynamic_conv)
