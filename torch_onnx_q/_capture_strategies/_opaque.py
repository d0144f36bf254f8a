"""Calls that are recorded by name only: the user's to translate, or gaps to report."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies import _calls, _values
from torch_onnx_q._capture_strategies._kernel_samples import quantize_like, run_on_samples
from torch_onnx_q._capture_strategies._packed import Packed
from torch_onnx_q._capture_strategies._table import Operator
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._errors import Unsupported, summarize
from torch_onnx_q._graph._fx_nodes import example_size, without_values
from torch_onnx_q._graph._weights import Weight


@dataclasses.dataclass(frozen=True)
class OpaqueCall:
    """What a `torch_onnx_q::opaque` node stands for. `arguments` has an Ellipsis for each of the node's tensors."""

    operator: str
    overload: Any
    arguments: Any
    reason: str = ""  # Empty if the user's table has it, or `translate` is set.
    translate: Callable[..., object] | None = None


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
        return quantize_like(
            output, _opaque(call, tensors, list(same_shape or [symbols.get(n, n) for n in shape]), dtype)
        )

    return _calls.map_leaves(stand_for, sample)
