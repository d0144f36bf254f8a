"""These functions translate the aten operators that quantized models use, and that torchlib lacks or gets wrong."""

import onnx_ir as ir
import torch

from torch_onnx_q._graph._onnx_graph import Builder
from torch_onnx_q._torchlib._registry import translates


@translates(torch.ops.aten._int_mm.default)
def int_mm(op: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
    return op.MatMulInteger(left, right)


@translates(torch.ops.aten.copy.default)
def copy(op: Builder, target: ir.Value, source: ir.Value | float, non_blocking: bool = False) -> ir.Value:
    """Copy with broadcasting, which torchlib's translation leaves out."""
    return op.Expand(op.CastLike(op.value(source), target), op.Shape(target))
