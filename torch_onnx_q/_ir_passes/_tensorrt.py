"""TensorRT's explicit quantization: symmetric int8 QDQ and nothing else."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from torch_onnx_q._errors import ExportError, module_label
from torch_onnx_q._graph._onnx_graph import CHECKPOINTS, MODULE, Builder, all_nodes, constant_array, producer

_INTEGER_OPERATORS = ("MatMulInteger", "ConvInteger", "QLinearConv", "DynamicQuantizeLinear", "Scan")
_QCONFIG = """\
    QConfig(
        activation=HistogramObserver.with_args(dtype=torch.quint8, qscheme=torch.per_tensor_symmetric),
        weight=PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric),
    )"""


def make_symmetric(model: ir.Model) -> None:
    """uint8 around 128  ->  int8 around 0, which is the same grid. Refuse every other grid by name."""
    problems: dict[str, dict[str, None]] = {}
    for node in list(all_nodes(model)):
        if problem := _convert(node):
            problems.setdefault(problem, {})[module_label(node.metadata_props.get(MODULE, ""))] = None
    if problems:
        listed = "".join(f"\n  {problem}: {', '.join(modules)}" for problem, modules in problems.items())
        raise ExportError(
            f"TensorRT takes symmetric int8 QDQ only, and converting these layers would change the model.{listed}\n"
            f"Quantize statically with this qconfig, or choose another target:\n{_QCONFIG}"
        )


def _convert(node: ir.Node) -> str | None:
    if node.op_type in _INTEGER_OPERATORS:
        return "dynamic quantization"
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        reads_codes = any(
            value is not None and value.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and _is_codes(value)
            for value in node.inputs
        )
        return (
            "arithmetic on integer codes, or codes of fewer than 8 bits"
            if reads_codes and node.op_type != "Shape"
            else None
        )
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    assert codes is not None
    zero_point = constant_array(node.inputs[2]) if len(node.inputs) > 2 else np.int8(0)
    if constant_array(node.inputs[1]) is None or zero_point is None:
        return "parameters computed at run time"
    if zero_point.dtype == np.int8 and not zero_point.any():
        return None
    if zero_point.dtype != np.uint8 or (zero_point != 128).any():
        return "a zero point that is not in the middle of the range"
    if codes.is_graph_input() or codes.is_graph_output():
        return "a uint8 input or output"
    op = Builder()
    node.replace_input_with(2, op.value(np.zeros(zero_point.shape, np.int8)))
    if (stored := constant_array(codes)) is not None and stored.dtype == np.uint8:
        codes.const_value = ir.tensor((stored.astype(np.int16) - 128).astype(np.int8), name=codes.name)
    codes.dtype = ir.DataType.INT8
    node.graph.insert_before(node, op.nodes)  # type: ignore[union-attr]
    return None


def _is_codes(value: ir.Value) -> bool:
    return (
        value.is_initializer() or producer(value, "QuantizeLinear") is not None or CHECKPOINTS in value.metadata_props
    )
