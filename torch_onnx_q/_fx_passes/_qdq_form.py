"""This form puts a layer between DequantizeLinear and QuantizeLinear, which runtimes fuse into one integer kernel."""

import dataclasses
import functools
from typing import cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._folding import constant_value
from torch_onnx_q._fx_passes._layer_on_codes import LARGEST_BIAS, LayerOnCodes
from torch_onnx_q._fx_passes._saturation import for_any_cpu
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, module_path, only_user, rank_of
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._views import Dequantize, Quantize
from torch_onnx_q._ops._weight import Weight


def dequantized_by_channel(program: Program, anchor: fx.Node, weight: Weight, axis: int) -> fx.Node:
    if weight.zero_point is None:  # Newer releases of ONNX Runtime fuse no Gemm whose weight has none.
        weight = dataclasses.replace(weight, zero_point=torch.zeros_like(weight.scales, dtype=weight.code_type))
    return program.call(anchor, _ops.dequantize_channels, *weight.stored_as_vectors(program.constant), axis)


def as_qdq(context: Context, layer: LayerOnCodes) -> bool:
    call, quantizer = layer.call, output_quantizer(layer)
    if quantizer is None or call.is_transposed:
        return False
    if (fitted := with_integer_bias(context, layer, quantizer, _tolerated_share_of_a_step(call, quantizer))) is None:
        return False
    weight, bias = fitted
    write_qdq(context.program, call, for_any_cpu(context, weight, call.node, layer.highest_code), bias)
    return True


def output_quantizer(layer: LayerOnCodes) -> Quantize | None:
    """Return the quantizer after a layer whose input and output have static qparams and one type."""
    quantizer = Quantize.match(only_user(layer.node))
    if quantizer is None or not isinstance(layer.input, Dequantize):
        return None
    return quantizer if quantizer.dtype == dtype_of(layer.input.codes) else None


def write_qdq(program: Program, call: WeightedLayer, weight: Weight, bias: fx.Node | None) -> None:
    """Write a layer that has an `output_quantizer` in QDQ form."""
    call.node.meta.pop(LABELS, None)  # The fused kernel has no such value.
    kernel = dequantized_by_channel(program, call.node, weight, call.output_axis)
    if not call.is_linear or rank_of(call.x) == 2:
        program.replace(call.node, program.call(call.node, call.node.target, call.x, kernel, bias, *call.settings))
        return
    # Gemm takes matrices only. Reshaping the codes on both sides keeps the pattern whole.
    source, quantizer = Dequantize.of(call.x), Quantize.of(cast(fx.Node, only_user(call.node)))
    add, (outputs, inputs) = functools.partial(program.call, call.node), weight.sizes
    leading = [program.size(call.node, source.codes, axis) for axis in range(rank_of(call.x) - 1)]
    rows = add(aten.reshape.default, source.codes, [-1, inputs])
    matmul = add(aten.linear.default, add(_ops.dequantize, rows, source.scale, source.zero_point), kernel, bias)
    codes = add(_ops.quantize, matmul, *quantizer.settings)
    program.replace(quantizer.node, add(aten.reshape.default, codes, [*leading, outputs]))


def with_integer_bias(
    context: Context, layer: LayerOnCodes, quantizer: Quantize, share_of_a_step: float
) -> tuple[Weight, fx.Node | None] | None:
    """Return the weight to use and the bias dequantized from int32, or None if that moves an output too far."""
    program, input_scale = context.program, torch.tensor(layer.input.scale)
    if layer.call.bias is not None:
        values = constant_value(program, layer.call.bias)
    elif layer.call.is_linear or layer.call.is_transposed:
        return layer.weight, None
    else:  # PyTorch's exporter would give the convolution a float bias of zeros, which keeps it in float.
        values = torch.zeros(layer.weight.sizes[0])
    if values is None or values.dim() != 1 or layer.weight.scales.numel() not in (1, len(values)):
        return None
    weight = _with_room_for_bias(context, layer, values, input_scale, quantizer.scale)
    if weight is None:
        return None
    weight_scale, _ = weight.vectors()
    scale = input_scale * weight_scale
    codes = (values.double() / scale.double()).round()
    if (codes * scale - values).abs().max() > quantizer.scale * share_of_a_step:
        return None
    stored = program.constant(codes.int(), weight.bias_name), program.constant(scale, f"{weight.bias_name}_scale")
    return weight, program.call(layer.node, _ops.dequantize_channels, *stored, None, 0)


def _tolerated_share_of_a_step(layer: WeightedLayer, quantizer: Quantize) -> float:
    """Return how far rounding may move the bias. It must flip few codes, and fewer still where they are coarse."""
    if not layer.is_linear and layer.window.groups != 1:  # It has no other integer form, so it is allowed more.
        return 1 / 8
    return 1 / 32 if quantizer.high - quantizer.low > 31 else 1 / 512


def _with_room_for_bias(
    context: Context, layer: LayerOnCodes, bias: Tensor, input_scale: Tensor, output_step: float
) -> Weight | None:
    """Coarsen each dead channel, whose scale is so small that its bias overflows int32, if no output can tell."""
    weight = layer.weight
    excess = (bias.double().abs() / (input_scale * weight.scales.flatten()).double() / LARGEST_BIAS).clamp(min=1)
    if (excess == 1).all():
        return weight
    if not excess.isfinite().all() or layer.call.is_transposed:
        return None
    factor = excess.log2().ceil().exp2().float().reshape(along(0, len(weight.sizes)))
    zero_point = 0 if weight.zero_point is None else weight.zero_point
    centred = weight.codes.float() - zero_point
    coarse = (centred / factor).round()
    largest_input = input_scale * (2 ** (8 * dtype_of(layer.input.codes).itemsize) - 1)
    worst_error = ((coarse * factor - centred) * weight.scales).abs().flatten(1).sum(1).max() * largest_input
    if worst_error > output_step / 2:
        return None
    context.findings.note(
        "A channel's weights are too small to affect its output, and were rounded so that its bias fits int32.",
        module_path(layer.node),
    )
    name, codes = weight.part("coarsened"), (coarse + zero_point).to(weight.code_type)
    context.result.coarsened_weights.add(name)
    return Weight.affine(name, codes, weight.scales * factor, weight.zero_point)
