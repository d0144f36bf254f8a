"""This pass rewrites transposed convolutions whose windows do not overlap: ONNX Runtime has no integer kernel."""

import functools
import math
import operator

from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._folding import constant_value
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, only_user, rank_of, shape_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight, store_weight
from torch_onnx_q._ops._views import Dequantize, Quantize, named_arguments
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._repairs import per_axis


def upsample_by_pointwise_convolution(context: Context) -> None:
    """Replace quantize(conv_transpose(x)) with stride = window by depth_to_space(quantize(1x1 convolution(x)))."""
    program = context.program
    for layer in context.views(WeightedLayer):
        quantizer = Quantize.match(only_user(layer.node))
        if not layer.is_transposed or quantizer is None or not Dequantize.match(layer.x):
            continue
        weight = find_weight(program, layer.weight, layer.node)
        if weight is None or not weight.fits_integer_kernels(axis=1) or not _tiles(layer, weight):
            continue
        values = None if layer.bias is None else constant_value(program, layer.bias)
        if layer.bias is not None and values is None:
            continue
        window, add = weight.sizes[2:], functools.partial(program.call, layer.node)
        bias = None if values is None else program.constant(values.repeat(math.prod(window)), weight.bias_name)
        kernel = store_weight(program, layer.node, weight.map(functools.partial(_pointwise, window)))
        ones, zeros = [1] * len(window), [0] * len(window)
        deep = add(aten.convolution.default, layer.x, kernel, bias, ones, zeros, ones, False, zeros, 1)
        codes = add(_ops.quantize, deep, *quantizer.settings)
        program.replace(quantizer.node, _depth_to_space(program, layer.node, codes, window))


def _tiles(layer: WeightedLayer, weight: Weight) -> bool:
    window, given = list(weight.sizes[2:]), layer.window
    is_plain = given.groups == 1 and set(given.dilation) == {1} and rank_of(layer.x) == len(weight.sizes)
    is_padded = any(given.padding) or any(named_arguments(layer.node)["output_padding"])
    return is_plain and not is_padded and list(per_axis(given.stride, len(window))) == window and math.prod(window) > 1


def _pointwise(window: tuple[int, ...], part: Tensor) -> Tensor:
    """Rearrange codes or a parameter. `[inputs, outputs, *window]`  ->  `[window * outputs, inputs, 1, ...]`"""
    if part.numel() == 1:
        return part
    rows = part.expand(-1, -1, *window).movedim(1, -1).flatten(1).T
    return rows.reshape(*rows.shape, *[1] * len(window))


def _depth_to_space(program: Program, anchor: fx.Node, codes: fx.Node, window: tuple[int, ...]) -> fx.Node:
    """Move depth to space with channels last, as the runtime has them. Unlike DepthToSpace, that copies byte runs."""
    add, spatial = functools.partial(program.call, anchor), len(window)
    batch, _, *sizes = (program.size(anchor, codes, axis) for axis in range(2 + spatial))
    channels = shape_of(codes)[1] // math.prod(window)
    image = add(aten.permute.default, codes, [0, *range(2, 2 + spatial), 1])
    if spatial > 1:
        image = add(aten.reshape.default, image, [batch, *sizes, *window[:-1], window[-1] * channels])
        in_turn = [axis for first in range(1, spatial + 1) for axis in (first, first + spatial)]
        image = add(aten.permute.default, image, [0, *in_turn])
    grown = [
        size * factor if isinstance(size, int) else add(operator.mul, size, factor)
        for size, factor in zip(sizes, window)
    ]
    image = add(aten.reshape.default, image, [batch, *grown, channels])
    return add(aten.permute.default, image, [0, spatial + 1, *range(1, spatial + 1)])
