"""Float layers on weights that are made from codes. They get labels too, so that verification checks each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._position import Position
from torch_onnx_q._capture_strategies._trace import current, is_traced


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


def labelled_sides(x: Tensor, weight: object) -> tuple[str, ...]:
    """A label between a quantizer and its layer would make verification run other kernels than the file does."""
    trace = current()
    if not (isinstance(weight, Tensor) and is_traced(x) and trace.is_made_from_codes(weight)):
        return ()
    source = trace.last_quantizer(x)
    if source is _ops.dequantize:  # The next quantizer has the label.
        return ()
    return ("in", "out") if source is None else ("out",)
