"""Lowers dynamic linear layers."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._saturation import highest_dynamic_code, storable
from torch_onnx_q._graph._fx_nodes import arguments
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import Weight

INEXACT = "exact=False: the runtime quantizes activations its own way, so results differ from PyTorch's."


def vector_weight(program: Program, parts: Sequence[Any], axis: int) -> Weight:
    """The weight behind the arguments of `dynamic_linear` (axis 0) or `recurrence` (axis 1)."""
    codes, scale, zero_point = parts
    parameters = (
        None if node is None else program.tensor(node).reshape(-1).unsqueeze(1 - axis) for node in (scale, zero_point)
    )
    return Weight.of(program.name(codes), program.tensor(codes), *parameters)


def lower_dynamic_linear(context: Context) -> None:
    """dynamic_linear(x, w)  ->  integer_matmul(*quantize_dynamic(x), w.T), with one quantization per input"""
    program, exact = context.program, context.options.exact
    quantized: dict[tuple[Any, int], list[fx.Node]] = {}
    # OpenVINO runs MatMulInteger in int32. Its kernel for compressed weights can quantize activations.
    for_openvino = context.options.target == "openvino"
    guarded = any(program.nodes(_ops.branch))
    for node in context.nodes(_ops.dynamic_linear):
        x, *parts, bias, levels = arguments(node)
        key = (x, levels if exact else 0)
        weight, weight_only = vector_weight(program, parts, 0), for_openvino and not exact
        if not weight_only and (key not in quantized or guarded):
            results = program.call(node, _ops.quantize_dynamic, *key, False)
            quantized[key] = [program.call(node, operator.getitem, results, index) for index in range(3)]
        if for_openvino:
            x = x if weight_only else program.call(node, _ops.dequantize_blocks, *quantized[key], None)
            values = program.call(node, _ops.dequantize_blocks, *weight.stored_by(program.constant))
            program.replace(node, program.call(node, torch.ops.aten.linear.default, x, values, bias))
        else:
            stored = storable(context, weight.permute((1, 0)), node, highest_dynamic_code(key[1]))
            program.replace(node, program.call(node, _ops.integer_matmul, *quantized[key], *stored, bias))
        if not exact:
            context.note_inexact(node, INEXACT)
    for node in context.nodes(_ops.recurrence):
        if node.args[4] is not None:
            levels = arguments(node)[7] if exact else 0
            weight = vector_weight(program, node.args[3:6], 1)
            stored = storable(context, weight, node, highest_dynamic_code(levels))
            node.args = (*node.args[:3], *stored, node.args[6], levels, *node.args[8:])
