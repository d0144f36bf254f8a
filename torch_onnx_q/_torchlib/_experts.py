"""These functions translate the routing of a mixture of experts."""

import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import Builder, described, type_of
from torch_onnx_q._torchlib._affine import FLOAT
from torch_onnx_q._torchlib._registry import translates


def _places(op: Builder, choices: ir.Value, number: ir.Value) -> ir.Value:
    """Return a row with the token and the slot for each choice of an expert."""
    return op.Transpose(op.NonZero(op.Equal(choices, number)))


@translates(_ops.expert_input)
def expert_input(op: Builder, x: ir.Value, choices: ir.Value, number: ir.Value) -> ir.Value:
    return op.Gather(x, op.Gather(_places(op, choices, number), 0, axis=1))


@translates(_ops.add_expert)
def add_expert(
    op: Builder, total: ir.Value, result: ir.Value, choices: ir.Value, shares: ir.Value, number: ir.Value
) -> ir.Value:
    """Add in float32, since ONNX Runtime has no narrower kernel for it."""
    places = _places(op, choices, number)
    weighted = op.Mul(op.cast(result, FLOAT), op.Unsqueeze(op.GatherND(op.cast(shares, FLOAT), places), [1]))
    added = op.ScatterND(op.cast(total, FLOAT), op.Gather(places, [0], axis=1), weighted, reduction="add")
    return op.cast(described(added, FLOAT), type_of(total))


@translates(_ops.chosen_experts)
def chosen_experts(op: Builder, choices: ir.Value) -> ir.Value:
    return op.Unique(choices)
