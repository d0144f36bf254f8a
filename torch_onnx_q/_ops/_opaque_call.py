"""This module describes calls that were captured by name only."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from torch_onnx_q import _upstream


@dataclasses.dataclass(frozen=True)
class OpaqueCall:
    """An `OpaqueCall` is what an `opaque` node stands for. `arguments` has an Ellipsis for each of its tensors."""

    operator: str
    overload: _upstream.OpOverload | None
    arguments: Sequence[object]
    reason: str = ""  # Empty if the user's table has it, or `translate` is set.
    translate: Callable[..., object] | None = None
