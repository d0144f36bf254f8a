"""This pass spells out QuantizeLinear, for which WebGPU has no kernel. Nor has it one for Round."""

import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, constant_array, operands, producer, rewrite

# float32 has no digits after the point from 2**23 on. So adding this rounds a small number, and ties to the even one.
_ROUNDS = np.float32(1.5 * 2**23)


def quantize_in_floats(model: ir.Model) -> None:
    """Round by adding: QuantizeLinear(x, s, z)  ->  Cast(Clip(x / s) + large - (large - z), uint8)

    DequantizeLinear is spelled out too, or ONNX Runtime would put new quantizers around the operators after it.
    """
    forms = {"QuantizeLinear": _quantized, "DequantizeLinear": _dequantized}
    for node in [node for node in all_nodes(model) if node.op_type in forms]:
        x, *qparams = operands(node)
        arrays = list(map(constant_array, qparams))
        is_static = len(arrays) == 2 and all(array is not None and array.size == 1 for array in arrays)
        if is_static and (arrays[0].dtype, arrays[1].dtype) == (np.float32, np.uint8):
            scale, zero_point = (np.float32(array.item()) for array in arrays)
            rewrite(node, functools.partial(forms[node.op_type], x, scale, zero_point))


def _dequantized(codes: ir.Value, scale: np.float32, zero_point: np.float32, op: Builder) -> ir.Value:
    values = op.Cast(codes, to=int(ir.DataType.FLOAT))
    return op.Mul(op.Sub(values, zero_point) if zero_point else values, scale)


def _quantized(x: ir.Value, scale: np.float32, zero_point: np.float32, op: Builder) -> ir.Value:
    if scale == 1 and (earlier := producer(x, "Round")) is not None:
        x = earlier.inputs[0]
    steps = op.Clip(x if scale == 1 else op.Div(x, scale), 0 - zero_point, 255 - zero_point)
    return op.Cast(op.Sub(op.Add(steps, _ROUNDS), _ROUNDS - zero_point), to=int(ir.DataType.UINT8))
