"""Capture turns a model into an ExportedProgram that has no packed object or quantized type left in it."""

import dataclasses

import torch

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies._attempts import ATTEMPTS
from torch_onnx_q._capture_strategies._search import Search, Tried
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._graph._fx_nodes import module_path, schema_name
from torch_onnx_q._process._patches import in_onnx_export
from torch_onnx_q._tensor_tools._kinds import is_script
from torch_onnx_q._text._log import log
from torch_onnx_q._tracer import Captured

MOST_TRACES = 8
_TOO_MANY = "After {} traces, {}. Make fewer axes dynamic, or export the model in parts."
_OBSERVING = (
    "Observers are still on, so each call changes the model's scales, which a file cannot do. Call "
    "model.apply(torch.ao.quantization.disable_observer) before you validate and export. "
    "options(expose_state=False), or --no-expose-state, freezes the scales as they are."
)


def capture(request: Request, findings: Findings, history: list[Tried]) -> Captured:
    """Make the first attempt that applies, until none does. `history` gets each one, also if capture fails."""
    if isinstance(request.model, torch.nn.Module) or is_script(request.model):
        shapes = _upstream.convert_str_to_export_dim(request.dynamic_shapes)[0]
        request = dataclasses.replace(request, dynamic_shapes=shapes)
    elif not isinstance(request.model, torch.export.ExportedProgram):
        kind = type(request.model)
        raise ExportError(f"The model must be an nn.Module, an ExportedProgram or TorchScript, not {kind}.")
    with in_onnx_export():
        search = Search(request)
        while found := next(((each, reason) for each in ATTEMPTS if (reason := each.reason(search))), None):
            attempt, reason = found
            if len(history) == MOST_TRACES:
                raise search.failure.error if search.failure else ExportError(_TOO_MANY.format(MOST_TRACES, reason))
            log.debug("Capture tries %s, because %s", attempt.name, reason)
            history.append(tried := Tried(attempt.name, reason))
            search.tried.add(type(attempt))
            tried.outcome = attempt.run(search)
        captured = search.result(findings)
    if captured.observing and request.options.expose_state is not False:
        raise ExportError(sentences({_OBSERVING: list(captured.observing)})[0])
    _refuse_batch_statistics(captured.program)
    return captured


def _refuse_batch_statistics(program: torch.export.ExportedProgram) -> None:
    """Refuse a batch norm in training mode. ONNX would normalize by the running statistics."""
    for node in (node for node in program.graph.nodes if "batch_norm" in schema_name(node)):
        names = (argument.name for argument in _upstream.schema_of(node.target).arguments)
        arguments = dict(zip(names, node.args)) | dict(node.kwargs)
        if arguments.get("training") and arguments.get("running_mean") is not None:
            raise ExportError(
                "A batch norm is in training mode, where it normalizes by the batch. Call model.eval() first.",
                operator=str(node.target),
                module=module_path(node),
            )
