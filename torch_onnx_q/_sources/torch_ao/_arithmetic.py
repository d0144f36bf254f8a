"""These rows record quantized addition, multiplication, matmul and concatenation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording._table import WRITES_TO_OUT
from torch_onnx_q._recording._trace import current
from torch_onnx_q._recording._values import Params, Scalar, dequantize, number, params, params_of, quantize, tag
from torch_onnx_q._sources.torch_ao._table import operator, refuse


def _add_scalar(x: Tensor, scalar: float) -> tuple[Tensor, Params]:
    """Add a number as PyTorch does: move the zero point, and widen the scale if that would leave the range."""
    old = params(x)
    (low, high), steps = old.limits, round(scalar / old.scale)
    moved = old.zero_point - steps
    if low <= moved <= high:
        return tag(x.clone(), old.derived(zero_point=moved)), old.derived(zero_point=moved)
    span, zero_point = (high - moved, low) if moved < low else (moved - low, high)
    new = old.derived(scale=span / (high - low) * old.scale, zero_point=zero_point)
    return dequantize(x) + steps * old.scale, new


def _mul_scalar(x: Tensor, scalar: float) -> tuple[Tensor, Params]:
    old = params(x)
    if scalar > 0:
        return tag(x.clone(), old.derived(scale=old.scale * scalar)), old.derived(scale=old.scale * scalar)
    if scalar == 0:
        return dequantize(x) * 0, old.derived(scale=1.0, zero_point=0)
    return dequantize(x) * scalar, old.derived(scale=old.scale * -scalar, zero_point=sum(old.limits) - old.zero_point)


_SCALAR_FORMS = {torch.add: _add_scalar, torch.mul: _mul_scalar}
_ADD, _MUL = "QDQ Add. With a number: new parameters", "QDQ Mul. With a number: new parameters"


@operator("quantized::add add_scalar _quantized::add", _ADD, function=torch.add)
@operator("quantized::add_relu", _ADD, function=torch.add, relu=True)
@operator("quantized::mul mul_scalar", _MUL, function=torch.mul)
@operator("quantized::mul_relu mul_scalar_relu", _MUL, function=torch.mul, relu=True)
@operator("quantized::matmul", "QDQ MatMul", function=torch.matmul)
def _binary(a: Any, b: Any, *output: Scalar, function: Callable[..., Tensor], relu: bool = False) -> Tensor:
    if output:
        result, parameters = function(dequantize(a), dequantize(b)), params(a).rescaled(*output)
    else:
        x, scalar = (a, number(b)) if params_of(a) else (b, number(a))
        if isinstance(scalar, Tensor) or (function is torch.add and not params(x).is_static):
            raise Unsupported(
                "Its number or scale is computed at run time. Quantize the number and use the tensor form."
            )
        result, parameters = _SCALAR_FORMS[function](x, scalar)
    if params_of(result) and not relu:
        return result
    return quantize(torch.relu(dequantize(result)) if relu else result, parameters)


@operator("quantized::add_scalar_relu", _ADD)
def _add_scalar_relu(x: Tensor, scalar: Scalar) -> Tensor:
    if isinstance(scalar, Tensor):
        current().warn("PyTorch's add_scalar_relu skips its ReLU when the number is a tensor. The file does too.")
    return _binary(x, scalar, function=torch.add, relu=not isinstance(scalar, Tensor))


@operator("quantized::cat", "Concat of codes, requantized where their parameters differ")
@operator("quantized::cat_relu", "The same, and Clip", relu=True)
def _cat(
    tensors: Sequence[Tensor], dim: int, scale: Scalar | None, zero_point: Scalar | None, *, relu: bool = False
) -> Tensor:
    first = params(tensors[0])
    output = first.rescaled(
        first.scale if scale is None else scale, first.zero_point if zero_point is None else zero_point
    )
    joined = tag(torch.cat([requantize(tensor, output) for tensor in tensors], dim), output)
    return quantize(torch.relu(dequantize(joined)), output) if relu else joined


def requantize(x: Tensor, qparams: Params) -> Tensor:
    """Return `x`, quantized or not, as codes with these parameters."""
    own = params_of(x)
    if own and own.dtype == qparams.dtype:
        pairs = ((own.scale, qparams.scale), (own.zero_point, qparams.zero_point))
        if all(a is b or (own.is_static and qparams.is_static and a == b) for a, b in pairs):
            return x
    return quantize(dequantize(x), qparams)


def _out_variants() -> str:
    forms = [f"{name}{relu}" for name in ("add", "mul") for relu in ("", "_relu")]
    names = [f"{form}{end}" for form in forms for end in (".out", ".Scalar_out", "_out")]
    scalar_forms = [form.replace("add", "add_scalar").replace("mul", "mul_scalar") for form in forms]
    return f"quantized::cat_out cat_relu_out {' '.join(names + [f'{form}_out' for form in scalar_forms])}"


refuse(_out_variants(), WRITES_TO_OUT)
