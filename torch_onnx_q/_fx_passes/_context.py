"""This module defines what every pass is given."""

import dataclasses
from collections.abc import Callable, Iterator

from torch import fx

from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._graph._program import Program, Viewed
from torch_onnx_q._options import Options


@dataclasses.dataclass
class Lowered:
    """`Lowered` holds what the passes return, beside the program that they have changed."""

    options_used: set[str] = dataclasses.field(default_factory=set)  # Those that changed the file.
    coarsened_weights: set[str] = dataclasses.field(default_factory=set)  # Their codes are not all the model's.
    shares_cache: bool = False  # A past and its present may be one buffer, longer than needed.


@dataclasses.dataclass(frozen=True)
class Context:
    program: Program
    options: Options
    findings: Findings
    user_operators: frozenset[object]
    saturating_weights: frozenset[str]  # Those whose kernel in PyTorch saturates too on a CPU without VNNI.
    saturates_here: Callable[[], bool]  # Whether the file's integer kernels would, on this machine.
    spec: GraphSpec | None = None
    opset: int | None = None  # If the user asked for one.
    keeps_roundings: bool = False  # See `Request`.
    guards_at_load: bool = False  # Whether the target's files keep signed weights from saturating as they load.
    result: Lowered = dataclasses.field(default_factory=Lowered)

    @property
    def may_change_roundings(self) -> bool:
        """Tell whether a pass may change the roundings between static layers."""
        return not self.options.exact and not self.keeps_roundings

    def nodes(self, *targets: object) -> Iterator[fx.Node]:
        """Yield the calls that a pass may rewrite: those that the user does not translate."""
        return (node for node in self.program.nodes(*targets) if node.target not in self.user_operators)

    def views(self, kind: type[Viewed]) -> Iterator[Viewed]:
        return map(kind.of, self.nodes(*kind.operators))

    def note_inexact(self, layer: fx.Node, how: str) -> None:
        self.findings.note(how, module_path(layer))
        self.result.options_used.add("exact")


FxPass = Callable[[Context], None]
