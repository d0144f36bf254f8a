"""Traces a float model as PyTorch's exporter does, and keeps that trace unless ours is more faithful."""

from __future__ import annotations

import torch

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._arguments._dynamic_shapes import Openness, tensor_inputs
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies import _functions
from torch_onnx_q._capture_strategies._attempts import refuse_broken_guards, trace_stand_in
from torch_onnx_q._capture_strategies._builtins import functions_that_ask
from torch_onnx_q._capture_strategies._comparison import Comparison, OtherPath, run_time_squeezes
from torch_onnx_q._capture_strategies._detection import listen_for_quantization
from torch_onnx_q._capture_strategies._rehearsal import Rehearsal
from torch_onnx_q._capture_strategies._tracer import Captured
from torch_onnx_q._errors import ExportError
from torch_onnx_q._execution._restoring import restored, unshare_arrays
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import aten, calls, schema_name, shape_of, source_of
from torch_onnx_q._graph._guards import Cause
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._graph._sizes import Axes, FixedSize, fixed_size, is_computed_as_one, pins_a_size
from torch_onnx_q._process import _memory
from torch_onnx_q._text._log import log, log_fallback
from torch_onnx_q._tracing._size_decisions import SizeDecisions
from torch_onnx_q._tracing._trace import is_traced

_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


def trace_as_pytorch_does(request: Request) -> tuple[Captured | None, Exception | None]:
    """Return the trace, or else the error of PyTorch's first strategy."""
    errors: list[Exception] = []
    for strategy in _upstream.CAPTURE_STRATEGIES:
        if len(errors) == 1 and listen_for_quantization(request).source:  # No other strategy would do better.
            break
        decisions = SizeDecisions()
        with restored(request.model), decisions.watching(with_operators=True):
            trace = strategy(verbose=False)
            result = trace(request.model, request.args, request.kwargs, dynamic_shapes=request.dynamic_shapes)
            if result.success:
                unshare_arrays(result.exported_program, request.model)
        if not result.success:
            log.debug("Fallback: PyTorch's %s fails", strategy.__name__, exc_info=result.exception)
            errors.append(result.exception)
            continue
        program = result.exported_program
        if _has_lost_values(program):
            return None, None
        _memory.release_later(node.meta.get("val") for node in program.graph.nodes)
        axes = Axes(tensor_inputs(program), request.axis_label)
        # Later strategies compile the model's Python, so its reads cannot be told from those of operators.
        for condition in axes.conditions() if errors else filter(pins_a_size, axes.ties()):
            decisions.note(condition, Cause.CALL)
        return Captured(program, is_stock=True, guards=decisions.guards(InputSizes(tensor_inputs(program)))), None
    return None, errors[0]


def _has_lost_values(program: torch.export.ExportedProgram) -> bool:
    """As after a write to a parameter's `.data`. Our own trace tells the user where."""
    return any(map(is_traced, (*program.state_dict.values(), *program.constants.values())))


def unless_ours_is_better(stock: Captured, request: Request, rehearsal: Rehearsal, findings: Findings) -> Captured:
    """Our trace can free a size, write both sides of a branch, and say why a trace is not the model."""
    stock.output_keys = rehearsal.output_keys
    comparison = Comparison(request, stock, rehearsal)
    is_wrong = not comparison.is_the_model()
    is_in_doubt = any(guard.may_hide_a_test for guard in stock.guards)
    is_in_doubt |= bool(comparison.sizes.example and functions_that_ask(request.model))
    stock.guards = [guard for guard in stock.guards if not comparison.is_idle(guard)]
    has_guards = not all(guard.only_rules_out_0 for guard in stock.guards)
    is_suspect = _squeezes_a_dynamic_axis(stock.program) or rehearsal.calls_a_symbolic
    is_narrow = has_guards or _may_fix_an_axis(stock.program, request)
    has_ties = Axes(tensor_inputs(stock.program), request.axis_label).ties()
    if not (is_wrong or is_narrow or is_suspect or is_in_doubt or has_ties):
        return stock
    own = Findings()
    try:
        ours = trace_stand_in(request, rehearsal, own)
    except ExportError as error:
        if is_wrong and not isinstance(error, OtherPath):
            raise comparison.refusal() from error
        is_refusal = isinstance(error, (FixedSize, _functions.Placeholder))
        if is_wrong or (is_refusal and (is_suspect or not is_narrow)):
            raise
        log_fallback("only PyTorch's own trace works")
    else:
        has_both_sides = any(node.target is _ops.branch for node in ours.program.graph.nodes)
        squeezes_more = len(run_time_squeezes(stock.program)) > len(run_time_squeezes(ours.program))
        squeezes_wrongly = squeezes_more or _keeps_a_squeezed_axis(stock.program)
        if is_wrong or is_narrow or ours.guards or has_both_sides or squeezes_wrongly:
            findings.add(own)
            return ours
    refuse_broken_guards(request, stock.guards)
    return stock


def _may_fix_an_axis(program: torch.export.ExportedProgram, request: Request) -> bool:
    """PyTorch unrolls a recurrent layer, which fixes its length, as it traces or as it decomposes."""
    inputs = tensor_inputs(program)
    wanted = [place for place, openness in request.open_axes().items() if openness is not Openness.IF_POSSIBLE]
    sizes = [inputs[position].shape[axis] for position, axis in wanted]
    layers = (node for node in program.graph.nodes if calls(node, *_RECURRENT))
    lengths = (shape_of(source_of(node))[int(bool(node.args[-1]))] for node in layers)  # By `batch_first`.
    return any(fixed_size(size) is not None for size in sizes) or not all(isinstance(n, int) for n in lengths)


def _squeezes(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    return [node for node in program.graph.nodes if schema_name(node) in ("aten::squeeze", "aten::squeeze_")]


def _squeezes_a_dynamic_axis(program: torch.export.ExportedProgram) -> bool:
    for node in _squeezes(program):
        shape, (_, *dims) = shape_of(source_of(node)), node.args
        axes = _upstream.pytree.tree_leaves([dims, node.kwargs]) or range(len(shape))
        if shape and not all(isinstance(shape[axis], int) for axis in axes):
            return True
    return False


def _keeps_a_squeezed_axis(program: torch.export.ExportedProgram) -> bool:
    """A trace keeps one whose size is computed, as that of `x[1:2]` is, although PyTorch drops it."""
    return any(is_computed_as_one(size) for node in _squeezes(program) for size in shape_of(node))
