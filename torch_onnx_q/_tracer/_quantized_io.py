"""Quantized inputs and outputs become codes with recorded quantization parameters."""

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _sources
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._trace import Trace, is_traced, untraced


def tag_input(codes: Tensor, example: Tensor) -> None:
    with untraced():
        described, dtype = _sources.of_quantized_values().describe(example), example.dtype
    if "axis" in described:
        scales, zero_points = (torch.tensor(described[key]) for key in ("scale", "zero_point"))
        _values.tag(codes, _values.per_channel(scales, zero_points, described["axis"], codes.dim(), dtype))
    else:
        _values.tag(codes, _values.Params(described["scale"], described["zero_point"], dtype))


def describe_traced(trace: Trace, parameters: _values.Params) -> dict[str, Any]:
    described = {} if parameters.axis is None else {"axis": parameters.axis}
    for key, value in (("scale", parameters.scale), ("zero_point", parameters.zero_point)):
        if is_traced(value):
            value = trace.constant(value)
            if value is None:
                trace.warn("An output is codes whose scale is computed at run time. Return q_scale() with it.")
                return {}
            with untraced():
                value = value.flatten().tolist()
        described[key] = value
    return described
