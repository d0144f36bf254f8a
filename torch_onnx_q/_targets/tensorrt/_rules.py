"""These rules find what TensorRT's builder rejects, or would read as another model."""

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import INTEGER_OPERATORS, operands
from torch_onnx_q._targets._target import Rules, violations_of
from torch_onnx_q._targets.tensorrt._activations import FLOAT8, QDQ, UINT8, codes_of, zero_point_of

_STATIC = """\
Quantize statically with this qconfig, or choose another target:
    QConfig(
        activation=HistogramObserver.with_args(dtype=torch.quint8, qscheme=torch.per_tensor_symmetric),
        weight=PerChannelMinMaxObserver.with_args(dtype=torch.qint8, qscheme=torch.per_channel_symmetric),
    )
Sigmoid and Hardsigmoid ignore it. Set their qconfig to None, and that of the layer before each."""
_E4M3 = "Quantize to float8_e4m3fn, or choose another target."


def _check(node: ir.Node) -> tuple[str, str] | None:
    if node.op_type in INTEGER_OPERATORS:
        return "dynamic quantization", _STATIC
    for dtype in (value.dtype for value in (*operands(node), *node.outputs)):
        if dtype is not None and dtype.name.startswith("FLOAT8") and dtype != FLOAT8:
            return f"the type {dtype.name.lower()}", _E4M3
    problem = _problem_of_qparams(node) if node.op_type in QDQ else _problem_with_bytes(node)
    return None if problem is None else (problem, _STATIC)


def _problem_of_qparams(node: ir.Node) -> str | None:
    zero_point, codes = zero_point_of(node), codes_of(node)
    if zero_point is None:
        return "a zero point that is computed at run time"
    if codes.dtype == UINT8 and (zero_point == 128).all():
        return "a uint8 input or output"
    # It would take uint8 from 0 for int8, and so clip the upper half.
    is_centred = zero_point.dtype.kind != "u" and not zero_point.astype("float32").any()
    return None if is_centred else "a zero point that is not in the middle of the range"


def _problem_with_bytes(node: ir.Node) -> str | None:
    """Find uint8 arithmetic. TensorRT takes that type only in inputs, outputs and stored tensors."""
    inner = (value for value in node.outputs if value.dtype == UINT8 and not value.is_graph_output())
    return "arithmetic on uint8" if any(value.uses() for value in inner) and node.op_type != "Constant" else None


RULES = Rules(
    lambda model: violations_of(model, _check),
    "TensorRT rejects these layers, and converting them would change the model.",
    _STATIC,
)
