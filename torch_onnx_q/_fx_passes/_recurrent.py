"""Hands a recurrent layer to the runtime's own kernel, where that is exact or the user allows it not to be."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._dynamic import INEXACT, vector_weight
from torch_onnx_q._fx_passes._saturation import for_any_cpu
from torch_onnx_q._graph._fx_nodes import arguments, calls, module_path
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import Weight
from torch_onnx_q._ops._recurrent import ONNX_GATE_ORDER

aten = torch.ops.aten
_WIDE = 192  # A Scan has a cost per step. From this width on, its integer matmul wins that back from a float kernel.


def use_native_kernels(context: Context) -> None:
    """recurrence(linear(x))  ->  fused_recurrence(x), with the gates in ONNX's order"""
    program = context.program
    parameters: list[Any]
    read: set[Any] = set()
    for node in context.nodes(_ops.recurrence):
        cell, projected, state, hidden, scale, zero_point, hidden_bias, _, reverse, active = arguments(node)
        # OpenVINO miscomputes one of two recurrent operators that read the same input.
        if active is not None or (context.options.target == "openvino" and read & set(projected.args[:1])):
            continue
        if scale is None and calls(projected, aten.linear.default):
            x, weight, input_bias = arguments(projected)
            weights, parameters = [_float_weight(program, node, cell, w, w is hidden) for w in (weight, hidden)], []
        elif calls(projected, _ops.dynamic_linear) and not context.options.exact:
            x, *parts, input_bias, _ = projected.args
            pair = (
                vector_weight(program, parts, 0),
                vector_weight(program, (hidden, scale, zero_point), 1).permute((1, 0)),
            )
            if _has_integer_kernel(context, cell, pair):
                weights, parameters = _integer_weights(context, node, pair)
            elif context.options.target == "openvino" or state[0].meta["val"].shape[-1] < _WIDE:
                stored = (_in_onnx_order(cell, weight).stored_by(program.constant) for weight in pair)
                weights, parameters = [program.call(node, _ops.dequantize_blocks, *each) for each in stored], []
            else:
                continue
            context.note_inexact(node, INEXACT)
        else:
            continue
        gates = projected.meta["val"].shape[-1]
        biases: list[Any] = [torch.zeros(gates) if b is None else program.value(b) for b in (input_bias, hidden_bias)]
        if any(value is None for value in (*weights, *biases)):
            continue
        read.add(x)
        name = program.name(input_bias).replace("_ih", "") if input_bias else f"{module_path(node)}.bias"
        bias = program.constant(torch.cat([_reorder(cell, half) for half in biases]), name)
        program.replace(
            node, program.call(node, _ops.fused_recurrence, cell, x, state, *weights, bias, parameters, reverse)
        )


def _has_integer_kernel(context: Context, cell: str, pair: tuple[Weight, Weight]) -> bool:
    """DynamicQuantizeLSTM takes symmetric weights only."""
    return cell == "lstm" and context.options.target == "onnxruntime" and all(w.zero_point is None for w in pair)


def _in_onnx_order(cell: str, weight: Weight) -> Weight:
    return weight.map(lambda tensor: _reorder(cell, tensor))


def _reorder(cell: str, tensor: Tensor) -> Tensor:
    order = list(ONNX_GATE_ORDER[cell])
    return tensor if len(tensor) == 1 else tensor.unflatten(0, (len(order), -1))[order].flatten(0, 1)


def _float_weight(program: Program, anchor: Any, cell: str, node: Any, transposed: bool) -> Any:
    while calls(node, aten._to_copy.default, aten.t.default):
        node, transposed = node.args[0], transposed != (node.target is aten.t.default)
    if (value := program.value(node)) is None:
        return None
    stored = program.constant(_reorder(cell, value.T if transposed else value), program.name(node))
    return program.call(anchor, aten._to_copy.default, stored, dtype=torch.float32)


def _integer_weights(context: Context, anchor: Any, pair: tuple[Weight, Weight]) -> tuple[list[Any], list[Any]]:
    program, weights, parameters = context.program, [], []
    for weight in pair:
        weight = for_any_cpu(context, _in_onnx_order("lstm", weight), anchor, 255)
        scale, zero_point = weight.vectors()
        zero_point = torch.zeros_like(scale, dtype=weight.codes.dtype) if zero_point is None else zero_point
        weights.append(program.constant(weight.codes.T, weight.name))
        for vector, part in ((scale, "scale"), (zero_point, "zero_point")):
            parameters.append(program.constant(vector.expand(len(weight.codes)).contiguous(), weight.part(part)))
    return weights, parameters
