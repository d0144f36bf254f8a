"""These passes decide how codes are stored: packed or not, and read whole or by row."""

import functools

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Embedding
from torch_onnx_q._graph._fx_nodes import aten, behind_casts, dtype_of, rank_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_weight, read_weight
from torch_onnx_q._ops._affine import bits_of, narrowest_bits, pack
from torch_onnx_q._ops._views import DecodeWeight, DequantizeBlocks
from torch_onnx_q._ops._weight import Weight

_WORTH_PACKING = 256
_PLANES = {1: (1,), 3: (2, 1), 5: (4, 1), 6: (4, 2)}


# QDQ tools expect a weight to be an initializer, and the block kernels' are packed already.
_READ_AS_STORED = (
    _ops.dequantize_channels,
    _ops.dequantize,
    _ops.dequantize_native,
    _ops.block_matmul,
    _ops.table_matmul,
    _ops.unpack,
    _ops.decode_weight,
    _ops.block_gather,
    _ops.block_gather_half,
    _ops.fused_recurrence,
)


def can_gather_rows(weight: Weight) -> bool:
    """Tell whether rows can be looked up before they are dequantized. Gather takes no float8."""
    counts = (len(parameter) for parameter in weight.parameters if parameter is not None)
    return weight.is_affine and not weight.code_type.is_floating_point and set(counts) <= {1, weight.sizes[0]}


def gather_before_dequantizing(context: Context) -> None:
    """Dequantize only the rows that are read. embedding(dequantize(table), i)  ->  dequantize(embedding(table, i))"""
    program = context.program
    for lookup in context.views(Embedding):
        weight = find_weight(program, behind_casts(lookup.table), lookup.node)
        if weight is None or not can_gather_rows(weight):
            continue
        rows = weight.sizes[0]
        parts = [part and _gathered(program, lookup, part, rows) for part in weight.stored_by(program.constant)]
        values = program.call(lookup.node, _ops.dequantize_blocks, *parts)
        program.replace(lookup.node, program.cast(lookup.node, values, dtype_of(lookup.node)))


def _gathered(program: Program, lookup: Embedding, part: fx.Node, rows: int) -> fx.Node:
    """Look up the rows of one part of a table. A part that all rows share only takes the rank of the result."""
    tensor = program.tensor(part)
    if len(tensor) == rows:
        return program.call(lookup.node, aten.embedding.default, part, lookup.indices)
    return program.constant(tensor.reshape([1] * rank_of(lookup.indices) + [-1]), program.name(part))


def split_into_bit_planes(context: Context) -> None:
    """Store a weight of 1, 3, 5 or 6 bits as a sum of planes of 4, 2 and 1 bits, each of which fills its bytes."""
    program = context.program
    for node in context.nodes(_ops.dequantize_blocks, _ops.decode_weight):
        view = DecodeWeight.match(node) or DequantizeBlocks.of(node)
        stored = program.value(view.codes)
        if stored is None or stored.dtype not in (torch.int8, torch.uint8) or stored.numel() < _WORTH_PACKING:
            continue
        weight = read_weight(node, program.name(view.codes), program.value)
        if weight is None or len(view.codes.users) > 1 or (weight.packed_width and weight.element.bits in (2, 4)):
            continue
        codes = weight.codes
        if (bits := bits_of(codes)) not in _PLANES:
            continue
        lowest = -(2 ** (bits - 1)) if codes.dtype == torch.int8 else 0
        view.update(codes=_from_planes(program, node, weight.name, (codes - lowest).to(torch.uint8), bits, lowest))
        if isinstance(view, DecodeWeight):
            view.update(packed_width=None)


def _from_planes(program: Program, anchor: fx.Node, name: str, codes: Tensor, bits: int, lowest: int) -> fx.Node:
    add, rows = functools.partial(program.call, anchor), codes.reshape(len(codes), -1)
    total, shift = None, 0
    for width in _PLANES[bits]:
        packed = program.constant(pack(rows >> shift & 2**width - 1, width), f"{name}_high" if shift else name)
        plane = program.cast(anchor, add(_ops.unpack, packed, width, rows.shape[1], torch.uint8), torch.float32)
        total = plane if total is None else add(aten.add.Tensor, total, add(aten.mul.Tensor, plane, 2.0**shift))
        shift += width
    total = add(aten.add.Tensor, total, float(lowest)) if lowest else total
    return add(aten.reshape.default, total, list(codes.shape))


def pack_narrow_codes(context: Context) -> None:
    """Pack each constant whose codes fit 4 or 2 bits. The graph unpacks it, after the gather if it is a table."""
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
