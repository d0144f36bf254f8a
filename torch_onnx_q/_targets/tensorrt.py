"""TensorRT's explicit quantization: symmetric int8 QDQ and nothing else."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _fx_passes
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._qdq_form import dequantized_by_channel
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._onnx_graph import (
    CHECKPOINTS,
    MODULE,
    Builder,
    all_nodes,
    constant_array,
    insert_before,
    operands,
    producer,
)
from torch_onnx_q._graph._weights import find_weight
from torch_onnx_q._ir_passes import pair_quantizers
from torch_onnx_q._targets._onnxruntime_host import OnnxRuntimeHost
from torch_onnx_q._targets._target import Rules, Target, Violation

_QDQ = ("QuantizeLinear", "DequantizeLinear")
_INTEGER_OPERATORS = ("MatMulInteger", "ConvInteger", "QLinearConv", "DynamicQuantizeLinear", "Scan")
_QCONFIG = """\
    QConfig(
        activation=HistogramObserver.with_args(dtype=torch.quint8, qscheme=torch.per_tensor_symmetric),
        weight=PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric),
    )"""


def dequantize_weights_by_channel(context: Context) -> None:
    """layer(x, dequantize_blocks(w))  ->  layer(x, dequantize_channels(w)), the only way that TensorRT reads int8"""
    program = context.program
    for layer in context.views(WeightedLayer):
        weight = find_weight(program, layer.weight, layer.node)
        if weight is not None and weight.fits_integer_kernels(layer.output_axis):
            layer.update(weight=dequantized_by_channel(program, layer.node, weight, layer.output_axis))


def make_symmetric(model: ir.Model) -> None:
    """uint8 around 128  ->  int8 around 0, which is the same grid"""
    for node in list(all_nodes(model)):
        if node.op_type not in _QDQ or _problem_of_grid(node) or (zero_point := _zero_point(node)).dtype != np.uint8:
            continue
        op, codes = Builder(), _codes_of(node)
        node.replace_input_with(2, op.value(np.zeros(zero_point.shape, np.int8)))
        if (stored := constant_array(codes)) is not None and stored.dtype == np.uint8:
            codes.const_value = ir.tensor((stored.astype(np.int16) - 128).astype(np.int8), name=codes.name)
        codes.dtype = ir.DataType.INT8
        insert_before(node, op)


def violations(model: ir.Model) -> list[Violation]:
    problems = ((_problem(node), node) for node in all_nodes(model))
    return [Violation(problem, node.metadata_props.get(MODULE, "")) for problem, node in problems if problem]


def _problem(node: ir.Node) -> str | None:
    if node.op_type in _INTEGER_OPERATORS:
        return "dynamic quantization"
    if node.op_type in _QDQ:
        return _problem_of_grid(node)
    bytes_read = (value for value in operands(node) if value.dtype in (ir.DataType.INT8, ir.DataType.UINT8))
    if node.op_type != "Shape" and any(map(_is_codes, bytes_read)):
        return "arithmetic on integer codes, or codes of fewer than 8 bits"
    return None


def _problem_of_grid(node: ir.Node) -> str | None:
    zero_point, codes = _zero_point(node), _codes_of(node)
    if constant_array(node.inputs[1]) is None or zero_point is None:
        return "parameters computed at run time"
    if zero_point.dtype == np.int8 and not zero_point.any():
        return None
    if zero_point.dtype != np.uint8 or (zero_point != 128).any():
        return "a zero point that is not in the middle of the range"
    return "a uint8 input or output" if codes.is_graph_input() or codes.is_graph_output() else None


def _zero_point(node: ir.Node) -> Any:
    """None if it is computed at run time."""
    return constant_array(node.inputs[2]) if len(node.inputs) > 2 else np.int8(0)


def _codes_of(node: ir.Node) -> ir.Value:
    return node.outputs[0] if node.op_type == "QuantizeLinear" else operands(node)[0]


def _is_codes(value: ir.Value) -> bool:
    return (
        value.is_initializer() or producer(value, "QuantizeLinear") is not None or CHECKPOINTS in value.metadata_props
    )


TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        *_fx_passes.FINDING_LAYERS,
        _fx_passes.use_native_recurrences,
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        dequantize_weights_by_channel,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        *_fx_passes.STORING,
    ),
    ir_passes=(pair_quantizers, make_symmetric),
    host=OnnxRuntimeHost(stands_in_for_a_device=True),
    rules=Rules(
        violations,
        "TensorRT takes symmetric int8 QDQ only, and converting these layers would change the model.",
        f"Quantize statically with this qconfig, or choose another target:\n{_QCONFIG}",
    ),
)
