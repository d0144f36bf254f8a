"""aten operators that quantized models use, and that torchlib lacks or gets wrong."""

from __future__ import annotations

from typing import Any

import torch

from torch_onnx_q._graph._onnx_graph import Builder
from torch_onnx_q._torchlib._registry import translates


@translates(torch.ops.aten._int_mm.default)
def int_mm(op: Builder, left: Any, right: Any) -> Any:
    return op.MatMulInteger(left, right)


@translates(torch.ops.aten.copy.default)
def copy(op: Builder, target: Any, source: Any, non_blocking: bool = False) -> Any:
    """torchlib's does not broadcast."""
    source = op.CastLike(op.value(source), target)
    return op.Expand(source, op.Shape(target))
