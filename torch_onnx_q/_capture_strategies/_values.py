"""Quantized activations during capture.

One is a traced tensor of integer codes that carries its parameters as an attribute. Shapes, views and
in-place writes therefore work as they do on any tensor, and each value keeps its own scale.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies._trace import current, is_traced, untraced
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import Weight, along, qualified

CODE_TYPES = {
    torch.quint8: torch.uint8,
    torch.qint8: torch.int8,
    torch.qint32: torch.int32,
    torch.quint4x2: torch.uint8,
    torch.quint2x4: torch.uint8,
}
_ATTRIBUTE = "_torch_onnx_q_params"


@dataclasses.dataclass(frozen=True)
class Params:
    """Numbers if per tensor and known at export. Otherwise tensors, without axes or of the codes' rank."""

    scale: Any
    zero_point: Any
    dtype: torch.dtype
    axis: int | None = None
    real: Tensor | None = None  # The quantized tensor itself, if it is a constant.
    channels_last: bool = False  # The layout that PyTorch's kernel would have given it.

    @property
    def is_static(self) -> bool:
        return not isinstance(self.scale, Tensor) and not isinstance(self.zero_point, Tensor)

    @property
    def limits(self) -> tuple[int, int]:
        info = torch.iinfo(CODE_TYPES[self.dtype])
        return info.min, info.max

    def but(self, **changes: Any) -> Params:
        return dataclasses.replace(self, real=None, **changes)

    def rescaled(self, scale: Any, zero_point: Any) -> Params:
        return self.but(scale=number(scale), zero_point=number(zero_point), axis=None)


def params_of(value: Any) -> Params | None:
    return vars(value).get(_ATTRIBUTE) if isinstance(value, Tensor) else None


def params(value: Any) -> Params:
    found = params_of(value)
    if found is None:
        raise Unsupported("It needs a quantized tensor, and got a float one. Is a QuantStub missing?")
    return found


def tag(codes: Tensor, parameters: Params) -> Tensor:
    vars(codes)[_ATTRIBUTE] = parameters
    return codes


def number(value: Any) -> Any:
    """A scale or zero point as a Python number if it is known at export, else as a tensor without axes."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return as_tensor(value, torch.float32)
    if not isinstance(value, Tensor):
        return value
    real = current().constant(value)
    if real is None:
        return value.reshape(())
    with untraced():
        return real.item()


def as_tensor(value: Any, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)


def to_codes(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Tensor:
    x = x if x.dtype == torch.float32 else x.float()
    if not _is_whole_grid(scale, zero_point):
        return _ops.quantize_blocks(x, *_as_tensors(scale, zero_point, dtype), low, high, dtype)
    if not (math.isfinite(scale) and scale > 0):
        raise Unsupported(f"Its scale is {scale}. Calibrate on finite data that is not constant, and convert again.")
    return _ops.quantize(x, scale, int(zero_point), low, high, dtype)


def from_codes(codes: Tensor, scale: Any, zero_point: Any) -> Tensor:
    if not _is_whole_grid(scale, zero_point):
        return _ops.dequantize_blocks(codes, *_as_tensors(scale, zero_point, codes.dtype), None)
    return _ops.dequantize(codes, scale, int(zero_point))


def _is_whole_grid(scale: object, zero_point: float | Tensor) -> bool:
    """Whether both are numbers, and the zero point a whole one."""
    return not isinstance(scale, Tensor) and not isinstance(zero_point, Tensor) and zero_point % 1 == 0


def _as_tensors(scale: Any, zero_point: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if not isinstance(zero_point, Tensor):
        zero_point = as_tensor(zero_point, torch.float32 if zero_point % 1 else dtype) if zero_point else None
    return scale if isinstance(scale, Tensor) else as_tensor(scale, torch.float32), zero_point


def quantize(x: Tensor, parameters: Params) -> Tensor:
    codes = to_codes(x, parameters.scale, parameters.zero_point, *parameters.limits, CODE_TYPES[parameters.dtype])
    return tag(codes, parameters.but())


def dequantize(value: Any) -> Any:
    """The real values of a quantized tensor. Anything else comes back as it is."""
    parameters = params_of(value)
    return value if parameters is None else from_codes(value, parameters.scale, parameters.zero_point)


def dequantize_weight(weight: Weight) -> Tensor:
    return _ops.dequantize_blocks(*weight.stored_by(current().store))


def name_of(constant: Tensor, otherwise: str = "weight") -> str:
    """The name of the parameter behind a constant, or else a name in the current module."""
    trace = current()
    origin = trace.origin(constant)
    stored = (name for tensor, name in reversed(trace.stored) if tensor is origin)
    name = trace.names.get(id(origin)) or trace.folded_names.get(id(origin)) or next(stored, None)
    return name or qualified(trace.position.module, otherwise)


def traced(real: Tensor) -> Tensor:
    """The traced form of a real quantized tensor."""
    trace = current()
    key = ("quantized", id(real))
    if key not in trace.memo:
        with untraced():
            weight = Weight.from_quantized(name_of(real, "constant"), real)
            per_tensor = real.qscheme() == torch.per_tensor_affine
            axis = None if per_tensor else real.q_per_channel_axis()
            dtype, numbers = real.dtype, (real.q_scale(), real.q_zero_point()) if per_tensor else None
        if numbers:
            codes, (scale, zero_point) = trace.store(weight.codes, weight.name), numbers
        else:
            codes, scale, zero_point, _ = weight.stored_by(trace.store)
        if id(real) not in trace.names:  # A value that the model computed, and so may write to.
            codes = codes.clone()
        trace.memo[key] = tag(codes, Params(scale, 0 if zero_point is None else zero_point, dtype, axis, real))
    return trace.memo[key]


def real_value(value: Tensor) -> Tensor | None:
    """The real tensor, quantized if `value` is, behind a value that does not depend on the inputs."""
    trace, parameters = current(), params_of(value)
    if parameters is None or not is_traced(value):
        return trace.constant(value)
    if parameters.real is not None and trace.is_constant(value):
        return parameters.real
    codes = trace.constant(value)
    if codes is None or not parameters.is_static:
        return None
    with untraced():
        return _upstream.quantized_from_codes(codes, parameters.scale, parameters.zero_point)


def per_channel(scales: Tensor, zero_points: Tensor, axis: int, rank: int, dtype: torch.dtype) -> Params:
    shape = along(axis, rank)
    return Params(scales.float().reshape(shape), zero_points.reshape(shape), dtype, axis % rank)


def write(target: Tensor, result: Tensor) -> Tensor:
    """Finish an in-place operator."""
    if result is not target:
        torch.ops.aten.copy_.default(target, result)
    return tag(target, params(result))


def scalar_tensor(value: Any) -> Tensor:
    is_flag, is_whole = isinstance(value, (bool, torch.SymBool)), isinstance(value, (int, torch.SymInt))
    return torch.scalar_tensor(value, dtype=torch.bool if is_flag else torch.int64 if is_whole else torch.float32)
