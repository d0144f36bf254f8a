"""For a quantized call without a table row: the float operator in between, if it matches the kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_onnx_q._capture_strategies import _calls, _values
from torch_onnx_q._capture_strategies._kernel_samples import matches_kernel, quantize_like
from torch_onnx_q._capture_strategies._opaque import leave_gap, leave_to_user
from torch_onnx_q._capture_strategies._table import REFUSED
from torch_onnx_q._capture_strategies._trace import current

_OUTPUT_PARAMETERS = ("output_scale", "output_zero_point", "scale", "zero_point")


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
    result = quantize_like(sample, twin(*floats[0], **floats[1]))
    return _values.write(args[0], result) if _calls.is_in_place(name, [], kwargs) else result
