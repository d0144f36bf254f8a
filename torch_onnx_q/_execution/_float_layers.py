"""The float operators that are layers. Capture and verification count their calls alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_onnx_q._execution._position import Position


class Operands(NamedTuple):
    input: int
    weight: int


_LAYERS = {
    **{f"aten::{name}": Operands(0, 1) for name in ("linear", "matmul", "mm", "convolution", "embedding")},
    **{f"aten::{name}{rank}d": Operands(0, 1) for name in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    "aten::addmm": Operands(1, 2),
}


def count_call(position: Position, name: str, args: Sequence[object]) -> Operands | None:
    """Count a call of a layer, apart from that operator's calls on tensor subclasses. None for any other call."""
    operands = _LAYERS.get(name)
    if operands is None or len(args) <= operands.weight:
        return None
    position.count_call(f"{name} on dequantized weights")
    return operands
