"""Puts linear layers and convolutions between quantized values on integer kernels."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._folding import constant_value
from torch_onnx_q._fx_passes._saturation import for_any_cpu, highest_dynamic_code, storable
from torch_onnx_q._graph._fx_nodes import arguments, calls, module_path, only_user
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import CONVOLUTIONS, Weight, along, find_weight, is_transposed

aten = torch.ops.aten
_LARGEST_BIAS = 2**30  # Leaves room in the int32 accumulator for the products.
_UNEQUAL_ZERO_POINTS = "A convolution whose channels have different zero points needs ONNX Runtime 1.27 or later."


def use_integer_kernels(context: Context) -> None:
    """layer(dequantize(q), dequantize(w), b)  ->  the fastest form that is exact, which is one of:

    QDQ with an int32 bias     if a quantizer follows, as runtimes fuse that into one kernel
    integer_matmul             for any other linear layer or wide convolution; its bias stays float
    requantizing_conv          for a dynamic convolution
    the layer as it is         for any other convolution: float kernels beat ConvInteger
    """
    program = context.program
    for node in context.nodes(aten.linear.default, *CONVOLUTIONS):
        x, source, *_ = arguments(node)
        weight, axis = find_weight(program, source, node), int(is_transposed(node))
        if weight is not None and context.options.target == "tensorrt" and weight.fits_integer_kernels(axis):
            node.update_arg(1, _dequantized(program, node, weight, axis))  # It reads int8 through nothing else.
            continue
        if weight is None or not calls(x, _ops.dequantize, _ops.dequantize_blocks):
            continue
        if not weight.fits_integer_kernels(axis) or x.args[0].meta["val"].dtype not in (torch.uint8, torch.int8):
            continue
        is_linear, following = node.target is aten.linear.default, only_user(node)
        if x.target is _ops.dequantize and context.options.target == "openvino":  # It fuses any QDQ layer.
            node.update_arg(1, _dequantized(program, node, for_any_cpu(context, weight, node, _highest_code(x)), axis))
        elif (
            x.target is _ops.dequantize
            and not axis
            and calls(following, _ops.quantize)
            and _to_qdq(context, node, weight)
        ):
            continue
        elif is_linear and weight.codes.dim() == 2 and context.options.target != "openvino":
            if (product := _integer_matmul(context, node, weight, x.args[0])) is not None:
                program.replace(node, product)
        elif not is_linear and not axis and x.target is _ops.dequantize:
            _to_patch_matmul(context, node, weight)
        elif not axis and x.target is _ops.dequantize_blocks and calls(following, _ops.quantize_blocks):
            _to_requantizing_conv(context, node, weight, x, following)


def _dequantized(program: Program, anchor: fx.Node, weight: Weight, axis: int) -> fx.Node:
    if weight.zero_point is None:  # Newer releases of ONNX Runtime fuse no Gemm whose weight has none.
        weight = dataclasses.replace(weight, zero_point=torch.zeros_like(weight.scale, dtype=weight.codes.dtype))
    return program.call(anchor, _ops.dequantize_channels, *weight.stored_as_vectors(program.constant), axis)


def _highest_code(x: Any) -> int:
    return x.args[0].args[4] if calls(x.args[0], _ops.quantize, _ops.quantize_blocks) else 255


def _to_qdq(context: Context, node: fx.Node, weight: Weight) -> bool:
    program = context.program
    x, _, bias_node, *settings = arguments(node)
    quantizer: Any = only_user(node)
    input_scale, output_step = torch.tensor(x.args[1]), quantizer.args[1]
    if quantizer.args[5] != x.args[0].meta["val"].dtype:
        return False
    bias = []
    if bias_node is not None:
        values = constant_value(program, bias_node)
        if values is None or values.dim() != 1:
            return False
        fitted = _with_room_for_bias(context, node, weight, values, input_scale, output_step)
        if fitted is None:
            return False
        weight, scale = fitted, input_scale * fitted.vectors()[0]
        codes = (values.double() / scale.double()).round()
        # Rounding the bias must flip few codes, and fewer still where they are coarse.
        # A grouped convolution has no other integer form, so it is allowed more.
        share = (
            1 / 8
            if settings and settings[-1] != 1
            else 1 / 32
            if quantizer.args[4] - quantizer.args[3] > 31
            else 1 / 512
        )
        if (codes * scale - values).abs().max() > output_step * share:
            return False
        stored = program.constant(codes.int(), weight.bias_name), program.constant(scale, f"{weight.bias_name}_scale")
        bias = [program.call(node, _ops.dequantize_channels, *stored, None, 0)]
    if settings and weight.zero_point is not None and len(weight.zero_point.unique()) > 1:
        context.findings.note(_UNEQUAL_ZERO_POINTS, module_path(node))
    kernel = _dequantized(program, node, for_any_cpu(context, weight, node, _highest_code(x)), 0)
    if node.target is not aten.linear.default or x.meta["val"].dim() == 2:
        program.replace(node, program.call(node, node.target, x, kernel, *bias or [None], *settings))  # type: ignore
        return True
    # Gemm takes matrices only. Reshaping the codes on both sides keeps the pattern whole.
    leading = [program.size(node, x.args[0], axis) for axis in range(x.meta["val"].dim() - 1)]
    rows = program.call(node, aten.reshape.default, x.args[0], [-1, weight.codes.shape[1]])
    product = program.call(
        node, aten.linear.default, program.call(node, _ops.dequantize, rows, *x.args[1:]), kernel, *bias
    )
    codes = program.call(node, _ops.quantize, product, *quantizer.args[1:])
    program.replace(quantizer, program.call(node, aten.reshape.default, codes, [*leading, len(weight.codes)]))
    return True


def _with_room_for_bias(
    context: Context, node: fx.Node, weight: Weight, bias: Tensor, input_scale: Tensor, output_step: float
) -> Weight | None:
    """A dead channel has so small a scale that its bias overflows int32. Coarsen it, if no output can tell."""
    shape = along(0, weight.codes.dim())
    excess = (bias.double().abs() / (input_scale * weight.scale.flatten()).double() / _LARGEST_BIAS).clamp(min=1)
    if not excess.isfinite().all():
        return None
    if (excess == 1).all():
        return weight
    factor = excess.log2().ceil().exp2().float().reshape(shape)
    centred = weight.codes.float() - (0 if weight.zero_point is None else weight.zero_point)
    coarse = (centred / factor).round()
    worst_error = ((coarse * factor - centred) * weight.scale).abs().flatten(1).sum(1).max() * input_scale * 255
    if worst_error > output_step / 2:
        return None
    context.findings.note(
        "A channel's weights are too small to affect its output, and were rounded so that its bias fits int32.",
        module_path(node),
    )
    codes = (coarse + (0 if weight.zero_point is None else weight.zero_point)).to(weight.codes.dtype)
    return Weight(weight.part("coarsened"), codes, weight.scale * factor, weight.zero_point)


def _integer_matmul(context: Context, node: fx.Node, weight: Weight, codes: Any) -> fx.Node | None:
    """The product of `codes`, which have the parameters of the layer's input, and an `[N, K]` weight."""
    program = context.program
    x, _, bias, *_ = arguments(node)
    _, scale, zero_point, *offset = arguments(x)
    if x.target is _ops.dequantize:
        scale = program.constant(torch.tensor(scale), weight.part("input_scale"))
        zero_point = program.constant(
            torch.tensor(zero_point, dtype=codes.meta["val"].dtype), weight.part("input_zero_point")
        )
    else:
        shapes = [parameter.meta["val"].shape for parameter in (scale, zero_point) if parameter is not None]
        fractional = zero_point is not None and zero_point.meta["val"].is_floating_point()
        if offset != [None] or fractional or any(shape and shape[-1] != 1 for shape in shapes):
            return None
    stored = storable(context, weight.permute((1, 0)), node, _highest_code(x))
    return program.call(node, _ops.integer_matmul, codes, scale, zero_point, *stored, bias)


def _to_patch_matmul(context: Context, node: fx.Node, weight: Weight) -> None:
    """Lay each window's codes out as a row. With many channels, that and an integer matmul beat a float kernel."""
    x, _, _, stride, padding, dilation, *_, groups = arguments(node)
    channels, window = weight.codes.shape[1], weight.codes.shape[2:]
    worthwhile = channels >= 16 or calls(only_user(node), _ops.quantize)
    if groups != 1 or not worthwhile or window.numel() > 27 or x.meta["val"].dim() != weight.codes.dim():
        return
    call: Any = functools.partial(context.program.call, node)
    stride, padding, dilation = ([*values] * (len(window) // len(values)) for values in (stride, padding, dilation))
    channels_last = [0, *range(2, 2 + len(window)), 1]
    rows = call(aten.permute.default, x.args[0], channels_last)
    if any(padding):
        rows = call(aten.constant_pad_nd.default, rows, [0, 0, *(n for n in padding[::-1] for _ in "ab")], x.args[2])
    for axis in reversed(range(len(window))):
        reach = (window[axis] - 1) * dilation[axis]
        starts = range(0, reach + 1, dilation[axis])
        parts = [call(aten.slice.Tensor, rows, axis + 1, n, n - reach or 2**63 - 1, stride[axis]) for n in starts]
        rows = call(aten.cat.default, parts, -1)
    flat = weight.permute(channels_last).map(lambda tensor: tensor.flatten(1))
    product = _integer_matmul(context, node, flat, rows)
    context.program.replace(node, call(aten.permute.default, product, [0, len(window) + 1, *range(1, len(window) + 1)]))


def _to_requantizing_conv(context: Context, node: fx.Node, weight: Weight, x: fx.Node, quantizer: Any) -> None:
    same_grid = node.target is aten.convolution.default and quantizer.args[1:] == (*x.args[1:3], 0, 255, torch.uint8)
    # With a smaller scale, a bias that fits int32 could not span the output's range.
    if same_grid and weight.scale.min() > 255 / _LARGEST_BIAS and weight.zero_point is None:
        _, _, bias, stride, padding, dilation, _, _, groups = node.args
        stored = storable(context, weight, node, highest_dynamic_code(x.args[0].args[0].args[1]))  # type: ignore
        settings = (bias, stride, padding, dilation, groups)
        context.program.replace(
            quantizer, context.program.call(node, _ops.requantizing_conv, *x.args[:3], *stored, *settings)
        )
