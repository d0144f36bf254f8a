"""How codes are stored: packed or not, and read whole or by row."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import arguments, calls
from torch_onnx_q._graph._weights import Weight, find_weight, narrowest_bits
from torch_onnx_q._ops._affine import pack

aten = torch.ops.aten
_BLOCK_SIZES = (256, 128, 64, 32, 16)  # Those that ONNX Runtime's block kernels take.
_WORTH_PACKING = 256


def _cast_source(node: Any) -> Any:
    """Looks through the cast that gives a dequantized weight the type of a 16-bit model."""
    return node.args[0] if calls(node, aten._to_copy.default) else node


def use_block_kernels(context: Context) -> None:
    """linear(x, dequantize(w))  ->  block_matmul(x, packed w), and the same for embeddings, for ONNX Runtime"""
    program, exact = context.program, context.options.exact
    if context.options.target != "onnxruntime":
        return
    for node in context.nodes(aten.linear.default, aten.embedding.default):
        is_linear = node.target is aten.linear.default
        weight = find_weight(program, _cast_source(node.args[is_linear]), node)
        blocks = weight and _in_blocks(weight, is_table=not is_linear)
        if not weight or not blocks:
            continue
        bits, *tensors = blocks
        names = (weight.name, weight.part("scale"), weight.part("zero_point"))
        packed, scale, zero_point = (None if t is None else program.constant(t, n) for t, n in zip(tensors, names))
        if is_linear:
            x, _, bias = (program.cast(node, value, torch.float32) for value in arguments(node))
            result = program.call(node, _ops.block_matmul, x, packed, scale, zero_point, bias, bits, exact)
            if not exact:
                context.note_inexact(node, "exact=False: MatMulNBits quantizes its input to int8.")
        else:
            result = program.call(node, _ops.block_gather, packed, node.args[1], scale, zero_point, bits)
        program.replace(node, program.cast(node, result, node.meta["val"].dtype))


def _in_blocks(weight: Weight, is_table: bool) -> tuple[int, Tensor, Tensor, Tensor | None] | None:
    """Bits, packed codes, scales and zero points, in the layout of ONNX Runtime's block operators."""
    if weight.codes.dim() != 2 or weight.codes.dtype not in (torch.int8, torch.uint8) or not weight.codes.numel():
        return None
    rows, width = weight.codes.shape
    group = width // max(parameter.shape[1] for parameter in weight.parameters if parameter is not None)
    # ONNX Runtime 1.24 misreads a table's 4-bit zero points unless each row has an even number of them.
    in_pairs = is_table and (weight.codes.dtype == torch.uint8 or weight.zero_point is not None)
    block = next((size for size in _BLOCK_SIZES if group % size == 0 and not (in_pairs and width // size % 2)), None)
    if block is None:
        return None

    def per_block(parameter: Tensor) -> Tensor:
        parameter = parameter.repeat_interleave(rows // parameter.shape[0], 0)
        return parameter.repeat_interleave(width // block // parameter.shape[1], 1)

    bits, scale = max(narrowest_bits(weight.codes), 4), per_block(weight.scale)
    middle = 2 ** (bits - 1)
    shift = middle if weight.codes.dtype == torch.int8 else 0
    zero_point = shift + (
        torch.zeros(scale.shape) if weight.zero_point is None else per_block(weight.zero_point).float()
    )
    if weight.offset is not None:
        zero_point = zero_point - per_block(weight.offset).float() / scale.float()
    if (zero_point == middle).all():
        return bits, pack(weight.codes, bits), scale, None
    if torch.equal(zero_point, zero_point.round().clamp(0, 2**bits - 1)):
        return bits, pack(weight.codes, bits), scale, pack(zero_point.to(torch.uint8), bits)
    usable = not is_table and bits == 4 and zero_point.isfinite().all()
    return (bits, pack(weight.codes, bits), scale, zero_point) if usable else None


def gather_before_dequantizing(context: Context) -> None:
    """embedding(dequantize(table), i)  ->  dequantize(embedding(table, i))"""
    program = context.program
    for node in context.nodes(aten.embedding.default):
        weight, indices = find_weight(program, _cast_source(node.args[0]), node), node.args[1]
        if weight is None or any(p is not None and len(p) not in (1, len(weight.codes)) for p in weight.parameters):
            continue
        if weight.codes.is_floating_point():  # Gather takes no float8.
            continue
        parts = []
        for stored in weight.stored_by(program.constant):
            if stored is not None and len(program.tensor(stored)) == len(weight.codes):
                stored = program.call(node, aten.embedding.default, stored, indices)
            elif stored is not None:
                shape = [1] * indices.meta["val"].dim() + [-1]  # type: ignore[union-attr]
                stored = program.constant(program.tensor(stored).reshape(shape), program.name(stored))
            parts.append(stored)
        rows = program.call(node, _ops.dequantize_blocks, *parts)
        program.replace(node, program.cast(node, rows, node.meta["val"].dtype))


def pack_narrow_codes(context: Context) -> None:
    """A constant whose codes fit 4 or 2 bits  ->  unpack(packed constant), after the gather if it is a table"""
    program = context.program
    for node in list(program.graph.find_nodes(op="placeholder")):
        codes = program.value(node)
        if codes is None or not node.users or codes.dim() != 2 or codes.numel() < _WORTH_PACKING or codes.shape[1] < 4:
            continue
        # QDQ tools expect a weight to be an initializer, and the block kernels' are packed already.
        whole = (_ops.dequantize_channels, _ops.dequantize, _ops.block_matmul, _ops.block_gather, _ops.fused_recurrence)
        if (bits := narrowest_bits(codes)) > 4 or any(
            user.target in whole or user.op == "output" for user in node.users
        ):
            continue
        packed = program.constant(pack(codes, bits), program.name(node))
        settings = (bits, codes.shape[1], codes.dtype)
        for user in list(node.users):
            if user.target is aten.embedding.default and user.args[0] is node:
                rows = program.call(user, aten.embedding.default, packed, user.args[1])
                program.replace(user, program.call(user, _ops.unpack, rows, *settings))
            else:
                user.replace_input_with(node, program.call(user, _ops.unpack, packed, *settings))
