"""Capture: from a model to an ExportedProgram with no packed object or quantized type left in it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from torch_onnx_q import _dynamic_shapes, _memory, _upstream
from torch_onnx_q._capture_strategies._detection import has_quantized_input, holds_quantization
from torch_onnx_q._capture_strategies._ends import copy_inputs, flatten_outputs
from torch_onnx_q._capture_strategies._position import failing_module
from torch_onnx_q._capture_strategies._restoring import restored
from torch_onnx_q._capture_strategies._script import is_script
from torch_onnx_q._capture_strategies._stand_in import StandIn
from torch_onnx_q._capture_strategies._tracer import Captured, Tracer, depends_on_values
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._isolation import in_onnx_export

__all__ = [
    "Captured",
    "capture",
    "copy_inputs",
    "flatten_outputs",
    "has_quantized_input",
    "holds_quantization",
    "restored",
]


def capture(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    findings: Findings,
    user_operators: frozenset[Any] = frozenset(),
    evaluate: bool = False,
) -> Captured:
    """`evaluate` captures the model in eval mode, whatever mode it is in."""
    if isinstance(model, torch.export.ExportedProgram):
        if not holds_quantization(model):
            return Captured(model, stock=True)
        args, kwargs = _dynamic_shapes.example_inputs(model)
        dynamic_shapes = _dynamic_shapes.dynamic_shapes_of(model, args, kwargs)
        model = model.module()
    if not (isinstance(model, torch.nn.Module) or is_script(model)):
        raise ExportError(f"The model must be an nn.Module, an ExportedProgram or TorchScript, not {type(model)}.")

    def by_us(assuming: bool = False) -> Captured:
        if not assuming:
            with _kept_as_it_is(model, findings):
                _run_once(model, args, kwargs, evaluate)
        try:
            with restored(model):
                return Tracer(model, findings, user_operators, evaluate).trace(args, kwargs, dynamic_shapes, assuming)
        except ExportError:
            raise
        except Exception as error:
            if depends_on_values(error) and not assuming:
                return by_us(assuming=True)
            raise _explained(error) from error

    with in_onnx_export():
        if holds_quantization(model) or _needs_stand_in(model, (args, kwargs)):
            return by_us()
        program, error = _by_upstream(model, args, kwargs, dynamic_shapes)
        if program is not None and not holds_quantization(program):
            return Captured(program, stock=True)
        try:  # It may quantize inside `forward`, with nothing to show for it in its attributes.
            return by_us()
        except ExportError as ours:
            is_better = isinstance(ours, ModelFailure) or ours.operator or ours.__cause__ is None
            if error is None or is_better or isinstance(ours.__cause__, type(error)):
                raise
            raise ExportError(f"torch.export could not trace the model. {summarize(error)}") from error


@contextlib.contextmanager
def _kept_as_it_is(model: Any, findings: Findings) -> Iterator[None]:
    """The stand-in does not see what is written to the model itself, and so may read a stale value."""
    advice = "Set it through `self` or a closure."
    try:
        with restored(model) as changed:
            yield
    except ModelFailure as error:
        if not changed:
            raise
        raise ExportError(f"The model sets '{changed[0]}' through a global or a helper object. {advice}") from error
    for name in changed:
        findings.warn(
            "The model sets an attribute through a global or a helper object. "
            f"If `forward` reads it through `self`, the file has its old value. {advice}",
            name,
        )


def _needs_stand_in(model: Any, inputs: Any) -> bool:
    return has_quantized_input(inputs) or is_script(model) or any(map(is_script, model.modules()))


def _by_upstream(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> tuple[Any, Exception | None]:
    errors = []
    for strategy in _upstream.CAPTURE_STRATEGIES:
        result = strategy(verbose=False)(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        if result.success:
            _memory.release_later(node.meta.get("val") for node in result.exported_program.graph.nodes)
            return result.exported_program, None
        errors.append(result.exception)
        if "quantiz" in str(result.exception):
            break
    return None, errors[0]


def _run_once(model: Any, args: Any, kwargs: Any, evaluate: bool) -> None:
    """Tracing computes no values, so it would accept inputs that the model's kernels reject."""
    stand_in = StandIn(model, Findings(), tracing=False, evaluate=evaluate)
    args, kwargs = copy_inputs((args, kwargs))
    try:
        with torch.no_grad(), warnings.catch_warnings(), stand_in.position.at(""):
            warnings.simplefilter("ignore")
            stand_in.root(*args, **kwargs)
    except ExportError:
        raise
    except Exception as error:
        raise ModelFailure(
            f"The model itself fails on the example inputs. Check their shapes and types. {summarize(error)}",
            module=failing_module(error),
        ) from error


def _explained(error: Exception) -> ExportError:
    advice = ""
    if depends_on_values(error):
        advice = " Its control flow or shapes depend on tensor values: use torch.where, or script that part."
    elif any(words in str(error) for words in ("onstraint", "specialized", "static shape", "inconsistencies")):
        advice = " The model fixes an axis that was declared dynamic: make that axis static."
    return ExportError(
        f"torch.export could not trace the model.{advice} {summarize(error)}",
        operator=getattr(error, "torch_onnx_q_operator", ""),
        module=failing_module(error),
    )
