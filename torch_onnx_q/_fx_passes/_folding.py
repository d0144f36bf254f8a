"""Brings quantized layers into one form: a linear layer or a convolution, with all that is constant folded in."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import arguments, calls, only_user
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import CONVOLUTIONS, along, find_weight, is_transposed

aten = torch.ops.aten
_LAYERS = (aten.linear.default, *CONVOLUTIONS)


def rewrite_matmuls_as_linear(context: Context) -> None:
    """addmm(b, x, w), x @ w  ->  linear(x, w.T, b), for a quantized w, so that one pattern serves all"""
    program = context.program
    for node in context.nodes(aten.addmm.default, aten.mm.default, aten.matmul.default):
        *bias, x, source = node.args
        weight = find_weight(program, source, node)
        plain_bias = not bias or (bias[0].meta["val"].dim() == 1 and all(v == 1 for v in node.kwargs.values()))  # type: ignore
        if weight is not None and weight.codes.dim() == 2 and plain_bias:
            values = program.call(node, _ops.dequantize_blocks, *weight.permute((1, 0)).stored_by(program.constant))
            program.replace(node, program.call(node, aten.linear.default, x, values, *bias))


def constant_value(program: Program, node: Any) -> Any:
    """The value of an argument that is a number, or light arithmetic on constants. Otherwise None."""
    if not isinstance(node, fx.Node):
        return node
    return program.computed(node, lambda call: hasattr(call.target, "_schema") and not calls(call, *_LAYERS))


def _channel_step(program: Program, node: fx.Node, source: fx.Node, axis: int) -> tuple[Any, Any, fx.Node] | None:
    """If `node` computes `source * a + b` with a constant per channel: a, b and the node with the result."""
    if node.args[:1] != (source,) or node.kwargs:
        return None
    rank = source.meta["val"].dim()
    if node.target is aten._native_batch_norm_legit_no_training.default and axis % rank == 1:
        gain, shift, mean, variance = values = [constant_value(program, value) for value in node.args[1:5]]
        result = only_user(node)
        if any(v is None and a is not None for v, a in zip(values, node.args[1:5])) or not calls(
            result, operator.getitem
        ):
            return None
        factor = (1 if gain is None else gain.double()) / (variance.double() + node.args[6]).sqrt()
        return factor, (0 if shift is None else shift) - mean * factor, result  # type: ignore[return-value]
    if node.target not in (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor) or len(node.args) != 2:
        return None
    value = constant_value(program, node.args[1])
    if not isinstance(value, Tensor) or not rank - axis % rank <= value.dim() <= rank:
        return None
    if value.numel() != value.shape[axis % rank - rank] or value.numel() != source.meta["val"].shape[axis]:
        return None
    value = value.flatten().double()
    return (
        (1, value, node)
        if node.target is aten.add.Tensor
        else (value if node.target is aten.mul.Tensor else 1 / value, 0, node)
    )


def fold_channel_arithmetic(context: Context) -> None:
    """batch_norm(conv(x, w) / s + b)  ->  conv(x, w', b'), where w' has the codes of w and other scales"""
    program = context.program
    for node in context.nodes(*_LAYERS):
        x, source, bias, *settings = arguments(node)
        weight = find_weight(program, source, node)
        if weight is None or is_transposed(node) or not weight.fits_integer_kernels() or not calls(x, _ops.dequantize):
            continue
        shift = torch.zeros(len(weight.codes)) if bias is None else constant_value(program, bias)
        axis = -1 if node.target is aten.linear.default else 1 - weight.codes.dim()
        factor, last = torch.ones(len(weight.codes), dtype=torch.float64), node
        while shift is not None and (user := only_user(last)) and (step := _channel_step(program, user, last, axis)):
            factor, shift, last = factor * step[0], shift * step[0] + step[1], step[2]
        if last is node or not (factor.isfinite() & (factor > 0)).all():
            continue
        scale = (weight.scale * factor.reshape(along(0, weight.codes.dim()))).float()
        parts = dataclasses.replace(weight, scale=scale).stored_by(program.constant)
        values, new_bias = (
            program.call(last, _ops.dequantize_blocks, *parts),
            program.constant(shift.float(), weight.bias_name),
        )
        program.replace(last, program.call(last, node.target, x, values, new_bias, *settings))  # type: ignore[arg-type]
        for added in values.users:
            added.meta["nn_module_stack"] = node.meta.get("nn_module_stack")
