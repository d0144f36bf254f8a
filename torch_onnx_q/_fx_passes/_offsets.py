"""This pass takes out of a layer what an integer kernel cannot hold: an offset, or a zero point that is no code."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._integer_forms import fits_an_integer_matmul, has_parameters_per_row
from torch_onnx_q._fx_passes._layer_on_codes import LayerOnCodes
from torch_onnx_q._graph._aten_views import Arithmetic, WeightedLayer
from torch_onnx_q._graph._fx_nodes import (
    aten,
    calls,
    dtype_of,
    fake_values,
    is_always_one,
    rank_of,
    tensors_in,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight, store_weight
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._views import DequantizeBlocks, dequantizer_of
from torch_onnx_q._ops._weight import Weight


def split_off_offsets(context: Context) -> None:
    """Move the offsets of inputs and weights behind their layers.

    linear(x + a, w)  ->  linear(x, w) + a * sum(w), for an offset per row of x
    layer(x, w + b)   ->  layer(x, w) + b * layer(x, ones), for an offset per channel of w
    """
    for layer in context.views(WeightedLayer):
        _split_off_the_inputs(context.program, layer)
    for layer in context.views(WeightedLayer):
        _split_off_the_weights(context.program, layer)


def _without_offset(weight: Weight) -> tuple[Weight, Tensor | None]:
    scale, zero_point, offset = weight.parameters
    if zero_point is not None and zero_point.dtype != weight.code_type:
        shift = -zero_point.float() * scale.float()
        zero_point, offset = None, shift if offset is None else offset + shift
    return dataclasses.replace(weight, zero_point=zero_point, offset=None), offset


def _weight_for_integer_kernels(program: Program, layer: WeightedLayer, x: fx.Node) -> Weight | None:
    """Return the layer's weight, if only offsets keep the layer from integer kernels."""
    weight, source = find_weight(program, layer.weight, layer.node), dequantizer_of(x)
    if weight is None or source is None or dtype_of(source.codes) not in (torch.uint8, torch.int8):
        return None
    plain, offset = _without_offset(weight)
    is_per_channel = offset is None or offset.numel() == len(offset)
    return weight if len(weight.sizes) > 1 and plain.fits_integer_kernels() and is_per_channel else None


def _split_off_the_inputs(program: Program, layer: WeightedLayer) -> None:
    added = Arithmetic.match(layer.x) if calls(layer.x, aten.add.Tensor) and not layer.x.kwargs else None
    x = layer.x if added is None else added.left
    if not layer.is_linear or (weight := _weight_for_integer_kernels(program, layer, x)) is None:
        return
    add, offset = functools.partial(program.call, layer.node), None
    if added is not None:
        is_one_number = all(
            is_always_one(size) for tensor in tensors_in(fake_values(added.right)) for size in tensor.shape
        )
        offset = added.right if is_one_number and rank_of(added.node) == rank_of(x) else None
    elif (source := DequantizeBlocks.match(x)) and has_parameters_per_row(source):
        x, offset = _split_off_offset(add, source)
    if offset is not None:
        sums = program.constant(weight.values().sum(1), weight.part("sums"))
        matmul = add(aten.linear.default, x, layer.weight, layer.bias)
        program.replace(layer.node, add(aten.add.Tensor, matmul, add(aten.mul.Tensor, sums, offset)))


def _split_off_offset(add: Callable[..., fx.Node], source: DequantizeBlocks) -> tuple[fx.Node, fx.Node | None]:
    """Split a dequantizer into values that have a code for zero, and the offset that they lack."""
    zero_point, offset = source.zero_point, source.offset
    if zero_point is not None and dtype_of(zero_point).is_floating_point:
        shift = add(aten.mul.Tensor, zero_point, source.scale)
        zero_point, offset = None, add(aten.sub.Tensor, offset, shift) if offset else add(aten.neg.default, shift)
    if offset is None:
        return source.node, None
    return add(_ops.dequantize_blocks, source.codes, source.scale, zero_point, None), offset


def _split_off_the_weights(program: Program, layer: WeightedLayer) -> None:
    if (weight := _weight_for_integer_kernels(program, layer, layer.x)) is None:
        return
    plain, offset = _without_offset(weight)
    source = dequantizer_of(layer.x)
    if offset is None or source is None or not fits_an_integer_matmul(LayerOnCodes(layer, plain, source)):
        return
    add = functools.partial(program.call, layer.node)

    def with_weight(other: Weight, bias: fx.Node | None) -> fx.Node:
        return add(layer.node.target, layer.x, store_weight(program, layer.node, other), bias, *layer.settings)

    ones = Weight.of(weight.part("ones"), torch.ones((1, *weight.sizes[1:]), dtype=torch.int8), 1.0)
    per_channel = program.constant(offset.float().reshape(along(0, len(weight.sizes) - 1)), weight.part("offset"))
    correction = add(aten.mul.Tensor, with_weight(ones, None), per_channel)
    program.replace(layer.node, add(aten.add.Tensor, with_weight(plain, layer.bias), correction))
