"""These forms write layers as explicit integer operators, where no runtime would fuse them from QDQ."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._layer_on_codes import LARGEST_BIAS, LayerOnCodes
from torch_onnx_q._fx_passes._saturation import highest_dynamic_code, storable
from torch_onnx_q._fx_passes._tolerance import count_of
from torch_onnx_q._graph._aten_views import Window
from torch_onnx_q._graph._fx_nodes import aten, calls, dtype_of, is_always_one, only_user, rank_of, shape_of, source_of
from torch_onnx_q._ops._views import Dequantize, DequantizeBlocks, QuantizeBlocks, QuantizeDynamic
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._repairs import per_axis

_TO_THE_END = 2**63 - 1
_LARGE_IMAGE = 48 * 48


def as_integer_matmul(context: Context, layer: LayerOnCodes) -> bool:
    if not layer.call.is_linear or not fits_an_integer_matmul(layer):
        return False
    context.program.replace(layer.node, _integer_matmul(context, layer, layer.weight, layer.input.codes))
    return True


def has_parameters_per_row(source: DequantizeBlocks, row_axes: int = 1) -> bool:
    """Tell whether the qparams are per row or per tensor. A row takes up the last `row_axes` axes."""
    parameters = filter(None, (source.scale, source.zero_point, source.offset))
    return all(is_always_one(size) for parameter in parameters for size in shape_of(parameter)[-row_axes:])


def fits_an_integer_matmul(layer: LayerOnCodes) -> bool:
    """Tell whether to use an integer matmul. To beat float, a convolution needs many channels and a small window."""
    call, sizes = layer.call, layer.weight.sizes
    if call.is_linear:
        return len(sizes) == 2 and _has_codes_for_rows(layer.input, row_axes=1)
    _, channels, *window = sizes
    is_worthwhile = (channels >= 16 or calls(only_user(call.node), _ops.quantize)) and math.prod(window) <= 27
    is_plain = not call.is_transposed and call.window.groups == 1 and rank_of(call.x) == len(sizes)
    return (
        is_worthwhile
        and is_plain
        and not _loses_to_float(layer)
        and _has_codes_for_rows(layer.input, row_axes=1 + len(window))
    )


def _loses_to_float(layer: LayerOnCodes) -> bool:
    # Copying windows pays off from 64 outputs, and scaling the sums from 256 terms. A small image costs little.
    # Over float, a 3x3 layer takes 1.1 to 1.4 at 16 channels, 0.7 to 1.0 at 64, and 0.5 to 0.9 from 128.
    outputs, channels, *window = layer.weight.sizes
    pays_off = channels * math.prod(window) >= 256 and (outputs >= 64 or math.prod(window) == 1)
    return not pays_off and count_of(shape_of(layer.node)[2:]) >= _LARGE_IMAGE


def _has_codes_for_rows(source: Dequantize | DequantizeBlocks, row_axes: int) -> bool:
    if isinstance(source, Dequantize):
        return True
    is_fractional = source.zero_point is not None and dtype_of(source.zero_point).is_floating_point
    return source.offset is None and not is_fractional and has_parameters_per_row(source, row_axes)


def _integer_matmul(context: Context, layer: LayerOnCodes, weight: Weight, codes: fx.Node) -> fx.Node:
    """Return the matmul of `codes`, which have the qparams of the layer's input, and an `[N, K]` weight."""
    program, source = context.program, layer.input
    zero_point: fx.Node | None
    if isinstance(source, Dequantize):
        scale = program.constant(torch.tensor(source.scale), weight.part("input_scale"))
        zeros = torch.tensor(source.zero_point, dtype=dtype_of(codes))
        zero_point = program.constant(zeros, weight.part("input_zero_point"))
    else:
        scale, zero_point = source.scale, source.zero_point
    stored = storable(context, weight.permute((1, 0)), layer.node, layer.highest_code)
    return program.call(layer.node, _ops.integer_matmul, codes, scale, zero_point, *stored, layer.call.bias)


def as_patch_matmul(context: Context, layer: LayerOnCodes) -> bool:
    """Lay each window's codes out as a row."""
    if layer.call.is_linear or not fits_an_integer_matmul(layer):
        return False
    window = layer.weight.sizes[2:]
    spatial = len(window)
    channels_last, channels_first = [0, *range(2, 2 + spatial), 1], [0, spatial + 1, *range(1, spatial + 1)]
    add = functools.partial(context.program.call, layer.node)
    image = add(aten.permute.default, layer.input.codes, channels_last)
    rows = _windows_as_rows(add, image, window, layer.call.window, layer.input.zero_point)
    flat = layer.weight.permute(channels_last).map(lambda tensor: tensor.flatten(1))
    context.program.replace(
        layer.node, add(aten.permute.default, _integer_matmul(context, layer, flat, rows), channels_first)
    )
    return True


def _windows_as_rows(
    add: Callable[..., fx.Node],
    image: fx.Node,
    lengths: Sequence[int],
    window: Window,
    zero_point: fx.Node | int | None,
) -> fx.Node:
    """Return each window of a channels-last image as a row."""
    stride, padding, dilation = (
        per_axis(values, len(lengths)) for values in (window.stride, window.padding, window.dilation)
    )
    if any(padding):
        both_sides = [amount for pad in reversed(padding) for amount in (pad, pad)]
        image = _padded(add, image, [0, 0, *both_sides], zero_point)
    for axis in reversed(range(len(lengths))):
        reach = (lengths[axis] - 1) * dilation[axis]
        parts = []
        for start in range(0, reach + 1, dilation[axis]):
            end = _TO_THE_END if start == reach else start - reach
            parts.append(add(aten.slice.Tensor, image, axis + 1, start, end, stride[axis]))
        image = add(aten.cat.default, parts, -1)
    return image


def _padded(
    add: Callable[..., fx.Node], codes: fx.Node, amounts: list[int], zero_point: fx.Node | int | None
) -> fx.Node:
    if not isinstance(zero_point, fx.Node):
        return add(aten.constant_pad_nd.default, codes, amounts, zero_point or 0)
    # The operator pads with a number, and this zero point is a tensor.
    wide_codes, zero = (add(aten._to_copy.default, part, dtype=torch.int32) for part in (codes, zero_point))
    padded = add(aten.constant_pad_nd.default, add(aten.sub.Tensor, wide_codes, zero), amounts, 0)
    return add(aten._to_copy.default, add(aten.add.Tensor, padded, zero), dtype=dtype_of(codes))


def as_requantizing_conv(context: Context, layer: LayerOnCodes) -> bool:
    """Rewrite a dynamic convolution, whose output is quantized with its input's qparams."""
    source, quantizer, weight = layer.input, QuantizeBlocks.match(only_user(layer.node)), layer.weight
    if layer.node.target is not aten.convolution.default or layer.call.is_transposed or quantizer is None:
        return False
    same_qparams = quantizer.scale is source.scale and quantizer.zero_point is source.zero_point
    if not same_qparams or (quantizer.low, quantizer.high, quantizer.dtype) != (0, 255, torch.uint8):
        return False
    # With a smaller scale, a bias that fits int32 could not span the output's range.
    if not weight.scales.min() > 255 / LARGEST_BIAS or weight.zero_point is not None:
        return False
    ranged = QuantizeDynamic.match(source_of(source.codes)) if calls(source.codes, operator.getitem) else None
    stored = storable(context, weight, layer.node, 255 if ranged is None else highest_dynamic_code(ranged.levels))
    x, window = (source.codes, source.scale, source.zero_point), layer.call.window
    settings = (layer.call.bias, window.stride, window.padding, window.dilation, window.groups)
    context.program.replace(
        quantizer.node, context.program.call(layer.node, _ops.requantizing_conv, *x, *stored, *settings)
    )
    return True
