"""Capture: from a model to an ExportedProgram with no packed object or quantized type left in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch

from torch_onnx_q import _recognition, _sources, _upstream
from torch_onnx_q._arguments import _dynamic_shapes
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies._attempts import trace_decoder, trace_stand_in
from torch_onnx_q._capture_strategies._detection import has_quantized_input, holds_quantization, listen_for_quantization
from torch_onnx_q._capture_strategies._exposing import find_state, with_state_as_inputs
from torch_onnx_q._capture_strategies._rehearsal import Rehearsal, rehearse, rehearse_example
from torch_onnx_q._capture_strategies._stock import trace_as_pytorch_does, unless_ours_is_better
from torch_onnx_q._capture_strategies._streams import CALLS, unlike, varied
from torch_onnx_q._capture_strategies._tracer import Captured
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._execution._kinds import is_script
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import module_path, schema_name, tensors_in, writes_in_place
from torch_onnx_q._graph._source_lines import failing_line
from torch_onnx_q._process._isolation import in_onnx_export
from torch_onnx_q._text._log import tolerated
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
    "unlike",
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
    with in_onnx_export():
        captured = _capture(request, findings)
    _refuse_batch_statistics(captured.program)
    return captured


def _capture(request: Request, findings: Findings) -> Captured:
    model = request.model
    if isinstance(model, torch.export.ExportedProgram):
        if not holds_quantization(model):
            return _capture_float_program(request, model, findings)
        request = _as_a_module(request, model)
    elif isinstance(model, torch.nn.Module) or is_script(model):
        shapes = _upstream.convert_str_to_export_dim(request.dynamic_shapes)[0]
        request = dataclasses.replace(request, dynamic_shapes=shapes)
    else:
        raise ExportError(f"The model must be an nn.Module, an ExportedProgram or TorchScript, not {type(model)}.")
    if request.is_traced_once and holds_quantization(request.model):
        return trace_decoder(request, findings)
    if holds_quantization(request.model) or _needs_stand_in(request):
        return trace_stand_in(request, rehearse_example(request), findings)
    return _capture_float_module(request, findings)


def _capture_float_program(request: Request, program: torch.export.ExportedProgram, findings: Findings) -> Captured:
    if program.graph_signature.buffers and _may_write(program):
        _rehearsal_if_it_runs(_as_a_module(request, program))
    ours = _if_the_rule_finds_weights(program, lambda: _as_a_module(request, program), findings)
    return ours or Captured(program, is_stock=True)


def _may_write(program: torch.export.ExportedProgram) -> bool:
    return bool(program.graph_signature.buffers_to_mutate) or any(map(writes_in_place, program.graph.nodes))


def _capture_float_module(request: Request, findings: Findings) -> Captured:
    rehearsal = _rehearsal_if_it_runs(request)
    if rehearsal is not None and (rehearsal.has_mended or not rehearsal.is_repeatable):
        return trace_stand_in(request, rehearsal, findings)
    stock, error = trace_as_pytorch_does(request)
    if stock is not None and not holds_quantization(stock.program) and not request.uses_symbolics:
        ours = _if_the_rule_finds_weights(stock.program, lambda: request, findings)
        return ours or (stock if rehearsal is None else unless_ours_is_better(stock, request, rehearsal, findings))
    try:  # It may quantize inside `forward`, with nothing to show for it in its attributes.
        return trace_stand_in(request, rehearsal or rehearse_example(request), findings)
    except ExportError as ours:
        is_specific = isinstance(ours, ModelFailure) or ours.operator or ours.__cause__ is None
        if error is None or is_specific or isinstance(ours.__cause__, type(error)):
            raise
        reason = f"torch.export could not trace the model. {summarize(error)}{failing_line(error)}"
        raise ExportError(reason) from error


def _rehearsal_if_it_runs(request: Request) -> Rehearsal | None:
    """PyTorch also exports a float model that cannot run here, such as one whose operator has no CPU kernel."""
    tensors = tensors_in((request.args, request.kwargs, [*request.model.parameters(), *request.model.buffers()]))
    if not any(tensor.is_meta or is_traced(tensor) or torch.nn.parameter.is_lazy(tensor) for tensor in tensors):
        with tolerated("a float model cannot be run", ModelFailure):
            return rehearse_example(request)
    return None


def _refuse_batch_statistics(program: torch.export.ExportedProgram) -> None:
    """ONNX would normalize by the running statistics, as in eval mode."""
    for node in (node for node in program.graph.nodes if "batch_norm" in schema_name(node)):
        names = (argument.name for argument in node.target._schema.arguments)
        arguments = dict(zip(names, node.args)) | dict(node.kwargs)
        if arguments.get("training") and arguments.get("running_mean") is not None:
            raise ExportError(
                "A batch norm is in training mode, where it normalizes by the batch. Call model.eval() first.",
                operator=str(node.target),
                module=module_path(node),
            )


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
        module = request()
        ours = trace_stand_in(module, rehearse(module, (module.args, module.kwargs)), own)
        if ours.recognised_layers:
            findings.add(own)
            return ours
    return None


def _needs_stand_in(request: Request) -> bool:
    has_script = any(map(is_script, _sources.python_modules(request.model)))
    return has_script or request.state is not None or has_quantized_input((request.args, request.kwargs))
