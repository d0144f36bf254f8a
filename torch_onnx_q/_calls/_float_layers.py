"""Capture and verification count the calls of float layers and roundings alike, through this module."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from torch_onnx_q._calls._position import ROUNDING, Position
from torch_onnx_q._graph._fx_nodes import is_float8
from torch_onnx_q._graph._roundings import ROUNDINGS


class Operands(NamedTuple):
    input: int
    weight: int


_LAYERS = {
    **{f"aten::{name}": Operands(0, 1) for name in ("linear", "matmul", "mm", "convolution", "embedding")},
    **{f"aten::{name}{rank}d": Operands(0, 1) for name in ("conv", "conv_transpose") for rank in (1, 2, 3)},
    "aten::addmm": Operands(1, 2),
}
# Stored labels number these calls, and have never counted `sign`.
_ROUNDINGS = ROUNDINGS - {"aten::sign", "aten::sign_"}


def count_call(position: Position, name: str, args: Sequence[object]) -> Operands | None:
    """Count a call of a layer, apart from that operator's calls on tensor subclasses. None for any other call."""
    operands = _LAYERS.get(name)
    if operands is None or len(args) <= operands.weight:
        return None
    position.count_call(f"{name} on dequantized weights")
    return operands


def count_rounding(position: Position, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Count a call that rounds to whole numbers or to 8-bit floats."""
    dtypes = (
        [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)] if name == "aten::to" else []
    )
    is_rounding = (name in _ROUNDINGS or any(map(is_float8, dtypes))) and bool(args)
    if is_rounding:
        position.count_call(ROUNDING)
    return is_rounding
