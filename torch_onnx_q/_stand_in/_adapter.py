"""An `Adapter` lets a library change the stand-ins of its modules."""

import dataclasses
from collections.abc import MutableMapping

from torch import nn

from torch_onnx_q._calls._position import Position
from torch_onnx_q._findings import Findings


@dataclasses.dataclass(frozen=True)
class Run:
    """A `Run` says how one stand-in will be run."""

    position: Position
    findings: Findings
    tracing: bool
    evaluate: bool  # As in eval mode, whatever the model's.
    interpret: bool  # Code that is not Python is interpreted, so that a mode sees its calls.
    # By path: the attributes that no Python object holds. An adapter adds those of its stand-ins.
    tables: dict[str, MutableMapping[str, object]] = dataclasses.field(default_factory=dict)
    exposed: frozenset[str] = frozenset()  # The attributes that are inputs and outputs.
    observing: list[str] = dataclasses.field(default_factory=list)  # An adapter adds each observer that it turns off.
    # An adapter adds each module in which it has computed something that PyTorch's own trace would lack.
    adapted_steps: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class ModuleCopy:
    twin: nn.Module
    original: nn.Module
    parent: nn.Module | None  # A twin too.
    path: str


class Adapter:
    def stand_in_for(self, module: object, path: str, run: Run) -> nn.Module | None:
        """Return a module to run instead, where a shallow copy will not do."""
        return None

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        """Change a shallow copy, before its children are copied. Its tensors are still the user's."""

    def holds_settings(self, module: nn.Module) -> bool:
        """Tell whether a module's tensors are settings. A run gets copies, and a trace computes on them at once."""
        return False

    def reads(self, module: nn.Module) -> bool:
        """Tell whether its adapted `forward` reads the user's module. Its tensors are then not copied or traced."""
        return False
