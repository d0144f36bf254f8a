"""These helpers represent quantized activations during capture.

One is a traced tensor of integer codes, whose parameters the trace keeps beside it. Shapes, views and
in-place writes therefore work as they do on any tensor, and each value keeps its own scale.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._memory import trim_after
from torch_onnx_q._recording._trace import Trace, current, is_traced, once_per_trace, untraced
from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._text._paths import qualified

Scalar = float | Tensor  # A scale or a zero point: a number if it is known at export.


@dataclasses.dataclass(frozen=True)
class Params:
    """`Params` are numbers if per tensor and known at export, or else tensors without axes or of the codes' rank."""

    scale: Any
    zero_point: Any
    dtype: torch.dtype  # The quantized type that the model sees.
    axis: int | None = None
    real: Tensor | None = None  # The quantized tensor itself, if it is a constant.
    channels_last: bool = False  # The layout that PyTorch's kernel would have given it.

    @property
    def is_static(self) -> bool:
        return not isinstance(self.scale, Tensor) and not isinstance(self.zero_point, Tensor)

    @property
    def limits(self) -> tuple[int, int]:
        info = torch.iinfo(self.dtype)
        return info.min, info.max

    @property
    def code_type(self) -> torch.dtype:
        return code_type(*self.limits)

    def derived(self, **changes: Any) -> Params:
        """Return the parameters for a value that is computed from this one, and so is no constant."""
        return dataclasses.replace(self, real=None, **changes)

    def rescaled(self, scale: Scalar, zero_point: Scalar) -> Params:
        return self.derived(scale=number(scale), zero_point=number(zero_point), axis=None)


@once_per_trace
def _params_by_tensor(trace: Trace) -> ByIdentity[Params]:
    return ByIdentity()


def params_of(value: object) -> Params | None:
    return _params_by_tensor(current()).get(value) if isinstance(value, Tensor) else None


def params(value: object) -> Params:
    found = params_of(value)
    if found is None:
        raise Unsupported("It needs a quantized tensor, and got a float one. Is a QuantStub missing?")
    return found


def tag(codes: Tensor, parameters: Params) -> Tensor:
    _params_by_tensor(current())[codes] = parameters
    return codes


def tag_like(tensor: Tensor, example: Tensor) -> Tensor:
    """Return `tensor`, quantized if `example` is."""
    parameters = params_of(example)
    return tensor if parameters is None else tag(tensor, parameters.derived())


def number(value: object) -> Any:
    """Return a scale or zero point as a Python number if it is known at export, else as a tensor without axes."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return as_tensor(cast(float, value), torch.float32)
    if not isinstance(value, Tensor):
        return value
    real = current().constant(value)
    if real is None:
        return value.reshape(())
    with untraced():
        return real.item()


def as_tensor(value: Scalar, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=dtype)


def to_codes(x: Tensor, scale: Scalar, zero_point: Scalar, low: int, high: int, dtype: torch.dtype) -> Tensor:
    x = x if x.dtype == torch.float32 else x.float()
    if isinstance(scale, Tensor) or not _is_whole_number(zero_point):
        return _ops.quantize_blocks(x, *_as_tensors(scale, zero_point, dtype), low, high, dtype)
    if not (math.isfinite(scale) and scale > 0):
        raise Unsupported(f"Its scale is {scale}. Calibrate on finite data that is not constant, and convert again.")
    return _ops.quantize(x, scale, int(zero_point), low, high, dtype)


def from_codes(codes: Tensor, scale: Scalar, zero_point: Scalar) -> Tensor:
    if codes.is_floating_point() and (isinstance(zero_point, Tensor) or zero_point):
        # DequantizeLinear takes no zero point for float8, and that type may not hold it.
        return _ops.dequantize_blocks(codes, *_as_tensors(scale, zero_point, torch.float32), None)
    if isinstance(scale, Tensor) or not _is_whole_number(zero_point):
        return _ops.dequantize_blocks(codes, *_as_tensors(scale, zero_point, codes.dtype), None)
    return _ops.dequantize(codes, scale, int(zero_point))


def _is_whole_number(zero_point: Scalar) -> bool:
    return not isinstance(zero_point, Tensor) and zero_point % 1 == 0


def _as_tensors(scale: Scalar, zero_point: Scalar, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    zeros: Tensor | None
    if isinstance(zero_point, Tensor):
        zeros = zero_point
    elif zero_point == 0:
        zeros = None
    else:
        zeros = as_tensor(zero_point, dtype if _is_whole_number(zero_point) else torch.float32)
    return scale if isinstance(scale, Tensor) else as_tensor(scale, torch.float32), zeros


def quantize(x: Tensor, parameters: Params) -> Tensor:
    codes = to_codes(x, parameters.scale, parameters.zero_point, *parameters.limits, parameters.code_type)
    return tag(codes, parameters.derived())


def dequantize(value: Tensor) -> Any:
    """Return the real values of a quantized tensor. Any other comes back as it is."""
    parameters = params_of(value)
    return value if parameters is None else from_codes(value, parameters.scale, parameters.zero_point)


def dequantize_weight(weight: Weight) -> Tensor:
    trim_after(math.prod(weight.sizes))
    return weight.dequantized(current().store, lambda operator, *arguments: operator(*arguments))


def name_of(constant: Tensor, otherwise: str = "weight") -> str:
    """Return the name of the parameter behind a constant, or else a name in the current module."""
    trace = current()
    origin = trace.origin(constant)
    stored = (name for tensor, name in reversed(trace.stored) if tensor is origin)
    name = trace.names.get(origin) or trace.folded_names.get(origin) or next(stored, None)
    return name or qualified(trace.position.module, otherwise)


def real_value(value: Tensor) -> Tensor | None:
    """Return the real tensor, quantized if `value` is, behind a value that does not depend on the inputs."""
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


def scalar_tensor(value: object) -> Tensor:
    """Make a tensor of a number, which may be symbolic."""
    if isinstance(value, (bool, torch.SymBool)):
        dtype = torch.bool
    elif isinstance(value, (int, torch.SymInt)):
        dtype = torch.int64
    else:
        dtype = torch.float32
    return torch.scalar_tensor(cast(float, value), dtype=dtype)


def constant_of(value: object) -> Any:
    """Return a number as it is, and the real value of a tensor, or None if that depends on the inputs."""
    return current().constant(value) if isinstance(value, Tensor) else value
