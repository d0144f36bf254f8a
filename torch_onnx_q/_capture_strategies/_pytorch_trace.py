"""This module traces a float model as PyTorch's exporter does, and keeps that trace unless ours is more faithful."""

import dataclasses
from collections.abc import Sequence

import torch

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._arguments._dynamic_shapes import AxisKind, tensor_inputs
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies._comparison import Comparison, OtherPath, run_time_squeezes
from torch_onnx_q._capture_strategies._dry_run import DryRun
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import ExportError, ModelFailure, summarize
from torch_onnx_q._graph._fx_nodes import aten, calls, schema_name, shape_of, source_of, tensors_in
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._graph._sizes import Axes, FixedSize, fixed_size, is_computed_as_one, pins_a_size
from torch_onnx_q._graph._source_lines import failing_line
from torch_onnx_q._process import _memory
from torch_onnx_q._recording._size_decisions import SizeDecisions
from torch_onnx_q._recording._trace import is_traced
from torch_onnx_q._stand_in._restoring import restored, unshare_arrays
from torch_onnx_q._text._log import log
from torch_onnx_q._tracer import Captured
from torch_onnx_q._tracer._autograd_functions import Placeholder
from torch_onnx_q._tracer._builtins import functions_that_ask

_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


@dataclasses.dataclass
class PytorchTrace:
    request: Request
    dry_run: DryRun | None  # None for an ExportedProgram, and for a model that cannot run here.
    captured: Captured | None
    error: Exception | None = None  # That of PyTorch's first strategy, if all have failed.

    def __post_init__(self) -> None:
        self._is_usable = self._may_be_quantized = False
        self._comparison: Comparison | None = None  # Only if the trace differs from the model.
        self._is_narrow = self._is_suspect = self._may_hide_tests = False
        if self.captured is not None:
            evidence = detect(Request(self.captured.program))
            self._is_usable = not evidence.in_attributes and not self.request.uses_symbolics
            self._may_be_quantized = self._is_usable and evidence.in_arithmetic
            if self._is_usable and self.dry_run is not None:
                self._compare(self.captured, self.dry_run)

    def _compare(self, captured: Captured, dry_run: DryRun) -> None:
        request, program = self.request, captured.program
        comparison = Comparison(request, captured, dry_run)
        self._comparison = None if comparison.is_the_model() else comparison
        self._may_hide_tests = any(guard.may_hide_a_test for guard in captured.guards)
        self._may_hide_tests |= bool(comparison.sizes.example and functions_that_ask(request.model))
        self._may_hide_tests |= bool(Axes(tensor_inputs(program), request.axis_label).equalities())
        self._may_hide_tests |= bool(comparison.sizes.example and dry_run.log.asks_for_layout)
        captured.output_keys = dry_run.output_keys
        captured.guards = [guard for guard in captured.guards if not comparison.is_needless(guard)]
        has_guards = not all(guard.only_rules_out_0 for guard in captured.guards)
        self._is_narrow = has_guards or _may_fix_an_axis(program, request)
        self._is_suspect = _squeezes_a_dynamic_axis(program) or dry_run.calls_a_symbolic

    @property
    def doubt(self) -> str:
        """Say why a stand-in is worth tracing too. It can free a size, and say why a trace is not the model."""
        reasons = {
            "PyTorch's trace has failed": self.captured is None,
            "the model calls quantized operators or `symbolic` functions": not self._is_usable,
            "the model may quantize in plain arithmetic": self._may_be_quantized,
            "PyTorch's trace differs from the model": self._comparison is not None,
            "PyTorch's trace holds for some sizes only": self._is_narrow,
            "PyTorch's trace may hide a decision of the model": self._is_suspect or self._may_hide_tests,
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def unless_worse_than(self, ours: Captured | None, problem: ExportError | None) -> Captured | None:
        """Return this trace, or None if ours or the problem with it counts instead."""
        if self.captured is None or not self._is_usable:
            if problem is not None and self.error is not None and not _is_more_telling(problem, self.error):
                reason = f"torch.export could not trace the model. {summarize(self.error)}{failing_line(self.error)}"
                raise ExportError(reason) from self.error
            return None
        if self._comparison is not None:
            if problem is not None and not isinstance(problem, OtherPath):
                raise self._comparison.refusal() from problem
            return None
        if ours is not None and (ours.recognised_layers or (self.dry_run and self._is_worse(self.captured, ours))):
            return None
        is_refusal = self.dry_run is not None and isinstance(problem, (FixedSize, Placeholder))
        if is_refusal and (self._is_suspect or (self._may_hide_tests and not self._is_narrow)):
            return None
        if broken := refusal_of_broken_guards(self.request, self.captured.guards if self.dry_run else ()):
            raise broken
        return self.captured

    def _is_worse(self, own: Captured, ours: Captured) -> bool:
        if not (self._is_narrow or self._is_suspect or self._may_hide_tests):
            return False
        has_both_sides = any(node.target is _ops.branch for node in ours.program.graph.nodes)
        squeezes_more = len(run_time_squeezes(own.program)) > len(run_time_squeezes(ours.program))
        squeezes_wrongly = squeezes_more or _keeps_a_squeezed_axis(own.program)
        return self._is_narrow or bool(ours.guards) or has_both_sides or squeezes_wrongly


def _is_more_telling(ours: ExportError, theirs: Exception) -> bool:
    is_specific = isinstance(ours, ModelFailure) or bool(ours.operator) or ours.__cause__ is None
    return is_specific or isinstance(ours.__cause__, type(theirs))


def refusal_of_broken_guards(request: Request, guards: Sequence[Guard]) -> FixedSize | None:
    """Return the refusal of a file that would stop on the user's own example."""
    tensors = enumerate(tensors_in((request.args, request.kwargs)))
    sizes = {(position, axis): size for position, tensor in tensors for axis, size in enumerate(tensor.shape)}
    if (guard := next((guard for guard in guards if not guard.holds(sizes)), None)) is None:
        return None
    axes = " and ".join(request.axis_label(*place) for place in guard.places)
    return FixedSize(
        f"No file can serve both size 1, which the example has, and other sizes of {axes}, because "
        f"{guard.cause.reason}. {guard.cause.advice} Or make that axis static, or export with a larger example."
        + (guard.line and f"\nAt {guard.line}"),
        module=guard.module,
    )


def trace_as_pytorch_does(request: Request, dry_run: DryRun | None) -> PytorchTrace:
    errors: list[Exception] = []
    for strategy in _upstream.CAPTURE_STRATEGIES:
        if len(errors) == 1 and detect(request).in_calls.source:  # No other strategy would do better.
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
            return PytorchTrace(request, dry_run, None)
        _memory.release_later(node.meta.get("val") for node in program.graph.nodes)
        axes = Axes(tensor_inputs(program), request.axis_label)
        # Later strategies compile the model's Python, so its reads cannot be told from those of operators.
        for condition in axes.conditions() if errors else filter(pins_a_size, axes.equalities()):
            decisions.note(condition, Cause.CALL)
        decisions.note_copies(program.graph)
        guards = decisions.guards(InputSizes(tensor_inputs(program)))
        return PytorchTrace(request, dry_run, Captured(program, is_stock=True, guards=guards))
    return PytorchTrace(request, dry_run, None, errors[0])


def _has_lost_values(program: torch.export.ExportedProgram) -> bool:
    """Tell whether the program holds fake tensors, as after a write to `.data`. Our own trace tells the user where."""
    return any(map(is_traced, (*program.state_dict.values(), *program.constants.values())))


def _may_fix_an_axis(program: torch.export.ExportedProgram, request: Request) -> bool:
    """Tell whether an axis may end up fixed. PyTorch unrolls a recurrent layer as it traces or as it decomposes."""
    inputs = tensor_inputs(program)
    wanted = [place for place, axis_kind in request.dynamic_places().items() if axis_kind is not AxisKind.IF_POSSIBLE]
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
    """Tell whether the trace keeps an axis that PyTorch drops: one whose size is computed, as that of `x[1:2]` is."""
    return any(is_computed_as_one(size) for node in _squeezes(program) for size in shape_of(node))
