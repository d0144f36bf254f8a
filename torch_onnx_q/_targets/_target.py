"""What a target's module provides."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Protocol

import onnx_ir as ir

from torch_onnx_q._errors import ExportError, module_label
from torch_onnx_q._fx_passes import FxPass
from torch_onnx_q._graph._onnx_graph import MODULE, with_inner_nodes
from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session


class Host(Protocol):
    """The runtime in which `verify` checks the layers of a target's files."""

    @property
    def precautions(self) -> Sequence[IrPass]:
        """What any file needs so as not to crash it. A float model's file gets these passes and no others."""

    def open(self, runtime: Runtime, path: pathlib.Path) -> Session: ...

    def saturates_here(self) -> bool:
        """Whether uint8 by int8 products overflow in the target on this machine."""


@dataclasses.dataclass(frozen=True)
class Compiler:
    """A target's own runtime, which `verify` gives the whole file where it is installed."""

    name: str  # With a place for the version.
    driver: str  # Its module in `_runtime`.
    package: str  # What to install.
    noise: float = 0.0  # The relative error of its float operators, if that is more than float32's.


@dataclasses.dataclass(frozen=True)
class Violation:
    problem: str
    module: str | None
    advice: str = ""  # In the place of the target's general advice.


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a runtime cannot take."""

    violations: Callable[[ir.Model], list[Violation]]
    summary: str
    advice: str

    def enforce(self, model: ir.Model) -> None:
        self.refuse(self.violations(model))

    def refuse(self, violations: Sequence[Violation]) -> None:
        modules: dict[str, list[str]] = {}
        for violation in dict.fromkeys(violations):
            names = modules.setdefault(violation.problem, [])
            names += [] if violation.module is None else [module_label(violation.module)]
        if modules:
            listed = [f"  {problem}: {', '.join(names)}".rstrip(": ") for problem, names in modules.items()]
            advice = dict.fromkeys(violation.advice or self.advice for violation in violations)
            raise ExportError("\n".join([self.summary, *listed, *advice]))


def violations_of(model: ir.Model, check: Callable[[ir.Node], tuple[str, str] | None]) -> list[Violation]:
    """`check` gives a node's problem, and the advice for it. A node in a loop counts as the loop's module."""
    return [
        Violation(found[0], outer.metadata_props.get(MODULE, ""), found[1])
        for outer in model.graph
        for node in with_inner_nodes([outer])
        if (found := check(node)) is not None
    ]


@dataclasses.dataclass(frozen=True)
class Target:
    fx_passes: Sequence[FxPass]
    ir_passes: Sequence[IrPass]  # They see opset 18, after the common clean-up.
    host: Host
    rules: Rules | None = None  # Enforced after `ir_passes`.
    has_shaped: Callable[[ir.Model], bool] = lambda model: True  # If not, the user hears that the option was idle.
    gives_last_logits: bool = False  # Of a pretrained decoder, unless all are asked for.
    stops_on_checks: bool = True  # Whether an index out of range is an error in its runtime.
    stops_on_reshapes: bool = False  # Whether a shape that does not fit is, which may be computed from values.
    compiler: Compiler | None = None  # None if the host is the target's own runtime.
