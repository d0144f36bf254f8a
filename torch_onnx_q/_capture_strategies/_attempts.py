"""These are the ways to trace a model. Each says when it applies, and traces once."""

import abc
import dataclasses

from torch_onnx_q._capture_strategies._dry_run import refuse_stale_reads, run_example, run_once
from torch_onnx_q._capture_strategies._pytorch_trace import trace_as_pytorch_does
from torch_onnx_q._capture_strategies._search import Failure, Search, Traced
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._graph._sizes import FixedSize
from torch_onnx_q._text._log import log_fallback, tolerated
from torch_onnx_q._tracer import _examples
from torch_onnx_q._tracer._builtins import functions_that_ask, with_sizes_as_ints

_NOT_KEPT = "The earlier trace is kept."


class Attempt(abc.ABC):
    name: str

    @abc.abstractmethod
    def reason(self, search: Search) -> str:
        """Say why to make this attempt now. The answer is empty if it does not apply."""

    @abc.abstractmethod
    def run(self, search: Search) -> str:
        """Trace, leave the outcome in `search`, and describe it."""


class AsPytorchDoes(Attempt):
    name = "PyTorch's own trace"

    def reason(self, search: Search) -> str:
        return "" if search.need_for_stand_in or search.pytorch else "nothing in the model looks quantized"

    def run(self, search: Search) -> str:
        search.pytorch = trace_as_pytorch_does(search.request, search.dry_run)
        return "It succeeded." if search.pytorch.captured else "It failed."


class OfAStandIn(Attempt):
    name = "a trace of a stand-in"

    def reason(self, search: Search) -> str:
        if search.traced or search.failure:
            return ""
        return search.pytorch.doubt if search.pytorch else search.need_for_stand_in

    def run(self, search: Search) -> str:
        if not search.is_generation_step:  # Its task has just run it.
            try:
                search.example_run = search.dry_run = search.dry_run or run_example(search.request)
                refuse_stale_reads(search.request, search.dry_run)
            except ExportError as error:
                log_fallback("the model is refused before it is traced")
                return search.keep(Failure(error))
            _enlarge_example(search)
        return search.keep(search.trace(search.settings))


def _enlarge_example(search: Search) -> None:
    """Give a larger size to each dynamic axis of size 1, unless the model then fails or its outputs change rank."""
    if search.dry_run and search.dry_run.is_repeatable and (larger := _examples.enlarged(search.request)):
        with tolerated("the enlarged example cannot be run", ExportError):
            if (run := run_once(search.request, (larger.args, larger.kwargs))).ranks == search.dry_run.ranks:
                search.example, search.example_run = larger, run


class WithSymbolicBuiltins(Attempt):
    """This attempt repeats for each further Python module that needs symbolic built-ins."""

    name = "a trace with symbolic len(), int() and float()"

    def reason(self, search: Search) -> str:
        return "one of these has stopped the trace" if search.failure and search.failure.wanted_builtins else ""

    def run(self, search: Search) -> str:
        assert search.failure is not None
        builtins = [*search.settings.builtins, *search.failure.wanted_builtins]
        search.settings = dataclasses.replace(search.settings, builtins=builtins)
        return search.keep(search.trace(search.settings))


class WithAssumedValues(Attempt):
    name = "a trace that takes the example's side of a branch on integers"

    def reason(self, search: Search) -> str:
        applies = search.failure and search.failure.depends_on_values and not search.settings.assumes
        return "the model's control flow depends on tensor values" if applies else ""

    def run(self, search: Search) -> str:
        search.settings = dataclasses.replace(search.settings, assumes=True)
        return search.keep(search.trace(search.settings))


def _can_improve(search: Search, attempt: Attempt) -> bool:
    is_comparable = search.dry_run is not None and search.dry_run.is_repeatable
    return search.traced is not None and is_comparable and type(attempt) not in search.tried


class Unnoticed(Attempt):
    name = "a trace that the model does not notice"

    def reason(self, search: Search) -> str:
        if not _can_improve(search, self) or search.traced is None:
            return ""
        if not search.traced.is_the_model:
            return "the trace differs from the model"
        asks = search.request.dynamic_places() and functions_that_ask(search.request.model)
        return "the model may ask whether it is traced, which can matter at other sizes" if asks else ""

    def run(self, search: Search) -> str:
        first = search.traced
        assert first is not None and first.comparison is not None
        builtins = [*first.settings.builtins, *with_sizes_as_ints(search.request.model)]
        second = search.trace(dataclasses.replace(first.settings, builtins=builtins, hides_tracing=True))
        if not first.is_the_model:
            is_right = isinstance(second, Traced) and second.is_the_model
            return search.keep(second if is_right else Failure(first.comparison.refusal()))
        if isinstance(second, Traced):
            new = (guard for guard in second.captured.guards if guard not in first.captured.guards)
            if any(map(first.comparison.is_wrong_beyond, new)):
                return search.keep(second)
        return _NOT_KEPT


class WithFewerGuards(Attempt):
    name = "a trace with both sides of each branch on a size, and with symbolic int() and squeeze()"

    def reason(self, search: Search) -> str:
        if not _can_improve(search, self) or (first := search.traced) is None:
            return ""
        causes = {guard.cause for guard in first.guards}
        has_numbers = Cause.NUMBER in causes and first.captured.wanted_builtins
        applies = has_numbers or Cause.SQUEEZE in causes or self._forks(search, first)
        return "the model decides something by a dynamic size" if applies else ""

    @staticmethod
    def _forks(search: Search, first: Traced) -> bool:
        has_branches = any(guard.cause is Cause.BRANCH and not guard.only_rules_out_0 for guard in first.guards)
        may_hide_tests = any(guard.may_hide_a_test for guard in first.captured.guards)
        return (has_branches or may_hide_tests) and search.request.state is None

    def run(self, search: Search) -> str:
        first = search.traced
        assert first is not None
        known, causes = first.captured.guards, {guard.cause for guard in first.guards}
        doubted, hidden = [guard for guard in known if guard.may_hide_a_test], list[Guard]()

        def is_forked(guard: Guard) -> bool:
            if guard not in known and doubted:
                hidden.append(guard)
                return not guard.only_rules_out_0
            # A library's shortcut that only this trace meets is likely to be needless too.
            return guard in (*first.guards, *doubted) or not (guard in known or guard.only_rules_out_0_and_1)

        builtins = first.captured.wanted_builtins if Cause.NUMBER in causes else ()
        second = search.trace(
            dataclasses.replace(
                first.settings,
                builtins=[*first.settings.builtins, *builtins],
                forks=is_forked if self._forks(search, first) else None,
                squeezes_at_run_time=Cause.SQUEEZE in causes,
            )
        )
        first.guards += [guard for guard in doubted if hidden and guard not in first.guards]
        if isinstance(second, Traced) and second.comparison and len(second.guards) < len(first.guards):
            freed = [guard for guard in first.guards if guard not in second.guards]
            if second.is_the_model and all(map(second.comparison.is_right_beyond, freed)):
                return search.keep(second)
        return _NOT_KEPT


class OnTheGivenExample(Attempt):
    name = "a trace at the example's own size of 1"

    def reason(self, search: Search) -> str:
        if not (search.traced or search.failure) or not search.example.enlarged or not (problem := search.problem()):
            return ""
        must_fail = set(search.example.enlarged) <= set(_examples.as_given(search.request).must_stay_dynamic)
        return "" if must_fail and isinstance(problem, FixedSize) else "the trace at a larger size does not serve"

    def run(self, search: Search) -> str:
        search.example, search.example_run = _examples.as_given(search.request), search.dry_run
        search.tried.clear()
        return search.keep(search.trace(search.settings))


ATTEMPTS = (
    AsPytorchDoes(),
    OfAStandIn(),
    WithSymbolicBuiltins(),
    WithAssumedValues(),
    Unnoticed(),
    WithFewerGuards(),
    OnTheGivenExample(),
)
