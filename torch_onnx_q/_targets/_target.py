"""What a target's module provides."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Protocol

import onnx_ir as ir

from torch_onnx_q._errors import ExportError, module_label
from torch_onnx_q._fx_passes import FxPass
from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session


class Host(Protocol):
    """The runtime in which `verify` runs a target's files."""

    @property
    def precautions(self) -> Sequence[IrPass]:
        """What any file needs so as not to crash it. A float model's file gets these passes and no others."""

    def open(self, runtime: Runtime, path: pathlib.Path) -> Session: ...

    def saturates_here(self) -> bool:
        """Whether uint8 by int8 products overflow in it on this machine."""


@dataclasses.dataclass(frozen=True)
class Violation:
    problem: str
    module: str


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a runtime cannot take."""

    violations: Callable[[ir.Model], list[Violation]]
    summary: str
    advice: str

    def enforce(self, model: ir.Model) -> None:
        modules: dict[str, list[str]] = {}
        for violation in dict.fromkeys(self.violations(model)):
            modules.setdefault(violation.problem, []).append(module_label(violation.module))
        if modules:
            listed = [f"  {problem}: {', '.join(names)}" for problem, names in modules.items()]
            raise ExportError("\n".join([self.summary, *listed, self.advice]))


@dataclasses.dataclass(frozen=True)
class Target:
    fx_passes: Sequence[FxPass]
    ir_passes: Sequence[IrPass]  # They see opset 18, after the common clean-up.
    host: Host
    rules: Rules | None = None  # Enforced after `ir_passes`.
    has_shaped: Callable[[ir.Model], bool] = lambda model: True  # If not, the user hears that the option was idle.
    gives_last_logits: bool = False  # Of a pretrained decoder, unless all are asked for.
