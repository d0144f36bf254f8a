"""`decode_weight` holds any weight, where `dequantize_blocks` holds only affine ones on whole bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q._ops._affine import dequantize_blocks, unpack
from torch_onnx_q._ops._elements import packed_form, read_element
from torch_onnx_q._ops._library import empty, primitive


def _per_code(parameter: Tensor, sizes: Sequence[int], block: Sequence[int], order: Tensor | None) -> Tensor:
    for axis, (size, step) in enumerate(zip(sizes, block)):
        if parameter.shape[axis] > 1:
            is_last = axis == len(sizes) - 1
            blocks = order if is_last and order is not None else torch.arange(size) // step
            parameter = parameter.index_select(axis, blocks)
    return parameter


@primitive(lambda *arguments: empty(arguments[-1]))
def decode_weight(
    codes: Tensor,
    element: str,
    levels: Tensor | None,
    packed_width: int | None,
    scale: Tensor,
    zero_point: Tensor | None,
    offset: Tensor | None,
    block: Sequence[int],
    order: Tensor | None,
    shape: Sequence[int],
) -> Tensor:
    """Return the float32 values of a `Weight`, which explains the arguments. A nested scale is another such call."""
    if packed_width is not None:
        bits, dtype = packed_form(read_element(element, levels, codes.dtype))
        codes = unpack(codes, bits, packed_width, dtype)
    values = codes if levels is None else levels.float()[codes.long()]

    def per_code(parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else _per_code(parameter.float(), codes.shape, block, order)

    scale = _per_code(scale.float(), codes.shape, block, order)
    return dequantize_blocks(values, scale, per_code(zero_point), per_code(offset)).reshape(shape)
