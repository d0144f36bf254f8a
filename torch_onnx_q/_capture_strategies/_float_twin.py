"""Quantized calls without a table row: try the float operator in between, or record what is missing."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies import _calls, _values
from torch_onnx_q._capture_strategies._packed import Packed
from torch_onnx_q._capture_strategies._table import REFUSED, Operator
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._errors import Unsupported, summarize
from torch_onnx_q._program import example_size, without_values
from torch_onnx_q._weights import Weight

_OUTPUT_PARAMETERS = ("output_scale", "output_zero_point", "scale", "zero_point")


@dataclasses.dataclass(frozen=True)
class OpaqueCall:
    """What a `torch_onnx_q::opaque` node stands for. `arguments` has an Ellipsis for each of the node's tensors."""

    operator: str
    overload: Any
    arguments: Any
    reason: str = ""  # Empty if the user's table has it.


def _sample(value: Any, generator: torch.Generator) -> Any:
    """A real argument like the traced one: its own value if constant, otherwise random."""
    if isinstance(value, Packed):
        return value.real
    if not isinstance(value, Tensor) or _calls.is_tensor_subclass(value):
        return example_size(value)
    parameters = _values.params_of(value)
    real = _values.real_value(value)
    shape, dtype = [example_size(size) for size in value.shape], value.dtype
    with untraced():
        if real is not None:
            return real.clone()
        if parameters is None:
            return (
                torch.randn(shape, generator=generator).to(dtype)
                if dtype.is_floating_point
                else torch.zeros(shape, dtype=dtype)
            )
        low, high = max(parameters.limits[0], -(2**15)), min(parameters.limits[1], 2**15)
        codes = torch.randint(low, high + 1, shape, generator=generator).to(dtype)
        if parameters.channels_last and len(shape) == 4:
            codes = codes.contiguous(memory_format=torch.channels_last)
        grid = (parameters.scale, parameters.zero_point) if parameters.is_static else (0.05, (low + high) // 2)
        return _upstream.quantized_from_codes(codes, *grid)


def run_on_samples(func: Any, args: Any, kwargs: Any, seed: int = 0) -> tuple[Any, Any, Any]:
    """Sample arguments, and what PyTorch's own kernel makes of them."""
    with untraced():
        generator = torch.Generator().manual_seed(seed)
    args, kwargs = _calls.map_leaves(lambda value: _sample(value, generator), (args, kwargs))
    with untraced():
        # clone() would make a quantized tensor contiguous, and some kernels depend on the layout.
        copies = _calls.map_leaves(
            lambda value: copy.deepcopy(value) if type(value) is Tensor else value, (args, kwargs)
        )
        return args, kwargs, func(*copies[0], **copies[1])


def matches_kernel(func: Any, twin: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
    """The kernel's result on samples, if `twin` on dequantized samples is within one step of it on each of three."""
    results: list[Tensor] = []
    for seed in range(3):
        samples, named, expected = run_on_samples(func, args, kwargs, seed)
        with untraced():
            floats = _calls.map_leaves(
                lambda v: v.dequantize() if getattr(v, "is_quantized", 0) else v, (samples, named)
            )
            actual = twin(*floats[0], **floats[1])
            if not (isinstance(expected, Tensor) and isinstance(actual, Tensor) and expected.shape == actual.shape):
                return None
            if expected.is_quantized:
                grid = (expected.q_scale(), expected.q_zero_point(), expected.dtype)
                steps = torch.quantize_per_tensor(actual, *grid).int_repr().long() - expected.int_repr().long()
                agrees = bool((steps.abs() <= 1).all()) and all(
                    grid[:2] == (r.q_scale(), r.q_zero_point()) for r in results
                )
            else:
                agrees = expected.dtype == actual.dtype and torch.allclose(expected, actual, rtol=1e-5, atol=1e-6)
        if not agrees:
            return None
        results.append(expected)
    return results[0]


def _twin_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    name = _calls.operator_name(func)
    if name.startswith("aten::"):
        return func
    short = name.partition("::")[2].removeprefix("quantized_")
    float_operator, bound = _calls.packet_of(f"aten::{short}"), _calls.bind(func, args, kwargs)
    if float_operator is None or bound is None:
        return None
    kept = [argument.name not in _OUTPUT_PARAMETERS for argument in bound[0]._schema.arguments]

    def twin(*args: Any, **kwargs: Any) -> Any:
        ordered = _calls.bind(bound[0], args, kwargs)[1]  # type: ignore[index]
        return float_operator(*(value for value, keep in zip(ordered, kept) if keep))

    return twin


def fall_back(func: Any, args: Any, kwargs: Any) -> Any:
    """Use the float operator between dequantize and quantize, if it matches the real kernel."""
    trace, name = current(), _calls.operator_name(func)
    bound = _calls.bind(func, args, kwargs)
    if bound is not None and bound[0] in trace.user_operators:
        return leave_to_user(*bound, func, args, kwargs, None)
    if name in REFUSED:
        return leave_gap(func, args, kwargs, REFUSED[name])
    twin = _twin_of(func, args, kwargs)
    static = all(p.is_static for p in map(_values.params_of, _calls.leaves((args, kwargs))) if p)
    try:
        sample = matches_kernel(func, twin, args, kwargs) if twin and static and "out" not in kwargs else None
    except (RuntimeError, TypeError):
        sample = None
    if sample is None or twin is None:
        return leave_gap(func, args, kwargs, "It has no translation, and no float operator matches its kernel.")
    trace.findings.fallbacks[name] = "its float twin, which matched the real kernel on samples"
    floats = _calls.map_leaves(_values.dequantize, (args, kwargs))
    result = _like(sample, twin(*floats[0], **floats[1]))
    return _values.write(args[0], result) if _calls.is_in_place(name, [], kwargs) else result


def _like(sample: Tensor, values: Tensor) -> Tensor:
    """Quantize `values` as the kernel quantized `sample`."""
    with untraced():
        grid = sample.is_quantized and _values.Params(sample.q_scale(), sample.q_zero_point(), sample.dtype)
    return _values.quantize(values, grid) if grid else values


def leave_gap(func: Any, args: Any, kwargs: Any, reason: str) -> Any:
    """Record the call as unsupported and carry on, so that one error can list every such call."""
    bound = _calls.bind(func, args, kwargs)
    call = OpaqueCall(_calls.operator_name(func), bound and bound[0], _described(bound[1] if bound else args), reason)
    tensors = [value for value in _calls.leaves((args, kwargs)) if isinstance(value, _upstream.FakeTensor)]
    try:
        return _opaque_like_sample(call, tensors, func, args, kwargs)
    except Unsupported:
        raise Unsupported(reason) from None


def _described(value: Any) -> Any:
    def describe(leaf: Any) -> Any:
        parameters = _values.params_of(leaf)
        spec = without_values(leaf)
        return (
            None
            if isinstance(leaf, Packed)
            else dataclasses.replace(spec, dtype=str(parameters.dtype))
            if parameters
            else spec
        )

    return _calls.map_leaves(describe, list(value))


def leave_to_user(overload: Any, ordered: list[Any], func: Any, args: Any, kwargs: Any, row: Operator | None) -> Any:
    """The user's function gets real values: quantized tensors dequantized, a packed weight as `(weight, bias)`."""
    takes_quantized = any(isinstance(value, Packed) or _values.params_of(value) for value in _calls.leaves(ordered))
    if not takes_quantized and not overload.name().startswith("aten::quantize"):  # An ordinary node will do.
        return func(*args, **kwargs)
    tensors: list[Tensor] = []

    def hole(value: Any) -> Any:
        if isinstance(value, Packed):
            weight = value.weight_and_bias[0]
            stored = (
                _values.dequantize_weight(weight) if isinstance(weight, Weight) else current().store(weight, value.name)
            )
            return hole(stored.float()), hole(value.stored_bias())
        if not isinstance(value, Tensor):
            return value
        tensors.append(_values.dequantize(value))
        return ...

    call = OpaqueCall(_calls.operator_name(func), overload, _calls.map_leaves(hole, ordered))
    if row is None:
        return _opaque_like_sample(call, tensors, func, args, kwargs)
    ours = row.handler(*ordered)
    if not isinstance(ours, Tensor):
        raise Unsupported("custom_translation_table takes quantized operators with one output only.")
    parameters = _values.params_of(ours)
    result = _opaque(call, tensors, list(ours.shape), torch.float32 if parameters else ours.dtype)
    return _values.quantize(result, parameters) if parameters else result


def _opaque(call: OpaqueCall, tensors: list[Tensor], shape: list[Any], dtype: torch.dtype) -> Tensor:
    calls = current().opaque_calls
    calls.append(call)
    return _ops.opaque(call.operator, len(calls) - 1, tensors, shape, dtype)


def _opaque_like_sample(call: OpaqueCall, tensors: list[Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    try:
        sample = run_on_samples(func, args, kwargs)[2]
    except Exception as error:
        raise Unsupported(f"PyTorch's own kernel fails on it: {summarize(error)}") from error
    symbols = {
        example_size(size): size for tensor in reversed(tensors) for size in tensor.shape if not isinstance(size, int)
    }

    def stand_for(output: Any) -> Any:
        if not isinstance(output, Tensor):
            raise Unsupported("It returns something other than tensors.")
        with untraced():
            shape, dtype = list(output.shape), torch.float32 if output.is_quantized else output.dtype
        same_shape = next((t.shape for t in tensors if list(map(example_size, t.shape)) == shape), None)
        return _like(output, _opaque(call, tensors, list(same_shape or [symbols.get(n, n) for n in shape]), dtype))

    return _calls.map_leaves(stand_for, sample)
