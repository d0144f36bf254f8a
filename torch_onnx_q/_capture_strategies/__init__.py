"""Capture: from a model to an ExportedProgram with no packed object or quantized type left in it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch

from torch_onnx_q import _recognition, _sources, _upstream
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies import _examples
from torch_onnx_q._capture_strategies._builtins import shadowed
from torch_onnx_q._capture_strategies._detection import has_quantized_input, holds_quantization, listen_for_quantization
from torch_onnx_q._capture_strategies._examples import Example
from torch_onnx_q._capture_strategies._exposing import find_state, with_state_as_inputs
from torch_onnx_q._capture_strategies._streams import (
    CALLS,
    blamed_on_the_model,
    changed_between,
    is_small,
    tell_of_state,
    varied,
)
from torch_onnx_q._capture_strategies._tracer import Captured, Tracer, depends_on_values
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._execution._ends import copy_inputs, flatten_outputs
from torch_onnx_q._execution._kinds import is_script
from torch_onnx_q._execution._restoring import restored, unshare_arrays
from torch_onnx_q._execution._stand_in import StandIn
from torch_onnx_q._execution._write_guard import WriteGuard
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import schema_name, shape_of, tensors_in
from torch_onnx_q._graph._sizes import Axes, FixedSize, is_computed_as_one, pins_a_size
from torch_onnx_q._graph._source_lines import failing_line
from torch_onnx_q._process import _memory
from torch_onnx_q._process._isolation import in_onnx_export
from torch_onnx_q._text._log import log, log_fallback, tolerated
from torch_onnx_q._tracing._trace import is_traced

__all__ = [
    "CALLS",
    "Captured",
    "capture",
    "expose_state",
    "find_state",
    "has_quantized_input",
    "holds_quantization",
    "listen_for_quantization",
    "varied",
]


def expose_state(request: Request, findings: Findings) -> Request:
    """With the model's state among its inputs, if the user asks for that and it has any."""
    model = request.model
    is_program = isinstance(model, torch.export.ExportedProgram)
    if not request.options.expose_state or request.is_decoder or not (is_program or isinstance(model, torch.nn.Module)):
        return request
    with in_onnx_export():
        exposed = with_state_as_inputs(_as_a_module(request, model) if is_program else request, findings)
    return request if exposed.state is None else exposed


def capture(request: Request, findings: Findings) -> Captured:
    model = request.model
    if isinstance(model, torch.export.ExportedProgram):
        if not holds_quantization(model):
            with in_onnx_export():
                ours = _if_the_rule_finds_weights(model, lambda: _as_a_module(request, model), findings)
            return ours or Captured(model, is_stock=True)
        request = _as_a_module(request, model)
    elif isinstance(model, torch.nn.Module) or is_script(model):
        shapes = _upstream.convert_str_to_export_dim(request.dynamic_shapes)[0]
        request = dataclasses.replace(request, dynamic_shapes=shapes)
    else:
        raise ExportError(f"The model must be an nn.Module, an ExportedProgram or TorchScript, not {type(model)}.")
    with in_onnx_export():
        if holds_quantization(request.model) or _needs_stand_in(request):
            return _trace_stand_in(request, findings)
        program, error = _trace_as_pytorch_does(request)
        if program is not None and not holds_quantization(program) and not request.uses_symbolics:
            ours = _if_the_rule_finds_weights(program, lambda: request, findings)
            return ours or _unless_a_size_was_kept(Captured(program, is_stock=True), request, findings)
        try:  # It may quantize inside `forward`, with nothing to show for it in its attributes.
            return _trace_stand_in(request, findings)
        except ExportError as ours:
            is_specific = isinstance(ours, ModelFailure) or ours.operator or ours.__cause__ is None
            if error is None or is_specific or isinstance(ours.__cause__, type(error)):
                raise
            raise ExportError(
                f"torch.export could not trace the model. {summarize(error)}{failing_line(error)}"
            ) from error


def _as_a_module(request: Request, program: torch.export.ExportedProgram) -> Request:
    args, kwargs = _dynamic_shapes.example_inputs(program)
    shapes = _dynamic_shapes.dynamic_shapes_of(program, args, kwargs)
    return dataclasses.replace(request, model=program.module(), args=args, kwargs=kwargs, dynamic_shapes=shapes)


def _if_the_rule_finds_weights(
    stock: torch.export.ExportedProgram, request: Callable[[], Request], findings: Findings
) -> Captured | None:
    """A model that merely rounds something, or holds integers, keeps PyTorch's own graph."""
    if not _recognition.may_hold_quantized_weights(stock):
        return None
    own = Findings()
    with tolerated("only PyTorch's own trace works", ExportError):
        ours = _trace_stand_in(request(), own)
        if ours.recognised_layers:
            findings.add(own)
            return ours
    return None


def _trace_stand_in(request: Request, findings: Findings) -> Captured:
    given = _examples.as_given(request)
    if request.is_decoder:  # It has just been run, to see its cache.
        return _trace(request, given, findings)
    ranks = _run_once(request, given, findings)
    if (larger := _examples.enlarged(request)) is not None and _gives_the_same_ranks(request, larger, ranks):
        own = Findings()
        try:
            captured = _trace(request, larger, own)
        except FixedSize:
            if set(larger.enlarged) <= set(given.must_stay_open):
                raise
            log_fallback("the enlarged example fixes a size")
        except ExportError:  # The example as it is may work, and otherwise has the truer message.
            log_fallback("the enlarged example cannot be traced")
        else:
            findings.add(own)
            return captured
    return _trace(request, given, findings)


def _gives_the_same_ranks(request: Request, example: Example, ranks: list[int]) -> bool:
    try:
        return _run_once(request, example) == ranks
    except ExportError:
        log_fallback("the model fails on the enlarged example")
        return False


def _trace(request: Request, example: Example, findings: Findings, assuming: bool = False) -> Captured:
    own = Findings()
    with restored(request.model):
        tracer = Tracer(request, example, own)
        try:
            captured = tracer.trace(assuming)
        except Exception as error:
            if not tracer.wanted_builtins and (assuming or not depends_on_values(error)):
                findings.add(own)
                if isinstance(error, ExportError):
                    raise
                raise tracer.explain(error) from error
            log_fallback("the trace is tried with symbolic built-ins, or else with the example's side of a branch")
        else:
            findings.add(own)
            unshare_arrays(captured.program, request.model)
            return captured
    with shadowed(tracer.wanted_builtins.values()):
        return _trace(request, example, findings, assuming or not tracer.wanted_builtins)


def _unless_a_size_was_kept(stock: Captured, request: Request, findings: Findings) -> Captured:
    """If PyTorch's trace has tied a dynamic size to a number, ours tells whether that was a check or a fault."""

    def ties(captured: Captured) -> list[object]:
        return Axes(_dynamic_shapes.tensor_inputs(captured.program), request.axis_label).ties()

    tied, keeps_an_axis = ties(stock), _keeps_a_squeezed_axis(stock.program)
    if not (tied or keeps_an_axis):
        return stock
    own = Findings()
    try:
        ours = _trace_stand_in(request, own)
    except FixedSize as error:
        log_fallback("PyTorch's trace is kept, with a warning")
        findings.warn(f"The file is wrong at other sizes. {error.reason}", error.module or "")
    except ExportError:
        log_fallback("only PyTorch's own trace works")
    else:
        has_freed_a_size = any(map(pins_a_size, tied)) and not any(map(pins_a_size, ties(ours)))
        if own.warnings or has_freed_a_size or keeps_an_axis:
            findings.add(own)
            return stock if own.warnings else ours
    return stock


def _keeps_a_squeezed_axis(program: torch.export.ExportedProgram) -> bool:
    """A trace keeps one whose size is computed, as that of `x[1:2]` is, although PyTorch drops it."""
    squeezes = (node for node in program.graph.nodes if schema_name(node) in ("aten::squeeze", "aten::squeeze_"))
    return any(is_computed_as_one(size) for node in squeezes for size in shape_of(node))


@contextlib.contextmanager
def _kept_as_it_is(model: object, findings: Findings) -> Iterator[None]:
    """The stand-in does not see what is written to the model itself, and so may read a stale value."""
    advice = "Set it through `self` or a closure."
    try:
        with restored(model) as changed, WriteGuard(model).watching():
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


def _needs_stand_in(request: Request) -> bool:
    has_script = any(map(is_script, _sources.python_modules(request.model)))
    return has_script or request.state is not None or has_quantized_input((request.args, request.kwargs))


def _trace_as_pytorch_does(request: Request) -> tuple[torch.export.ExportedProgram | None, Exception | None]:
    """The program, or else the error of its first strategy."""
    errors: list[Exception] = []
    for strategy in _upstream.CAPTURE_STRATEGIES:
        if len(errors) == 1 and listen_for_quantization(request).source:  # No other strategy would do better.
            break
        with restored(request.model):
            trace = strategy(verbose=False)
            result = trace(request.model, request.args, request.kwargs, dynamic_shapes=request.dynamic_shapes)
            if result.success:
                unshare_arrays(result.exported_program, request.model)
        if result.success and _has_lost_values(result.exported_program):
            return None, None
        if result.success:
            _memory.release_later(node.meta.get("val") for node in result.exported_program.graph.nodes)
            return result.exported_program, None
        log.debug("Fallback: PyTorch's %s fails", strategy.__name__, exc_info=result.exception)
        errors.append(result.exception)
    return None, errors[0]


def _has_lost_values(program: torch.export.ExportedProgram) -> bool:
    """As after a write to a parameter's `.data`. Our own trace tells the user where."""
    return any(map(is_traced, (*program.state_dict.values(), *program.constants.values())))


def _run_once(request: Request, example: Example, findings: Findings | None = None) -> list[int]:
    """Gives the outputs' ranks. Tracing computes no values, so it would accept inputs that the kernels reject.

    With `findings`, it also looks for state that the file would lose.
    """
    sources = _sources.of_model(request.model)
    stand_in = StandIn(
        request.model, sources, Findings(), tracing=False, evaluate=request.evaluate, state=request.state
    )
    snapshot = functools.partial(stand_in.attributes.snapshot, is_small, with_buffers=False)
    seeks_state = findings is not None and not request.options.expose_state and request.state is None
    with _kept_as_it_is(request.model, findings or Findings()), blamed_on_the_model(stand_in):
        before = snapshot() if seeks_state else {}
        with contextlib.ExitStack() as stack:
            written = stack.enter_context(stand_in.attributes.noting_writes()) if seeks_state else []
            outputs = stand_in.run(*copy_inputs((example.args, example.kwargs)))
        changed = [*written, *changed_between(before, snapshot())] if seeks_state else []
    if changed and findings is not None:
        # An archive's state has no other guard, and a Python model may be good for one call only.
        is_in_archive = stand_in.attributes.is_in_archive
        with tolerated(
            "the model fails on a second call", *(() if any(map(is_in_archive, changed)) else [ModelFailure])
        ):
            tell_of_state(request, is_in_archive, findings)
    return [tensor.dim() for tensor in tensors_in(flatten_outputs(outputs))]
