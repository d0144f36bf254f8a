"""These passes handle types that PyTorch's exporter cannot write, or that a runtime lacks."""

import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    MARKER_DOMAIN,
    Builder,
    all_nodes,
    constant_array,
    operands,
    rewrite,
    type_of,
)

SIXTEEN_BITS = (ir.DataType.INT16, ir.DataType.UINT16)
_FLOAT = ir.DataType.FLOAT


def store_four_bit_tensors(model: ir.Model) -> None:
    """Store 4-bit tensors: Nibbles(bytes)  ->  an initializer of a 4-bit type, with the same name and the same bytes"""
    for node in [node for node in model.graph if (node.domain, node.op_type) == (MARKER_DOMAIN, "Nibbles")]:
        (stored,), (typed,) = operands(node), node.outputs
        if stored.dtype == ir.DataType.UINT8:
            assert typed.shape is not None
            stored.const_value = ir.PackedTensor(
                constant_array(stored), type_of(typed), shape=typed.shape.copy(), name=stored.name
            )
            stored.type, stored.shape = typed.type, typed.shape
        typed.replace_all_uses_with(stored)
        model.graph.remove(node, safe=True)


def spell_out_16_bit_codes(model: ir.Model) -> None:
    """Replace a 16-bit QuantizeLinear with Mul, Round, Clip and Cast, and a DequantizeLinear with Cast, Sub and Mul."""
    for node in list(all_nodes(model)):
        spell = {"QuantizeLinear": _quantized, "DequantizeLinear": _dequantized}.get(node.op_type)
        if spell is not None and len(node.inputs) == 3 and operands(node)[2].dtype in SIXTEEN_BITS:
            rewrite(node, functools.partial(spell, node))


def _quantized(node: ir.Node, op: Builder) -> ir.Value:
    """Quantize in plain operators. The codes are int32 unless anything but a dequantizer sees them."""
    x, (scale, zero_point) = node.inputs[0], map(constant_array, node.inputs[1:])
    limits, (old,) = np.iinfo(zero_point.dtype), node.outputs
    steps = op.Add(op.Round(op.Mul(x, np.float32(1) / scale)), zero_point.astype(np.float32))
    is_seen = old.is_graph_output() or any(user.op_type != "DequantizeLinear" for user in old.consumers())
    dtype = type_of(operands(node)[2]) if is_seen else ir.DataType.INT32
    codes = op.Cast(op.Clip(steps, np.float32(limits.min), np.float32(limits.max)), to=int(dtype))
    codes.dtype = dtype
    return codes


def _dequantized(node: ir.Node, op: Builder) -> ir.Value:
    codes, scale, zero_point = operands(node)
    return op.Mul(op.Sub(op.Cast(codes, to=int(_FLOAT)), constant_array(zero_point).astype(np.float32)), scale)
