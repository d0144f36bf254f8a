"""An opaque call is recorded by name only, for the user to translate or to report as a missing translation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops, _sources, _upstream
from torch_onnx_q._calls import _operators
from torch_onnx_q._calls._operators import Bound, Function, Keywords
from torch_onnx_q._errors import ExportError, Unsupported, summarize
from torch_onnx_q._graph._fx_nodes import example_size, without_values
from torch_onnx_q._ops._opaque_call import OpaqueCall
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._kernel_samples import quantize_like, run_on_samples
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._table import Operator
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._tensor_tools._kinds import is_quantized_tensor
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves

_MAKE_QUANTIZED_TENSORS = (
    "aten::quantize_per_tensor",
    "aten::quantize_per_tensor_dynamic",
    "aten::quantize_per_channel",
)


def leave_untranslated(func: Function, args: Sequence[Any], kwargs: Keywords, reason: str) -> Any:
    """Record the call as unsupported and carry on, so that one error can list every such call."""
    bound = _operators.bind(func, args, kwargs)
    call = OpaqueCall(
        _operators.operator_name(func), bound and bound.overload, _described(bound.arguments if bound else args), reason
    )
    tensors = [value for value in leaves((args, kwargs)) if isinstance(value, _upstream.FakeTensor)]
    trace = current()
    trace.first_refusal = trace.first_refusal or ExportError(
        reason, operator=call.operator, module=trace.position.module
    )
    try:
        return _opaque_like_sample(call, tensors, func, args, kwargs)
    except Unsupported:
        raise Unsupported(reason) from None


def _described(arguments: Sequence[object]) -> list[object]:
    def describe(leaf: object) -> object:
        if isinstance(leaf, Packed):
            return None
        parameters, spec = _values.params_of(leaf), without_values(leaf)
        return spec if parameters is None else dataclasses.replace(spec, dtype=str(parameters.dtype), is_quantized=True)

    return map_leaves(describe, list(arguments))


def leave_to_user(bound: Bound, func: Function, args: Sequence[Any], kwargs: Keywords, row: Operator | None) -> Any:
    """Record a call for the user's function, which gets dequantized tensors and packed weights as `(weight, bias)`."""
    overload, ordered = bound
    takes_quantized = any(isinstance(value, Packed) or _values.params_of(value) for value in leaves(ordered))
    if not takes_quantized and _operators.operator_name(overload) not in _MAKE_QUANTIZED_TENSORS:
        return func(*args, **kwargs)  # An ordinary node will do.
    tensors: list[Tensor] = []

    def hole(value: object) -> Any:
        if isinstance(value, Packed):
            return tuple(map(hole, _sources.of_quantized_values().weight_and_bias(value)))
        if not isinstance(value, Tensor):
            return value
        tensors.append(_values.dequantize(value))
        return ...

    call = OpaqueCall(_operators.operator_name(func), overload, map_leaves(hole, ordered))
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


def _opaque_like_sample(
    call: OpaqueCall, tensors: list[Tensor], func: Function, args: Sequence[Any], kwargs: Keywords
) -> Any:
    try:
        _, _, sample = run_on_samples(func, args, kwargs)
    except Exception as error:
        raise Unsupported(f"PyTorch's own kernel fails on it: {summarize(error)}") from error
    symbols = {
        example_size(size): size for tensor in reversed(tensors) for size in tensor.shape if not isinstance(size, int)
    }

    def stand_for(output: object) -> Any:
        if not isinstance(output, Tensor):
            raise Unsupported("It returns something other than tensors.")
        with untraced():
            shape, dtype = list(output.shape), torch.float32 if is_quantized_tensor(output) else output.dtype
        same_shape = next((t.shape for t in tensors if list(map(example_size, t.shape)) == shape), None)
        return quantize_like(
            output, _opaque(call, tensors, list(same_shape or [symbols.get(n, n) for n in shape]), dtype)
        )

    return map_leaves(stand_for, sample)
