"""These functions read real quantized tensors as weights, or bring them into a trace."""

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._trace import current, once_per_trace, untraced
from torch_onnx_q._recording._values import Params, name_of, tag

# PyTorch plans to remove these first.
_SUB_BYTE_WIDTHS = {
    getattr(torch, name): bits for name, bits in (("quint4x2", 4), ("quint2x4", 2)) if hasattr(torch, name)
}


def weight_of(name: str, tensor: Tensor) -> Weight:
    if tensor.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor(tensor.q_scale()), torch.tensor(tensor.q_zero_point())
    else:
        shape = along(tensor.q_per_channel_axis(), tensor.dim())
        scale = tensor.q_per_channel_scales().reshape(shape)
        zero_point = tensor.q_per_channel_zero_points().reshape(shape)
    codes = tensor.int_repr()
    if (bits := _SUB_BYTE_WIDTHS.get(tensor.dtype)) is not None:
        codes = _ops.unpack(codes.flatten(), bits, tensor.numel(), torch.uint8).reshape(tensor.shape)
    return Weight.of(name, codes.contiguous(), scale, zero_point)


@once_per_trace
def traced(real: Tensor) -> Tensor:
    trace = current()
    with untraced():
        weight, described, dtype = weight_of(name_of(real, "constant"), real), describe(real), real.dtype
    if "axis" in described:
        codes, scale, zero_point, _ = weight.stored_by(trace.store)
    else:
        codes, scale, zero_point = trace.store(weight.codes, weight.name), described["scale"], described["zero_point"]
    if real not in trace.names:  # A value that the model computed, and so may write to.
        codes = codes.clone()
    return tag(codes, Params(scale, 0 if zero_point is None else zero_point, dtype, described.get("axis"), real))


def describe(real: Tensor) -> dict[str, Any]:
    if real.qscheme() == torch.per_tensor_affine:
        return {"scale": real.q_scale(), "zero_point": real.q_zero_point()}
    scales, zero_points = real.q_per_channel_scales(), real.q_per_channel_zero_points()
    return {"scale": scales.tolist(), "zero_point": zero_points.tolist(), "axis": real.q_per_channel_axis()}
