"""These helpers run PyTorch's own kernels on samples, to learn what they do."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._graph._fx_nodes import example_size
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor, is_tensor_subclass
from torch_onnx_q._tensor_tools._nesting import map_leaves


def _sample(value: object, generator: torch.Generator) -> Any:
    """Return a real argument like the traced one: its own value if constant, otherwise random."""
    if isinstance(value, Packed):
        return value.real
    if not isinstance(value, Tensor) or is_tensor_subclass(value):
        return example_size(value)
    parameters = _values.params_of(value)
    real = _values.real_value(value)
    shape, dtype = [example_size(size) for size in value.shape], value.dtype
    with untraced():
        if real is not None:
            return real.clone()
        if parameters is None and dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(dtype)
        if parameters is None:
            return torch.zeros(shape, dtype=dtype)
        low, high = max(parameters.limits[0], -(2**15)), min(parameters.limits[1], 2**15)
        codes = torch.randint(low, high + 1, shape, generator=generator).to(dtype)
        if parameters.channels_last and len(shape) == 4:
            codes = codes.contiguous(memory_format=torch.channels_last)
        qparams = (parameters.scale, parameters.zero_point) if parameters.is_static else (0.05, (low + high) // 2)
        return _upstream.quantized_from_codes(codes, *qparams)


def run_on_samples(func: Function, args: Sequence[Any], kwargs: Keywords, seed: int = 0) -> tuple[Any, Any, Any]:
    """Return sample arguments, and what PyTorch's own kernel makes of them."""
    with untraced():
        generator = torch.Generator().manual_seed(seed)
    args, kwargs = map_leaves(lambda value: _sample(value, generator), (args, kwargs))
    with untraced():
        # clone() would make a quantized tensor contiguous, and some kernels depend on the layout.
        own_args, own_kwargs = map_leaves(
            lambda value: copy.deepcopy(value) if type(value) is Tensor else value, (args, kwargs)
        )
        return args, kwargs, func(*own_args, **own_kwargs)


def matches_kernel(func: Function, twin: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> Tensor | None:
    """Return the kernel's result on samples, if `twin` on dequantized ones is within a step of it in three runs."""
    results: list[Tensor] = []
    for seed in range(3):
        samples, named, expected = run_on_samples(func, args, kwargs, seed)
        with untraced():
            float_args, float_kwargs = map_leaves(
                lambda v: v.dequantize() if is_quantized_tensor(v) else v, (samples, named)
            )
            actual = twin(*float_args, **float_kwargs)
            if not (isinstance(expected, Tensor) and isinstance(actual, Tensor) and expected.shape == actual.shape):
                return None
            if is_quantized_tensor(expected):
                qparams = (expected.q_scale(), expected.q_zero_point(), expected.dtype)
                steps = torch.quantize_per_tensor(actual, *qparams).int_repr().long() - expected.int_repr().long()
                keeps_its_qparams = all(qparams[:2] == (other.q_scale(), other.q_zero_point()) for other in results)
                agrees = keeps_its_qparams and bool((steps.abs() <= 1).all())
            else:
                agrees = expected.dtype == actual.dtype and torch.allclose(expected, actual, rtol=1e-5, atol=1e-6)
        if not agrees:
            return None
        results.append(expected)
    return results[0]


def quantize_like(sample: Tensor, values: Tensor) -> Tensor:
    """Quantize `values` as the kernel quantized `sample`."""
    with untraced():
        qparams = is_quantized_tensor(sample) and _values.Params(sample.q_scale(), sample.q_zero_point(), sample.dtype)
    return _values.quantize(values, qparams) if qparams else values
