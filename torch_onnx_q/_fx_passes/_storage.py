"""How codes are stored: packed or not, and read whole or by row."""

from __future__ import annotations

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Embedding
from torch_onnx_q._graph._fx_nodes import calls, dtype_of, rank_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight
from torch_onnx_q._ops._affine import narrowest_bits, pack
from torch_onnx_q._ops._weight import Weight

aten = torch.ops.aten
_WORTH_PACKING = 256


# QDQ tools expect a weight to be an initializer, and the block kernels' are packed already.
_READ_AS_STORED = (
    _ops.dequantize_channels,
    _ops.dequantize,
    _ops.block_matmul,
    _ops.block_gather,
    _ops.fused_recurrence,
)


def find_weight_behind_cast(program: Program, node: fx.Node, user: fx.Node) -> Weight | None:
    """Looks through the cast that gives a dequantized weight the type of a 16-bit model."""
    return find_weight(program, source_of(node) if calls(node, aten._to_copy.default) else node, user)


def gather_before_dequantizing(context: Context) -> None:
    """embedding(dequantize(table), i)  ->  dequantize(embedding(table, i))"""
    program = context.program
    for lookup in context.views(Embedding):
        weight = find_weight_behind_cast(program, lookup.table, lookup.node)
        if weight is None or weight.code_type.is_floating_point:  # Gather takes no float8.
            continue
        rows = weight.sizes[0]
        if any(parameter is not None and len(parameter) not in (1, rows) for parameter in weight.parameters):
            continue
        parts = [part and _gathered(program, lookup, part, rows) for part in weight.stored_by(program.constant)]
        values = program.call(lookup.node, _ops.dequantize_blocks, *parts)
        program.replace(lookup.node, program.cast(lookup.node, values, dtype_of(lookup.node)))


def _gathered(program: Program, lookup: Embedding, part: fx.Node, rows: int) -> fx.Node:
    """A part that all rows share only takes the rank of the result."""
    tensor = program.tensor(part)
    if len(tensor) == rows:
        return program.call(lookup.node, aten.embedding.default, part, lookup.indices)
    return program.constant(tensor.reshape([1] * rank_of(lookup.indices) + [-1]), program.name(part))


def pack_narrow_codes(context: Context) -> None:
    """A constant whose codes fit 4 or 2 bits  ->  unpack(packed constant), after the gather if it is a table"""
    program = context.program
    for node in list(program.graph.find_nodes(op="placeholder")):
        codes = program.value(node)
        if codes is None or not node.users or codes.dim() != 2 or codes.numel() < _WORTH_PACKING or codes.shape[1] < 4:
            continue
        must_stay = any(user.target in _READ_AS_STORED or user.op == "output" for user in node.users)
        if must_stay or (bits := narrowest_bits(codes)) > 4:
            continue
        packed = program.constant(pack(codes, bits), program.name(node))
        settings = (bits, codes.shape[1], codes.dtype)
        for user in list(node.users):
            if (lookup := Embedding.match(user)) and lookup.table is node:
                rows = program.call(user, aten.embedding.default, packed, lookup.indices)
                program.replace(user, program.call(user, _ops.unpack, rows, *settings))
            else:
                user.replace_input_with(node, program.call(user, _ops.unpack, packed, *settings))
