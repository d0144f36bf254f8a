"""These functions translate weights of any kind into standard operators."""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import MARKER_DOMAIN, Builder, described, sizes_of
from torch_onnx_q._ops._elements import E2M1, packed_form, read_element
from torch_onnx_q._torchlib._affine import FLOAT, dequantize_blocks, unpack
from torch_onnx_q._torchlib._registry import translates

_FOUR_BIT_TYPES = {"int4": ir.DataType.INT4, "uint4": ir.DataType.UINT4, E2M1.name: ir.DataType.FLOAT4E2M1}


@translates(_ops.dequantize_native)
def dequantize_native(
    op: Builder,
    codes: ir.Value,
    element: str,
    shape: Sequence[int],
    scale: ir.Value,
    zero_point: ir.Value | None,
    axis: int,
) -> ir.Value:
    """Write DequantizeLinear. PyTorch has no 4-bit tensors, so a marker tells an IR pass the initializers' type."""

    def typed(stored: ir.Value, sizes: Sequence[int]) -> ir.Value:
        if element not in _FOUR_BIT_TYPES:
            return stored
        return described(op.Nibbles(stored, domain=MARKER_DOMAIN), _FOUR_BIT_TYPES[element], sizes)

    counts = sizes_of(scale)
    inputs = [typed(codes, shape), scale, *([] if zero_point is None else [typed(zero_point, counts)])]
    block = shape[axis] // counts[axis] if len(counts) > 1 else None
    return op.DequantizeLinear(*inputs, axis=axis if counts else None, block_size=block)


@translates(_ops.decode_weight)
def decode_weight(
    op: Builder,
    codes: ir.Value,
    element: str,
    levels: ir.Value | None,
    packed_width: int | None,
    scale: ir.Value,
    zero_point: ir.Value | None,
    offset: ir.Value | None,
    block: Sequence[int],
    order: ir.Value | None,
    shape: Sequence[int],
) -> ir.Value:
    """Decode a weight in operators that runtimes fold as they load the file."""
    sizes = sizes_of(codes)
    if packed_width is not None:
        table = None if levels is None else torch.empty(sizes_of(levels), device="meta")
        bits, dtype = packed_form(read_element(element, table, torch.uint8))
        code_type, sizes = tensor_adapters.from_torch_dtype(dtype), [*sizes[:-1], packed_width]
        codes = described(unpack(op, codes, bits, packed_width, code_type), code_type, sizes)
    if levels is not None:
        codes = described(op.Gather(op.cast(levels, FLOAT), op.cast(codes, ir.DataType.INT32)), FLOAT, sizes)

    def in_even_blocks(parameter: ir.Value | None) -> ir.Value | None:
        return None if parameter is None else _in_even_blocks(op, parameter, sizes, block, order)

    scale = _in_even_blocks(op, scale, sizes, block, order)
    values = dequantize_blocks(op, codes, scale, in_even_blocks(zero_point), in_even_blocks(offset))
    return values if sizes == list(shape) else op.Reshape(values, list(shape))


def _in_even_blocks(
    op: Builder, parameter: ir.Value, sizes: Sequence[int], block: Sequence[int], order: ir.Value | None
) -> ir.Value:
    """Give each position its own parameter, along an axis with a short last block or an order of its own."""
    counts = sizes_of(parameter)
    for axis, (size, step) in enumerate(zip(sizes, block)):
        is_ordered = order is not None and axis == len(sizes) - 1
        if counts[axis] > 1 and (is_ordered or size % step):
            blocks = order if is_ordered else op.Div(op.Range(0, size, 1), step)
            counts[axis] = size
            parameter = described(op.Gather(op.cast(parameter, FLOAT), blocks, axis=axis), FLOAT, counts)
    return parameter
