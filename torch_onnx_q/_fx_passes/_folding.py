"""This pass folds the constant arithmetic after a quantized layer into its scales and its bias."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Arithmetic, FrozenBatchNorm, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, calls, only_user, rank_of, shape_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight, store_weight
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._views import Dequantize
from torch_onnx_q._ops._weight import Weight


def constant_value(program: Program, node: fx.Node) -> Tensor | None:
    """Return the value of light arithmetic on constants, or None for any other node."""
    return program.computed(node, lambda call: _upstream.has_schema(call.target) and not WeightedLayer.match(call))


class ChannelStep(NamedTuple):
    """A `ChannelStep` computes `result` as `source * factor + shift`, with a factor and a shift per channel."""

    factor: Tensor | int
    shift: Tensor | int
    result: fx.Node


def norm_step(program: Program, norm: FrozenBatchNorm) -> ChannelStep | None:
    gain = 1 if norm.gain is None else constant_value(program, norm.gain)
    shift = 0 if norm.shift is None else constant_value(program, norm.shift)
    mean, variance = constant_value(program, norm.mean), constant_value(program, norm.variance)
    result = only_user(norm.node)
    if gain is None or shift is None or mean is None or variance is None or not calls(result, operator.getitem):
        return None
    factor = (gain.double() if isinstance(gain, Tensor) else gain) / (variance.double() + norm.eps).sqrt()
    return ChannelStep(factor, shift - mean * factor, result)


def _arithmetic_step(program: Program, step: Arithmetic, axis: int) -> ChannelStep | None:
    """Read arithmetic with a constant as a step. `axis` is that of the channels, counted from the end."""
    value = constant_value(program, step.right) if isinstance(step.right, fx.Node) else None
    if not isinstance(value, Tensor) or not -axis <= value.dim() <= rank_of(step.left):
        return None
    if value.numel() != value.shape[axis] or value.numel() != shape_of(step.left)[axis]:
        return None
    value = value.flatten().double()
    if step.node.target is aten.add.Tensor:
        return ChannelStep(1, value, step.node)
    return ChannelStep(value if step.node.target is aten.mul.Tensor else 1 / value, 0, step.node)


def _next_step(program: Program, source: fx.Node, axis: int) -> ChannelStep | None:
    user = only_user(source)
    if user is None or user.kwargs:
        return None
    if (norm := FrozenBatchNorm.match(user)) and norm.x is source and axis % rank_of(source) == 1:
        return norm_step(program, norm)
    if (step := Arithmetic.match(user)) and step.left is source and len(user.args) == 2:
        return _arithmetic_step(program, step, axis)
    return None


def foldable_weight(program: Program, layer: WeightedLayer) -> tuple[Weight, Tensor] | None:
    """Return the weight and the bias of a layer on codes, if arithmetic can be folded into them."""
    weight = find_weight(program, layer.weight, layer.node)
    if weight is None or layer.is_transposed or not weight.fits_integer_kernels() or not Dequantize.match(layer.x):
        return None
    bias = torch.zeros(weight.sizes[0]) if layer.bias is None else constant_value(program, layer.bias)
    return None if bias is None else (weight, bias)


def fold_channel_arithmetic(context: Context) -> None:
    """Replace batch_norm(conv(x, w) / s + b) by conv(x, w', b'), where w' has the codes of w and other scales."""
    program = context.program
    for layer in context.views(WeightedLayer):
        if (found := foldable_weight(program, layer)) is None:
            continue
        weight, shift = found
        channels, rank = weight.sizes[0], len(weight.sizes)
        factor, last = torch.ones(channels, dtype=torch.float64), layer.node
        while step := _next_step(program, last, -1 if layer.is_linear else 1 - rank):
            factor, shift, last = factor * step.factor, shift * step.factor + step.shift, step.result
        if last is layer.node or not (factor.isfinite() & (factor > 0)).all():
            continue
        scale = (weight.scales * factor.reshape(along(0, rank))).float()
        values = store_weight(program, last, Weight.affine(weight.name, weight.codes, scale, weight.zero_point))
        bias = program.constant(shift.float(), weight.bias_name)
        folded = program.call(last, layer.node.target, layer.x, values, bias, *layer.settings)
        folded.meta["nn_module_stack"] = layer.node.meta.get("nn_module_stack")
        program.replace(last, folded)
