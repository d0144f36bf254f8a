"""These passes put 8-bit activations in the only form that TensorRT takes: QDQ with a zero point of 0."""

import functools
from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._custom_quantizers._precision import compute_in_float32
from torch_onnx_q._custom_quantizers._qparams import QParams, find_qparams
from torch_onnx_q._custom_quantizers._regions import Region
from torch_onnx_q._custom_quantizers._static import is_elementwise
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._codes import shift_codes
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import behind_casts, dtype_of, holds_codes, is_float8
from torch_onnx_q._graph._layer_calls import constant_nodes
from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    described,
    insert_before,
    operands,
    producer,
    rewrite,
    type_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ops._views import Quantize

QDQ = ("QuantizeLinear", "DequantizeLinear")
FLOAT, INT8, UINT8, FLOAT8 = ir.DataType.FLOAT, ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.FLOAT8E4M3FN
_E4M3, _LARGEST = torch.float8_e4m3fn, 448
_LONGEST = 64  # Calls in a quantizer that simulates float8.


def centre_narrow_ranges(context: Context) -> None:
    """Shift a quantizer's codes to a zero point of 0, if `low - zero_point` and `high - zero_point` fit in int8."""
    for quantizer in context.views(Quantize):
        if quantizer.zero_point or quantizer.dtype == torch.uint8:
            shift_codes(context.program, quantizer, -quantizer.zero_point, torch.int8)


def use_float8_quantizers(context: Context) -> None:
    """Replace arithmetic that rounds a layer's input to float8 times a fixed scale with quantize and dequantize."""
    program, constant = context.program, constant_nodes(context.program)
    for layer in context.views(WeightedLayer):
        weight, x = find_any_weight(program, layer.weight, layer.node), behind_casts(layer.x)
        if weight is None or not is_float8(weight.code_type):
            continue
        for region in _regions_behind(program, x, constant):
            if (qparams := find_qparams(region.result)) is not None and _is_all_of_float8(qparams):
                source, scale = program.cast(x, region.root, torch.float32), float(qparams.scale)
                codes = program.call(x, _ops.quantize, source, scale, 0, -_LARGEST, _LARGEST, _E4M3)
                program.replace(x, program.cast(x, program.call(x, _ops.dequantize, codes, scale, 0), dtype_of(x)))
                break
    compute_in_float32(program)


def _regions_behind(program: Program, x: fx.Node, constant: Collection[fx.Node]) -> Iterator[Region]:
    """Yield ever longer elementwise regions that end in `x`."""
    frontier, steps = {x}, list[fx.Node]()
    while frontier and len(steps) < _LONGEST and is_elementwise(node := max(frontier), constant):
        steps.insert(0, node)
        frontier = frontier - {node} | {source for source in node.all_input_nodes if source not in constant}
        if len(frontier) == 1 and not holds_codes((root := max(frontier)).meta["val"]):
            yield Region(program, constant, root, list(steps))


def _is_all_of_float8(qparams: QParams) -> bool:
    return (qparams.dtype, qparams.low, qparams.high, qparams.scale.numel()) == (_E4M3, -_LARGEST, _LARGEST, 1)


def zero_point_of(node: ir.Node) -> np.ndarray | None:
    """Return the zero point, or None if it is computed at run time."""
    return constant_array(node.inputs[2]) if len(node.inputs) > 2 else np.zeros((), np.int8)


def codes_of(node: ir.Node) -> ir.Value:
    return node.outputs[0] if node.op_type == "QuantizeLinear" else operands(node)[0]


def make_symmetric(model: ir.Model) -> None:
    """Replace uint8 around 128 with int8 around 0, which stands for the same values."""
    for node in [node for node in all_nodes(model) if node.op_type in QDQ]:
        op, codes, zero_point = Builder(), codes_of(node), zero_point_of(node)
        if zero_point is None or zero_point.dtype != np.uint8 or (zero_point != 128).any():
            continue
        if not codes.is_graph_input() and not codes.is_graph_output():
            node.replace_input_with(2, op.value(np.zeros(zero_point.shape, np.int8)))
            codes.dtype = INT8
            insert_before(node, op)


def use_signed_codes(model: ir.Model) -> None:
    """Use int8 codes: Cast(QuantizeLinear(x, 1, z))  ->  Cast(QuantizeLinear(Round(x) + z - 128, 1, 0)) + 128

    Such codes only round and clip what the model has scaled itself. If they are signed, the 128 is left out.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "QuantizeLinear"]:
        (codes,), scale, zero_point = node.outputs, constant_array(node.inputs[1]), zero_point_of(node)
        readers, is_unsigned = list(codes.consumers()), codes.dtype == UINT8
        if scale is None or (scale != 1).any() or codes.is_graph_output() or any(r.op_type != "Cast" for r in readers):
            continue
        if not is_unsigned and zero_point is not None and not zero_point.any():
            continue
        op = Builder()
        steps = op.Add(op.Round(node.inputs[0]), op.Cast(node.inputs[2], to=int(FLOAT)))
        node.replace_input_with(0, op.Sub(steps, np.float32(128)) if is_unsigned else steps)
        node.replace_input_with(2, op.value(np.int8(0)))
        codes.dtype = INT8
        insert_before(node, op)
        for reader in readers if is_unsigned else ():
            rewrite(reader, functools.partial(_moved_up, reader))


def _moved_up(cast: ir.Node, op: Builder) -> ir.Value:
    values = described(op.Add(op.Cast(cast.inputs[0], to=int(FLOAT)), np.float32(128)), FLOAT)
    return op.cast(values, ir.DataType(cast.attributes["to"].as_int()))


def quantize_in_place_of_casts(model: ir.Model) -> None:
    """Replace a Cast to or from float8, or from int8 codes, with QuantizeLinear or DequantizeLinear at scale 1."""
    for node in [node for node in all_nodes(model) if node.op_type == "Cast"]:
        (source,), wanted = operands(node), ir.DataType(node.attributes["to"].as_int())
        is_codes = source.is_initializer() or producer(source, "QuantizeLinear") is not None
        if wanted == FLOAT8:
            rewrite(node, functools.partial(_as_float8, source))
        elif source.dtype in (INT8, FLOAT8) and is_codes:
            rewrite(node, functools.partial(_as_numbers, source, wanted))


def _as_float8(source: ir.Value, op: Builder) -> ir.Value:
    return op.QuantizeLinear(op.cast(source, FLOAT), np.float32(1), FLOAT8.numpy().type(0))


def _as_numbers(codes: ir.Value, wanted: ir.DataType, op: Builder) -> ir.Value:
    return op.cast(described(op.DequantizeLinear(codes, np.float32(1)), FLOAT), wanted)


def keep_kinds_apart(model: ir.Model) -> None:
    """Put a Max before a layer that mixes float8 and integers. The builder fails to fuse it, and now uses floats."""
    for node in [node for node in all_nodes(model) if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose")]:
        left, right = map(_kinds_behind, operands(node)[:2])
        if left and right and len(left | right) > 1:
            op = Builder()
            x = operands(node)[0]
            node.replace_input_with(0, op.Max(x, type_of(x).numpy().type(-np.inf)))
            insert_before(node, op)


def _kinds_behind(value: ir.Value) -> set[str]:
    """Return the kinds of codes that reach a value through moves and scales."""
    if (node := producer(value, "DequantizeLinear")) is not None:
        return {"float8" if codes_of(node).dtype == FLOAT8 else "other"}
    if (node := producer(value, "Transpose", "Reshape", "Cast", "Mul", "Div")) is None:
        return set()
    return _kinds_behind(operands(node)[0]) or (_kinds_behind(operands(node)[1]) if node.op_type == "Mul" else set())
