"""This pass serves runtimes that read QuantizeLinear and DequantizeLinear only as a pair."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    producer,
    rewrite,
    settings_of,
    value_of_code,
)

_ON_CODES = (
    *("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Gather", "Expand", "Tile"),
    *("MaxPool", "Clip", "Concat", "Split", "Pad", "Min", "Max"),
)
_OF_SEVERAL = ("Concat", "Min", "Max")


def pair_quantizers(model: ir.Model) -> None:
    """Wrap each operator on codes, which changes no value: Q -> op -> DQ  ->  Q -> DQ -> op -> Q -> DQ"""
    for node in list(all_nodes(model)):
        if node.op_type not in _ON_CODES or not node.inputs:
            continue
        data = node.inputs if node.op_type in _OF_SEVERAL else node.inputs[:1]
        quantizers = [producer(value, "QuantizeLinear") for value in data if constant_array(value) is None]
        extra_outputs_used = node.op_type == "MaxPool" and any(value.uses() for value in node.outputs[1:])
        if not quantizers or not all(quantizers) or extra_outputs_used:
            continue
        if all(constant_array(value) is not None for value in quantizers[0].inputs[1:]):
            rewrite(node, functools.partial(_on_values, node, len(data), quantizers[0].inputs[1:]))


def _on_values(node: ir.Node, count: int, qparams: Sequence[ir.Value], op: Builder) -> list[ir.Value]:
    scale, zero_point = map(constant_array, qparams)
    inputs = [op.DequantizeLinear(value, *qparams) for value in node.inputs[:count]] + list(node.inputs[count:])
    is_filled = node.attributes.get_string("mode", "constant") == "constant"
    for position in {"Clip": (1, 2), "Pad": (2,) * is_filled}.get(node.op_type, ()):  # Codes among the other inputs.
        inputs += [None] * (position + 1 - len(inputs))
        code = constant_array(inputs[position]) if inputs[position] is not None else None
        if code is not None or node.op_type == "Pad":
            inputs[position] = value_of_code(code or 0, scale, zero_point)
    outputs = 1 if node.op_type == "MaxPool" else len(node.outputs)
    results = getattr(op, node.op_type)(*inputs, outputs=outputs, **settings_of(node))
    return [op.QuantizeLinear(result, *qparams) for result in ([results] if outputs == 1 else results)]
