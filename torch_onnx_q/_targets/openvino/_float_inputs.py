"""This pass keeps OpenVINO from rounding the inputs of layers on compressed weights to int8, as it does with VNNI.

OpenVINO leaves a layer alone whose zero point is signed or a float, and still keeps that weight compressed.
"""

import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    described,
    operands,
    producer,
    rewrite,
    settings_of,
    sizes_of,
    type_of,
)
from torch_onnx_q._graph._onnx_layers import dequantizer_of
from torch_onnx_q._graph._provenance import provenance_of

_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
_CODES = (*_BYTES, ir.DataType.INT4, ir.DataType.UINT4)
_WITH_4_BITS = 21  # An opset.


def keep_inputs_in_float(model: ir.Model) -> None:
    """Give each compressed weight of an exact file a signed or float zero point, and keep its values."""
    made = provenance_of(model, has_tolerances=False)
    if not made.options.exact:
        return
    has_4_bits = made.opset is None or made.opset >= _WITH_4_BITS
    layers = (node for node in all_nodes(model) if node.op_type in ("MatMul", "Gemm"))
    for dequantizer in dict.fromkeys(filter(None, map(_compressed_weight_of, layers))):
        rewrite(dequantizer, functools.partial(_with_another_zero_point, dequantizer, has_4_bits))


def _compressed_weight_of(layer: ir.Node) -> ir.Node | None:
    """Return the dequantizer of a layer's stored integers, unless the layer runs on an integer kernel."""
    x, weight, *_ = operands(layer)
    dequantizer = dequantizer_of(weight)
    if dequantizer is None or not (codes := operands(dequantizer)[0]).is_initializer() or codes.dtype not in _CODES:
        return None
    source = producer(x, "DequantizeLinear")
    is_static = source is not None and source.inputs[0].dtype in _BYTES and constant_array(source.inputs[1]) is not None
    takes_codes = is_static and codes.dtype == ir.DataType.INT8 and "block_size" not in dequantizer.attributes
    return None if takes_codes else dequantizer


def _with_another_zero_point(dequantizer: ir.Node, has_4_bits: bool, op: Builder) -> ir.Value | None:
    codes, scale, *zeros = operands(dequantizer)
    points = constant_array(zeros[0]).astype(np.int64) if zeros else np.zeros(sizes_of(scale), np.int64)
    zero_point = zeros[0] if points.any() else None
    if codes.dtype == ir.DataType.INT8 and zero_point is not None:
        return None
    if codes.dtype == ir.DataType.UINT8 and (points != 128).any():
        moved = _signed(op, zeros[0] if zeros else op.value(points))
        return op.DequantizeLinear(_signed(op, codes), scale, moved, **settings_of(dequantizer))
    if not has_4_bits:  # Then no 0 stays, and OpenVINO expands signed weights to float.
        return _mirrored(op, dequantizer) if codes.dtype == ir.DataType.UINT8 else None
    if codes.dtype == ir.DataType.UINT8:
        codes, zero_point = _signed(op, codes), None
    return _spelled_out(op, dequantizer, codes, zero_point)


def _signed(op: Builder, codes: ir.Value) -> ir.Value:
    """Move bytes down by 128 as the file loads. OpenVINO folds no arithmetic on bytes here."""
    return op.cast(op.Sub(op.cast(codes, ir.DataType.FLOAT), np.float32(128)), ir.DataType.INT8)


def _mirrored(op: Builder, dequantizer: ir.Node) -> ir.Value:
    """Write (codes - 128) * scale  ->  ((127 - codes) - -1) * -scale, whose zero point is signed and not 0."""
    codes, scale, _ = operands(dequantizer)
    mirrored = op.cast(op.Sub(np.float32(127), op.cast(codes, ir.DataType.FLOAT)), ir.DataType.INT8)
    return op.DequantizeLinear(
        mirrored, op.Neg(scale), np.full(sizes_of(scale), -1, np.int8), **settings_of(dequantizer)
    )


def _spelled_out(op: Builder, dequantizer: ir.Node, codes: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    """Write DequantizeLinear(codes, scale, zero)  ->  (Cast(codes) - Cast(zero)) * scale"""
    scale, sizes = operands(dequantizer)[1], sizes_of(dequantizer.outputs[0])
    dtype, axis = int(type_of(scale)), dequantizer.attributes.get_int("axis", 1)
    if block := dequantizer.attributes.get_int("block_size"):
        codes = _in_shape(op, codes, block, [*sizes[:axis], sizes[axis] // block, block, *sizes[axis + 1 :]])

    def beside_the_codes(parameter: ir.Value) -> ir.Value:
        return op.Unsqueeze(parameter, [axis + 1]) if block or (sizes_of(scale) and axis == 0) else parameter

    if zero_point is None:  # OpenVINO drops a 0 of any wider type.
        zero_point = op.Cast(np.zeros((), ir.DataType.INT4.numpy()), to=dtype)
    else:  # It would take a Cast alone for an unsigned zero point.
        zero_point = beside_the_codes(op.Floor(op.Cast(zero_point, to=dtype)))
    values = op.Mul(op.Sub(op.Cast(codes, to=dtype), zero_point), beside_the_codes(scale))
    return op.Reshape(values, sizes) if block else values


def _in_shape(op: Builder, codes: ir.Value, block: int, sizes: list[int]) -> ir.Value:
    """Part the codes into blocks. ONNX Runtime, which verifies the file, has no Reshape for 4 bits."""
    if codes.dtype in _BYTES:
        return op.Reshape(codes, sizes)
    if codes.shape == sizes:  # Another layer shares them.
        return codes
    assert codes.const_value is not None
    stored = np.frombuffer(codes.const_value.tobytes(), np.uint8)
    parted = ir.PackedTensor(stored, type_of(codes), shape=ir.Shape(sizes), name=codes.name)
    if any(reader.attributes.get_int("block_size") != block for reader in codes.consumers()):
        return described(op.Constant(value=parted), type_of(codes), sizes)
    codes.shape, codes.const_value = ir.Shape(sizes), parted
    return codes
