"""This fallback records a quantized call that has no table row as its float operator, if that matches the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_onnx_q import _upstream
from torch_onnx_q._calls import _operators
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._kernel_samples import matches_kernel, quantize_like
from torch_onnx_q._recording._trace import current
from torch_onnx_q._sources.torch_ao._table import TABLE
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._text._log import log_fallback

_OUTPUT_PARAMETERS = ("output_scale", "output_zero_point", "scale", "zero_point")


def _twin_of(func: Function, args: Sequence[Any], kwargs: Keywords) -> Callable[..., Any] | None:
    name = _operators.operator_name(func)
    if name.startswith("aten::"):
        return func
    short = name.partition("::")[2].removeprefix("quantized_")
    float_operator, bound = _operators.packet_of(f"aten::{short}"), _operators.bind(func, args, kwargs)
    if float_operator is None or bound is None:
        return None
    kept = [argument.name not in _OUTPUT_PARAMETERS for argument in _upstream.schema_of(bound.overload).arguments]

    def twin(*args: object, **kwargs: object) -> Any:
        ordered = _operators.ordered_arguments(bound.overload, args, kwargs)
        return float_operator(*(value for value, keep in zip(ordered, kept) if keep))

    return twin


def fall_back(func: Function, args: Sequence[Any], kwargs: Keywords) -> Any:
    """Use the float operator between dequantize and quantize, if it matches the real kernel."""
    trace, name = current(), _operators.operator_name(func)
    if name in TABLE.refused:
        raise Unsupported(TABLE.refused[name])
    twin = _twin_of(func, args, kwargs)
    static = all(p.is_static for p in map(_values.params_of, leaves((args, kwargs))) if p)
    try:
        sample = matches_kernel(func, twin, args, kwargs) if twin and static and "out" not in kwargs else None
    except (RuntimeError, TypeError):
        log_fallback(f"the float twin of {name} does not run")
        sample = None
    if sample is None or twin is None:
        raise Unsupported("It has no translation, and no float operator matches its kernel.")
    trace.findings.fallbacks[name] = "its float twin, which matched the real kernel on samples"
    float_args, float_kwargs = map_leaves(_values.dequantize, (args, kwargs))
    result = quantize_like(sample, twin(*float_args, **float_kwargs))
    return _values.write(args[0], result) if _operators.is_in_place(name, kwargs) else result
