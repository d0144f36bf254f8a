"""These classes describe what a target's module provides."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from torch_onnx_q._dispatching._registry import Translations
from torch_onnx_q._errors import ExportError, module_label
from torch_onnx_q._fx_passes import FxPass
from torch_onnx_q._graph._onnx_graph import MODULE, with_inner_nodes
from torch_onnx_q._graph._onnx_layers import Kernels
from torch_onnx_q._ir_passes import IrPass
from torch_onnx_q._runtime import Runtime, Session
from torch_onnx_q._runtime._timing import Timing


class Host(Protocol):
    """A host is the runtime in which `verify` checks the layers of a target's files."""

    @property
    def is_the_target(self) -> bool:
        """Tell whether users run the file in it too, so that its kernels and its times mean something."""

    @property
    def workarounds(self) -> Sequence[IrPass]:
        """Return the passes that any file needs so as not to crash it. A float model's file gets no others."""

    def started(self) -> contextlib.AbstractContextManager[tuple[Runtime, str]]:
        """Start its process. Give that, and the runtime's name with its version."""

    def open(self, runtime: Runtime, path: pathlib.Path, may_saturate: bool = ...) -> Session:
        """Load a file. Without `may_saturate`, it computes as a CPU with VNNI does."""

    def memory_to_spare(self, path: pathlib.Path) -> int:
        """Return the bytes that `open` saves by not unpacking the file's weights ahead, or 0 if it does unpack them."""

    def saturates(self) -> bool:
        """Tell whether it adds pairs of uint8 by int8 products in 16 bits here, as on x86 without VNNI."""

    def kernels(self, runtime: Runtime, path: pathlib.Path) -> Kernels:
        """Return the kernels that it chooses for a file."""

    def profile(
        self, runtime: Runtime, path: pathlib.Path, model: ir.Model, feeds: Mapping[str, np.ndarray], seconds: float
    ) -> Timing:
        """Find where a call that takes so many seconds spends them."""


@dataclasses.dataclass(frozen=True)
class Driver:
    """A driver gives a file to a target's own runtime, where that is not the host and is installed."""

    name: str  # With a place for the version.
    script: pathlib.Path  # It defines a class `Driver`, with a `version` and `run(path, calls)`.
    package: str  # What to install.
    noise: float = 0.0  # The relative error of its float operators, if that is more than float32's.
    arguments: Sequence[str] = ()  # Of its class.
    device: str = ""  # Where it puts the layers that it does not leave to the CPU, if it tells.
    is_required: bool = False  # The user has asked for it, so verification cannot finish without it.


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """These say what a runtime can do. Shared code asks them, and never a target's name."""

    stops_on_checks: bool = False  # An index out of range is an error.
    stops_on_reshapes: bool = False  # So is a shape that does not fit, which may be computed from values.
    chooses_weights_at_load: bool = False  # It folds the choice between signed and unsigned weights.
    loads_merged_graphs: bool = False  # It takes two graphs as the sides of an If, and one as the body of a Loop.
    runs_on_this_cpu: bool = False  # So its integer kernels saturate where the host's do.
    has_dynamic_kernels: bool = False  # Activations that are quantized as it runs make its matmuls faster.
    runs_in_a_browser: bool = False  # It fetches a file by its address, and transformers.js reads its folders.
    has_float64: bool = True
    gives_last_logits: bool = False  # A pretrained decoder has only those, unless all are asked for.


@dataclasses.dataclass(frozen=True)
class Violation:
    problem: str
    module: str | None
    advice: str = ""  # In the place of the target's general advice.


@dataclasses.dataclass(frozen=True)
class Rules:
    """`Rules` find and refuse what a runtime cannot take."""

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
    """Collect the problem and the advice that `check` gives for each node. One in a loop has the loop's module."""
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
    capabilities: Capabilities = Capabilities()
    translations: Translations = dataclasses.field(default_factory=dict)  # Of the primitives that only it writes.
    driver: Driver | None = None
    rules: Rules | None = None  # Enforced after `ir_passes`.
    has_shaped: Callable[[ir.Model], bool] = lambda model: True  # If not, the user hears that the option did nothing.
