"""These rows record the aten operators that compute on the values of quantized tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._calls._operators import Function, Keywords, operator_name
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording import _plain_calls
from torch_onnx_q._recording._kernel_samples import matches_kernel
from torch_onnx_q._recording._table import WRITES_TO_OUT, Trait
from torch_onnx_q._recording._values import dequantize, params, params_of, quantize
from torch_onnx_q._sources.torch_ao._table import on_quantized, unchecked_on_quantized
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves


def first_quantized(args: Sequence[Any], kwargs: Keywords) -> Tensor:
    return next(value for value in leaves((args, kwargs)) if params_of(value))


def check_against_qnnpack(func: Function, twin: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> None:
    """Refuse a call that qnnpack gets wrong. Several kernels scramble channels-last tensors or mishandle settings."""
    if torch.backends.quantized.engine == "qnnpack" and matches_kernel(func, twin, args, kwargs) is None:
        raise Unsupported(
            "The qnnpack kernel returns wrong values for this call. Call contiguous() before it, use ReLU "
            "for ReLU6, or quantize under another engine."
        )


KEEPS = "with the input's parameters"


@on_quantized("relu relu_ relu6 relu6_ hardtanh hardtanh_ clamp clip", "Clip on the codes", qnnpack=True)
@on_quantized("leaky_relu leaky_relu_ gelu gelu_ threshold _threshold mean std", f"QDQ, {KEEPS}")
@on_quantized("avg_pool3d", f"QDQ, {KEEPS}", traits=Trait.POOLS)
@on_quantized("upsample_bilinear2d", f"QDQ, {KEEPS}", traits=Trait.TRUNCATES)
@on_quantized("grid_sample grid_sampler grid_sampler_2d", f"QDQ, {KEEPS}")
@on_quantized("max min sort topk masked_fill masked_fill_ fill_", f"QDQ, {KEEPS}")
@unchecked_on_quantized(
    "eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ equal argsort", "On dequantized values"
)
def same_qparams(func: Function, *args: object, qnnpack: bool = False, **kwargs: object) -> Any:
    if "out" in kwargs:
        raise Unsupported(WRITES_TO_OUT)
    if qnnpack:
        check_against_qnnpack(func, func, args, kwargs)
    qparams = params(first_quantized(args, kwargs))
    float_args, float_kwargs = map_leaves(dequantize, (args, kwargs))
    result = _plain_calls.call(operator_name(func), func, *float_args, **float_kwargs)
    return map_leaves(lambda y: quantize(y, qparams) if isinstance(y, Tensor) and y.is_floating_point() else y, result)


@on_quantized("sigmoid", "QDQ, with a scale of 1/256", span=1)
@on_quantized("hardsigmoid hardsigmoid_", "QDQ, with a scale of 1/256", span=1)
@on_quantized("tanh", "QDQ, with a scale of 1/128", span=2)
def _fixed_qparams(func: Function, input: Tensor, *, span: int, **kwargs: bool) -> Tensor:
    """Record an activation whose output lies in [0, 1] or [-1, 1], whatever the input's parameters."""
    own = params(input)
    low, high = own.limits
    code_of_zero = low if span == 1 else (low + high + 1) // 2
    zero_point = 0 if own.dtype == torch.qint32 else code_of_zero
    return quantize(func(dequantize(input), **kwargs), own.rescaled(span / (high - low + 1), zero_point))
