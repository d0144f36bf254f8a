"""These passes keep OpenVINO from changing the model, or failing on it."""

import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    insert_before,
    operands,
    producer,
    rewrite,
    settings_of,
    value_of_code,
)
from torch_onnx_q._ir_passes._narrow_types import SIXTEEN_BITS

# The bits of the mantissa, and the exponent of the smallest normal number.
_FLOAT8_FORMATS: dict[int, tuple[int, int]] = {ir.DataType.FLOAT8E4M3FN: (3, -6), ir.DataType.FLOAT8E5M2: (2, -14)}
_SMALLEST_SCALE = 1e-4  # Of 8 bits. Observers give a value that was always zero the scale 1.2e-7.


def spell_out_tiny_scales(model: ir.Model) -> None:
    """Spell out a pair with a tiny scale: DequantizeLinear(QuantizeLinear(x))  ->  Clip(Round(x / scale)) * scale

    OpenVINO would divide the biases around it by that scale, and then lose them or fail to compile.
    """
    for node in list(all_nodes(model)):
        quantizer = producer(node.inputs[0], "QuantizeLinear") if node.op_type == "DequantizeLinear" else None
        if quantizer is None:
            continue
        quantizing, dequantizing = (list(map(constant_array, each.inputs[1:])) for each in (quantizer, node))
        is_static = all(
            len(qparams) == 2 and all(part is not None for part in qparams) for qparams in (quantizing, dequantizing)
        )
        if is_static and quantizing[0].max() * 256 ** (quantizing[1].itemsize - 1) < _SMALLEST_SCALE:
            rewrite(node, functools.partial(_in_floats, quantizer.inputs[0], quantizing, dequantizing))


def _in_floats(x: ir.Value, quantizing: list[np.ndarray], dequantizing: list[np.ndarray], op: Builder) -> ir.Value:
    scale, zero_point = quantizing
    limits = np.iinfo(zero_point.dtype)
    codes = op.Add(op.Round(op.Div(x, scale)), zero_point.astype(np.float32))
    codes = op.Clip(codes, np.float32(limits.min), np.float32(limits.max))
    return op.Mul(op.Sub(codes, dequantizing[1].astype(np.float32)), dequantizing[0])


def keep_padding_out_of_averages(model: ir.Model) -> None:
    """Replace a pool that counts its padding with one that does not, times each window's share that is no padding.

    OpenVINO would pad the codes with 0, and not with the zero point. It does so with a Pad before the pool too.
    """
    for node in list(all_nodes(model)):
        is_padded = node.op_type == "AveragePool" and any(node.attributes.get_ints("pads", ()))
        if is_padded and node.attributes.get_int("count_include_pad") and producer(node.inputs[0], "DequantizeLinear"):
            rewrite(node, functools.partial(_without_padding, node))


def _without_padding(pool: ir.Node, op: Builder) -> ir.Value:
    x = pool.inputs[0]
    ones = op.Expand(np.float32(1), op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    return op.Mul(
        op.AveragePool(x, **settings_of(pool, "count_include_pad")), op.AveragePool(ones, **settings_of(pool))
    )


def hide_masks(model: ir.Model) -> None:
    """Hide a mask of booleans or bytes: Cast(mask, float)  ->  Abs(Cast(mask, float))

    OpenVINO would take a mask times a large number for dequantized codes, and divide what it is added to by that.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "Cast"]:
        if ir.DataType(node.attributes["to"].as_int()).is_floating_point() and _may_be_a_mask(operands(node)[0]):
            rewrite(node, functools.partial(_hidden, node))


def _may_be_a_mask(value: ir.Value) -> bool:
    """Tell whether a value holds booleans, or bytes that are no codes. Stored or quantized bytes are codes."""
    if value.dtype != ir.DataType.UINT8:
        return value.dtype == ir.DataType.BOOL
    while (node := value.producer()) is not None and node.op_type != "QuantizeLinear" and node.inputs:
        value = operands(node)[0]
    return value.is_graph_input()


def _hidden(cast: ir.Node, op: Builder) -> ir.Value:
    return op.Abs(op.Cast(*cast.inputs, **settings_of(cast)))


def hide_unfit_weights(model: ir.Model) -> None:
    """Hide a weight that has no native form: MatMul(x, Cast(codes) * scale)  ->  MatMul(x, Floor(Cast(codes)) * scale)

    OpenVINO would run it compressed all the same, and take a scale for each input as one for each output.
    """
    for layer in [node for node in all_nodes(model) if node.op_type in ("MatMul", "Gemm")]:
        weight = layer.inputs[1]
        while (step := producer(weight, "Transpose", "Reshape", "Mul", "Sub")) is not None:
            weight = step.inputs[0]
        cast = producer(weight, "Cast")
        if cast and cast.inputs[0].is_initializer() and cast.inputs[0].dtype in (ir.DataType.INT8, ir.DataType.UINT8):
            rewrite(cast, functools.partial(_floored, cast))


def _floored(cast: ir.Node, op: Builder) -> ir.Value:
    return op.Floor(op.Cast(*cast.inputs, **settings_of(cast)))


def clip_before_16_bit_quantizers(model: ir.Model) -> None:
    """Clip the input of each 16-bit QuantizeLinear, because OpenVINO's does not saturate."""
    for node in [node for node in all_nodes(model) if node.op_type == "QuantizeLinear" and len(node.inputs) == 3]:
        if operands(node)[2].dtype in SIXTEEN_BITS:
            op, (scale, zero_point) = Builder(), map(constant_array, node.inputs[1:])
            limits = np.iinfo(zero_point.dtype)
            low, high = (value_of_code(code, scale, zero_point) for code in (limits.min, limits.max))
            node.replace_input_with(0, op.Clip(node.inputs[0], low, high))
            insert_before(node, op)


def round_before_float8_casts(model: ir.Model) -> None:
    """Round first: Cast(x, float8)  ->  Cast(Round(x / step) * step, float8), where the step follows the exponent of x

    OpenVINO would round to float16 first, and so give another code to about one value in 200.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "Cast"]:
        if (bits := _FLOAT8_FORMATS.get(node.attributes["to"].as_int())) is not None:
            (mantissa_bits, lowest_exponent), op = bits, Builder()
            x = op.cast(operands(node)[0], ir.DataType.FLOAT)
            # Right beside a power of two, either step gives the same result.
            size = op.Clip(op.Abs(x), np.float32(2.0**lowest_exponent * 1.5), np.float32(2.0**16))
            exponent = op.Floor(op.Mul(op.Log(size), np.float32(1 / np.log(2))))
            steps = np.exp2(np.arange(lowest_exponent, 17, dtype=np.float32) - mantissa_bits)
            step = op.Gather(steps, op.Cast(op.Sub(exponent, np.float32(lowest_exponent)), to=int(ir.DataType.INT32)))
            node.replace_input_with(0, op.Mul(op.Round(op.Div(x, step)), step))
            insert_before(node, op)
