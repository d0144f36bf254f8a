"""These rows record convolutions on packed weights, static and dynamic."""

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._calls._operators import Function
from torch_onnx_q._graph._fx_nodes import example_size
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._table import Check
from torch_onnx_q._recording._trace import current, decided
from torch_onnx_q._recording._values import Params, Scalar, dequantize, dequantize_weight, params, quantize
from torch_onnx_q._sources.torch_ao._kernel_faults import refuse_if_bias_wraps, refuse_if_transposed_kernel_is_wrong
from torch_onnx_q._sources.torch_ao._linear import Activation, identity
from torch_onnx_q._sources.torch_ao._packed_layers import layer_of
from torch_onnx_q._sources.torch_ao._table import operator

quantized = torch.ops.quantized
_STATIC_CONV = "QDQ Conv"


def _convolve(x: Tensor, packed: Packed, output: Params | None) -> Tensor:
    """Record the convolution in float. `output` is None for a dynamic one."""
    layer, axes = layer_of(packed), x.dim() - 2
    weight = layer.weight_in_1d if layer.integer_weight.codes.dim() > x.dim() else layer.integer_weight
    if output is not None:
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
        shape = [batch, *map(example_size, x.shape[1:])]
        refuse_if_transposed_kernel_is_wrong(shape, packed, weight, settings, dynamic=output is None)
    elif output is not None:

        def on_floats(sample: Tensor) -> Tensor:
            return torch.ops.aten.convolution(sample, weight.values(), layer.bias, *settings)

        refuse_if_bias_wraps(x, packed, output, getattr(quantized, f"conv{axes}d"), on_floats, axis=1)
    return torch.ops.aten.convolution(dequantize(x), dequantize_weight(weight), layer.stored_bias(), *settings)


@operator("quantized::conv1d conv2d conv3d _quantized::conv2d", _STATIC_CONV)
@operator("quantized::conv1d_relu conv2d_relu conv3d_relu _quantized::conv2d_relu", _STATIC_CONV, then=torch.relu)
@operator("quantized::conv_transpose1d conv_transpose2d conv_transpose3d", "QDQ ConvTranspose")
@operator("_quantized::conv_transpose1d conv_transpose2d", "QDQ ConvTranspose")
def _static_conv(x: Tensor, packed: Packed, *rest: Scalar, then: Activation = identity) -> Tensor:
    # The older overloads repeat the stride and so on before the output's parameters. PyTorch ignores those.
    *_, scale, zero_point = rest
    output = params(x).rescaled(scale, zero_point).derived(channels_last=True)
    return quantize(then(_convolve(x, packed, output)), output)


@operator("quantized::conv2d_add", "Conv, Add, QuantizeLinear")
@operator("quantized::conv2d_add_relu", "Conv, Add, QuantizeLinear", then=torch.relu)
def _conv_add(
    x: Tensor, other: Tensor, packed: Packed, scale: Scalar, zero_point: Scalar, then: Activation = identity
) -> Tensor:
    output = params(x).rescaled(scale, zero_point)
    return quantize(then(_convolve(x, packed, output) + dequantize(other)), output)


def _dynamic_conv(x: Tensor, packed: Packed, reduce_range: bool, *, kernel: Function) -> Tensor:
    current().warn("PyTorch's dynamic convolution clips its output to the range of its input. The file does too.")
    sizes = list(layer_of(packed).integer_weight.codes.shape[2:])[2 - x.dim() :]
    dilation, padding = packed.dilation()[-len(sizes) :], packed.padding()[-len(sizes) :]
    reach = [(size - 1) * step + 2 * pad + 2 for size, step, pad in zip(sizes, dilation, padding)]
    levels = layer_of(packed).levels(reduce_range, kernel, [2, int(x.shape[1]), *reach])
    codes, scale, zero_point = _ops.quantize_dynamic(x, levels, True)
    y = _convolve(_ops.dequantize_blocks(codes, scale, zero_point, None), packed, None)
    return _ops.dequantize_blocks(
        _ops.quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8), scale, zero_point, None
    )


for _kind, _form in (("conv", "QLinearConv"), ("conv_transpose", "ConvTranspose")):
    for _name in (f"{_kind}{rank}d_dynamic" for rank in (1, 2, 3)):
        _row = operator(
            f"quantized::{_name}",
            f"Range of the input, {_form}",
            check=Check.INPUTS_AND_OUTPUTS,
            kernel=getattr(quantized, _name),
        )
        _row(_dynamic_conv)
