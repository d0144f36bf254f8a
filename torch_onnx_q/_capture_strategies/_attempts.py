"""Traces a stand-in until the program is the model, with as few guards as can be."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies import _examples
from torch_onnx_q._capture_strategies._builtins import functions_that_ask, shadowed, with_sizes_as_ints
from torch_onnx_q._capture_strategies._comparison import Comparison
from torch_onnx_q._capture_strategies._examples import Example
from torch_onnx_q._capture_strategies._rehearsal import Rehearsal, not_repeatable, refuse_stale_reads, rehearse
from torch_onnx_q._capture_strategies._tracer import Attempt, Captured, Tracer, depends_on_values
from torch_onnx_q._errors import ExportError
from torch_onnx_q._execution._restoring import restored, unshare_arrays
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._graph._sizes import FixedSize
from torch_onnx_q._text._log import log_fallback, tolerated


@dataclasses.dataclass(frozen=True)
class _Traced:
    captured: Captured
    attempt: Attempt  # The one that succeeded.
    findings: Findings


def trace_decoder(request: Request, findings: Findings) -> Captured:
    """Trace it once. It has just been run, it checks its own sizes, and its verification takes its shortcuts."""
    traced = _trace(request, _examples.as_given(request), Attempt(), findings)
    findings.add(traced.findings)
    guards = [guard for guard in traced.captured.guards if not (guard.only_rules_out_0_and_1 or guard.is_implied)]
    return dataclasses.replace(traced.captured, guards=guards)


def trace_stand_in(request: Request, rehearsal: Rehearsal, findings: Findings) -> Captured:
    """`rehearsal` is the run on the user's example."""
    refuse_stale_reads(request, rehearsal)
    given, traced = _examples.as_given(request), None
    if not rehearsal.is_repeatable:
        captured = _trace(request, given, Attempt(), findings).captured
        if any(call.reason for call in captured.opaque_calls):
            return captured  # Its refusal may name a kernel of PyTorch's that returns garbage.
        raise not_repeatable()
    if (larger := _examples.enlarged(request)) is not None:
        traced = _trace_enlarged(request, larger, given, rehearsal)
    traced = traced or _trace_and_compare(request, given, rehearsal, findings)
    refuse_broken_guards(request, traced.captured.guards)
    findings.add(traced.findings)
    return dataclasses.replace(traced.captured, output_keys=rehearsal.output_keys)


def refuse_broken_guards(request: Request, guards: Sequence[Guard]) -> None:
    """Refuse a file that would stop on the user's own example, which was traced at a larger size."""
    tensors = enumerate(tensors_in((request.args, request.kwargs)))
    sizes = {(position, axis): size for position, tensor in tensors for axis, size in enumerate(tensor.shape)}
    for guard in (guard for guard in guards if not guard.holds(sizes)):
        axes = " and ".join(request.axis_label(*place) for place in guard.places)
        raise FixedSize(
            f"No file can serve both size 1, which the example has, and other sizes of {axes}, because "
            f"{guard.cause.reason}. {guard.cause.advice} Or make that axis static, or export with a larger example."
            + (guard.line and f"\nAt {guard.line}"),
            module=guard.module,
        )


def _trace_enlarged(request: Request, larger: Example, given: Example, rehearsal: Rehearsal) -> _Traced | None:
    """Return None where the example as it is may do better, or has the truer message."""
    try:
        enlarged = rehearse(request, (larger.args, larger.kwargs))
        if enlarged.ranks != rehearsal.ranks:
            return None
        traced = _trace_and_compare(request, larger, enlarged, Findings())
        refuse_broken_guards(request, traced.captured.guards)
        return traced
    except FixedSize:
        if set(larger.enlarged) <= set(given.must_stay_open):
            raise
        log_fallback("the enlarged example fixes a size")
    except ExportError:
        log_fallback("the enlarged example cannot be run or traced")
    return None


def _trace_and_compare(request: Request, example: Example, rehearsal: Rehearsal, on_failure: Findings) -> _Traced:
    traced = _trace(request, example, Attempt(), on_failure)
    comparison = Comparison(request, traced.captured, rehearsal)
    if not comparison.is_the_model():
        refusal = comparison.refusal()
        try:
            traced = _trace_unnoticed(request, example, traced.attempt)
        except ExportError as error:
            raise refusal from error
        if not (comparison := Comparison(request, traced.captured, rehearsal)).is_the_model():
            raise refusal
    elif comparison.sizes.example and functions_that_ask(request.model):  # The answer may matter at other sizes only.
        with tolerated("the model must know that it is traced", ExportError):
            unnoticed = _trace_unnoticed(request, example, traced.attempt)
            new = (guard for guard in unnoticed.captured.guards if guard not in traced.captured.guards)
            if any(map(comparison.is_wrong_beyond, new)):
                traced, comparison = unnoticed, Comparison(request, unnoticed.captured, rehearsal)
    idle = list(filter(comparison.is_idle, traced.captured.guards))
    traced.captured.guards = [guard for guard in traced.captured.guards if guard not in idle]
    return _with_fewer_guards(request, example, rehearsal, traced, idle) or traced


def _trace_unnoticed(request: Request, example: Example, earlier: Attempt) -> _Traced:
    builtins = [*earlier.builtins, *with_sizes_as_ints(request.model)]
    return _trace(request, example, dataclasses.replace(earlier, builtins=builtins, hides_tracing=True), Findings())


def _with_fewer_guards(
    request: Request, example: Example, rehearsal: Rehearsal, first: _Traced, idle: Sequence[Guard]
) -> _Traced | None:
    """Trace again, with both sides of each branch, and with sizes that stay symbolic in `int()` and `squeeze()`."""
    guards, causes = list(first.captured.guards), {guard.cause for guard in first.captured.guards}
    doubted = [guard for guard in idle if guard.may_hide_a_test]
    builtins = first.captured.wanted_builtins if Cause.NUMBER in causes else ()
    has_branches = any(guard.cause is Cause.BRANCH and not guard.only_rules_out_0 for guard in guards)
    forks = (has_branches or bool(doubted)) and request.state is None
    if not (builtins or forks or Cause.SQUEEZE in causes):
        return None
    hidden: list[Guard] = []

    def is_forked(guard: Guard) -> bool:
        """A shortcut that only this trace meets is likely to be idle too, unless the user wrote it."""
        if guard not in (*guards, *idle) and any(each.may_hide_a_test for each in (*guards, *idle)):
            hidden.append(guard)
            return not guard.only_rules_out_0
        return guard in (*guards, *doubted) or not (guard in idle or guard.only_rules_out_0_and_1)

    attempt = dataclasses.replace(
        first.attempt,
        builtins=[*first.attempt.builtins, *builtins],
        forks=is_forked if forks else None,
        squeezes_at_run_time=Cause.SQUEEZE in causes,
    )
    with tolerated("the trace keeps its guards", ExportError):
        second = _trace(request, example, attempt, Findings())
        comparison = Comparison(request, second.captured, rehearsal)
        second.captured.guards = [guard for guard in second.captured.guards if not comparison.is_idle(guard)]
        guards += doubted if hidden else []
        freed = [guard for guard in guards if guard not in second.captured.guards]
        is_better = len(second.captured.guards) < len(guards) and comparison.is_the_model()
        if is_better and all(map(comparison.is_right_beyond, freed)):
            return second
    first.captured.guards = [*first.captured.guards, *(doubted if hidden else ())]
    return None


def _trace(request: Request, example: Example, attempt: Attempt, on_failure: Findings) -> _Traced:
    """After a failure, it tries symbolic built-ins, or else the example's side of a branch on integers."""
    findings = Findings()
    with restored(request.model), shadowed(attempt.builtins):
        tracer = Tracer(request, example, attempt, findings)
        try:
            captured = tracer.trace()
        except Exception as error:
            if not tracer.wanted_builtins and (attempt.assumes or not depends_on_values(error)):
                on_failure.add(findings)
                if isinstance(error, ExportError):
                    raise
                raise tracer.explain(error) from error
            log_fallback("the trace is tried with symbolic built-ins, or else with the example's side of a branch")
        else:
            unshare_arrays(captured.program, request.model)
            return _Traced(captured, attempt, findings)
    builtins = [*attempt.builtins, *tracer.wanted_builtins.values()]
    attempt = dataclasses.replace(attempt, builtins=builtins, assumes=attempt.assumes or not tracer.wanted_builtins)
    return _trace(request, example, attempt, on_failure)
