"""This module traces an `autograd.Function` with a `symbolic` method, whose `forward` may be only a placeholder."""

import functools
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._arguments import _symbolics
from torch_onnx_q._errors import ExportError, Unsupported, summarize
from torch_onnx_q._graph._fx_nodes import SYMBOLS, same_sizes
from torch_onnx_q._ops._opaque_call import OpaqueCall
from torch_onnx_q._process._patches import Patch, with_forwards
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._trace import current, is_traced, without_capture_mode
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._text._log import log_fallback


class Placeholder(ExportError):
    """The file would hold a `forward` that only stands in for its `symbolic`."""


def intercepted(symbolic_opset: int | None) -> Patch:
    """Record the calls of such functions in a trace. Without `symbolic_opset`, `forward` is traced."""
    return _replaced(lambda function: _wrapped(function, symbolic_opset))


def noted(called: list[type]) -> Patch:
    """Add the class of each such call to a list."""

    def noting(function: type[torch.autograd.Function]) -> Callable[..., object]:
        forward = function.forward

        @functools.wraps(forward)
        def wrapper(*args: object, **kwargs: object) -> object:
            called.append(function)
            return forward(*args, **kwargs)

        return wrapper

    return _replaced(noting)


def _replaced(wrap: Callable[[type[torch.autograd.Function]], Callable[..., object]]) -> Patch:
    functions = (each for each in _subclasses(torch.autograd.Function) if not each.__module__.startswith("torch."))
    return with_forwards({function: wrap(function) for function in functions if hasattr(function, "symbolic")})


def _subclasses(kind: type[torch.autograd.Function]) -> list[type[torch.autograd.Function]]:
    return list(dict.fromkeys(inner for child in kind.__subclasses__() for inner in (*_subclasses(child), child)))


def _wrapped(function: type[torch.autograd.Function], symbolic_opset: int | None) -> Callable[..., object]:
    forward, thread = function.forward, threading.get_ident()
    takes_context = function.setup_context is torch.autograd.Function.setup_context

    @functools.wraps(forward)
    def wrapper(*args: object, **kwargs: object) -> object:
        result = forward(*args, **kwargs)
        arguments = [*(args[1:] if takes_context else args), *kwargs.values()]
        if threading.get_ident() != thread or not any(map(is_traced, leaves([arguments, result]))):
            return result
        is_placeholder = not all(_reads_values(y, arguments) for y in leaves([result]) if is_traced(y))
        if symbolic_opset is not None:
            try:
                return _through_symbolic(function, arguments, result, symbolic_opset)
            except Unsupported as reason:
                if is_placeholder:
                    raise ExportError(
                        str(reason), operator=function.__name__, module=current().position.module
                    ) from reason
                log_fallback("`forward` stands in for `symbolic`")
                current().warn(f"{reason} The file holds what its `forward` computes instead.")
        elif is_placeholder:
            raise Placeholder(
                f"{function.__name__}.forward does not read its inputs, so it is a placeholder for its `symbolic`. "
                "Export with dynamo=False to use `symbolic`.",
                operator=function.__name__,
                module=current().position.module,
            )
        return result

    return wrapper


def _reads_values(output: Tensor, arguments: list[object]) -> bool:
    return current().depends_on(output, list(filter(is_traced, leaves(arguments))))


def _as_operand(value: object) -> object:
    """Return a value as the old exporter hands it on: a dynamic size becomes a tensor."""
    if isinstance(value, SYMBOLS):
        dtypes = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
        return torch.full((), value, dtype=dtypes[type(value)])  # type: ignore[call-overload]
    return _values.dequantize(value) if isinstance(value, Tensor) else value


def _through_symbolic(
    function: type[torch.autograd.Function], arguments: list[object], result: object, opset: int
) -> object:
    calls, symbolic = current().opaque_calls, function.symbolic  # type: ignore[attr-defined]
    with without_capture_mode() as enter:
        arguments = map_leaves(enter, arguments)
        operands = map_leaves(_as_operand, arguments)
        try:
            _symbolics.run_once(symbolic, operands, opset)
        except Exception as error:
            raise Unsupported(
                f"{function.__name__}.symbolic fails without the old exporter's graph ({summarize(error)})."
            ) from error
        tensors = [value for value in leaves(operands) if isinstance(value, Tensor)]
        holes = map_leaves(lambda value: ... if isinstance(value, Tensor) else value, operands)
        translate = _symbolics.once(symbolic, opset)
        outputs = [output for output in leaves([result]) if isinstance(output, Tensor)]
        replacements = {}
        for index, output in enumerate(outputs):
            # A placeholder's sizes are made up, unless they are an input's.
            is_known = _reads_values(output, arguments) or any(same_sizes(output.shape, t.shape) for t in tensors)
            shape = [size if is_known or not isinstance(size, int) else -1 for size in output.shape]
            calls.append(OpaqueCall(function.__name__, None, holes, translate=functools.partial(translate, index)))
            replacements[id(output)] = _ops.opaque(function.__name__, len(calls) - 1, tensors, shape, output.dtype)
    return map_leaves(lambda output: replacements.get(id(output), output), result)
