"""aten operators that quantized models use and torchlib lacks."""

from __future__ import annotations

from typing import Any

import torch

from torch_onnx_q._onnx_graph import Builder
from torch_onnx_q._torchlib._registry import translates


@translates(torch.ops.aten._int_mm.default)
def int_mm(op: Builder, left: Any, right: Any) -> Any:
    return op.MatMulInteger(left, right)
