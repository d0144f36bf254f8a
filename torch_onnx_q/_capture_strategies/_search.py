"""A `Search` holds what the attempts have found out so far, and chooses the trace to keep at the end."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from torch_onnx_q import _sources
from torch_onnx_q._arguments._graph_spec import Stage
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._capture_strategies._comparison import Comparison
from torch_onnx_q._capture_strategies._dry_run import DryRun, dry_run_if_possible, not_repeatable
from torch_onnx_q._capture_strategies._pytorch_trace import PytorchTrace, refusal_of_broken_guards
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import writes_in_place
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._process._patches import Namespace, shadowing_builtins
from torch_onnx_q._stand_in._restoring import restored, unshare_arrays
from torch_onnx_q._tensor_tools._kinds import is_script
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._tracer import Captured, Settings, Tracer, _examples, depends_on_values


@dataclasses.dataclass
class Tried:
    """The report has one of these for each attempt."""

    attempt: str
    reason: str
    outcome: str = "It was refused."


@dataclasses.dataclass(frozen=True)
class Failure:
    error: ExportError
    findings: Findings = dataclasses.field(default_factory=Findings)
    wanted_builtins: Sequence[tuple[Namespace, Namespace]] = ()
    depends_on_values: bool = False


@dataclasses.dataclass
class Traced:
    captured: Captured
    settings: Settings
    findings: Findings
    comparison: Comparison | None  # None if the model was not run.

    @functools.cached_property
    def is_the_model(self) -> bool:
        return self.comparison is None or self.comparison.is_the_model()

    @functools.cached_property
    def guards(self) -> list[Guard]:
        """Return the guards that the file must check. The program is right without the others."""
        if self.comparison is None:  # The task that made this graph checks its sizes, and verifies it by generating.
            guards = (guard for guard in self.captured.guards if guard.cause is not Cause.TEXT)
            return [guard for guard in guards if not (guard.only_rules_out_0_and_1 or guard.is_implied)]
        return [guard for guard in self.captured.guards if not self.comparison.is_needless(guard)]


class Search:
    def __init__(self, request: Request) -> None:
        self.given = request
        self.is_generation_step = request.spec is not None and request.spec.stage not in (Stage.ENCODER, Stage.VISION)
        self.tried: set[type] = set()  # The kinds of attempts that were made on the present example.
        self.pytorch: PytorchTrace | None = None
        self.dry_run: DryRun | None = None  # On the user's example.
        self.settings = Settings()
        self.traced: Traced | None = None
        self.failure: Failure | None = None
        self.need_for_stand_in = self._look_at_the_model()
        self.example_run: DryRun | None = None  # On the example that is traced, which may be an enlarged one.

    @functools.cached_property
    def request(self) -> Request:
        """Return the request with a module for its model, as a stand-in needs it."""
        return self.given.with_a_module()

    @functools.cached_property
    def example(self) -> _examples.Example:
        return _examples.as_given(self.request)

    def _look_at_the_model(self) -> str:
        """Say why PyTorch's own trace will not do. A float model is also run, to refuse state and chance."""
        model = self.given.model
        if evidence := detect(self.given).summary():
            return evidence
        if isinstance(model, torch.export.ExportedProgram):
            writes = model.graph_signature.buffers_to_mutate or any(map(writes_in_place, model.graph.nodes))
            if model.graph_signature.buffers and writes:
                dry_run_if_possible(self.request)
            self.pytorch = PytorchTrace(self.given, None, Captured(model, is_stock=True))
            return ""
        if any(map(is_script, _sources.python_modules(model))):
            return "the model holds TorchScript"
        if self.given.state is not None:
            return "the model's state is exposed"
        self.dry_run = dry_run_if_possible(self.request)
        if self.dry_run is not None and not self.dry_run.is_repeatable:
            return "the model gives another result each time"
        return (
            "PyTorch's trace would lack a step of the model" if self.dry_run and self.dry_run.has_adapted_steps else ""
        )

    def trace(self, settings: Settings) -> Traced | Failure:
        """Trace a stand-in on the present example."""
        request, findings = self.request, Findings()
        with restored(request.model), shadowing_builtins(settings.builtins):
            tracer = Tracer(request, self.example, settings, findings)
            try:
                captured = tracer.trace()
            except Exception as error:
                log_fallback("a trace fails")
                explained = error if isinstance(error, ExportError) else tracer.explain(error)
                explained.__cause__ = explained.__cause__ if explained is error else error
                return Failure(explained, findings, list(tracer.wanted_builtins.values()), depends_on_values(error))
            unshare_arrays(captured.program, request.model)
        comparison = None if self.example_run is None else Comparison(request, captured, self.example_run)
        return Traced(captured, settings, findings, comparison)

    def keep(self, outcome: Traced | Failure) -> str:
        """Go on from this outcome, and describe it."""
        self.traced, self.failure = (outcome, None) if isinstance(outcome, Traced) else (None, outcome)
        return "It succeeded." if isinstance(outcome, Traced) else outcome.error.reason.splitlines()[0]

    def problem(self) -> ExportError | None:
        """Return what stands in the way of our own trace."""
        if self.traced is None:
            return None if self.failure is None else self.failure.error
        if self.dry_run is not None and not self.dry_run.is_repeatable:
            # The refusal of a call may name a kernel of PyTorch's that returns garbage.
            return None if any(call.reason for call in self.traced.captured.opaque_calls) else not_repeatable()
        return refusal_of_broken_guards(self.request, self.traced.guards)

    def result(self, findings: Findings) -> Captured:
        problem, ours = self.problem(), None
        if self.traced is not None and problem is None:
            keys = self.dry_run.output_keys if self.dry_run else ()
            ours = dataclasses.replace(self.traced.captured, guards=self.traced.guards, output_keys=keys)
        if self.pytorch is not None and (kept := self.pytorch.unless_worse_than(ours, problem)):
            return kept
        findings.add(outcome.findings if (outcome := self.traced or self.failure) else Findings())
        if problem is not None:
            raise problem
        assert ours is not None
        return ours
