"""This primitive holds a weight in one of ONNX's own narrow types, under one DequantizeLinear."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q._ops._affine import along, dequantize_blocks, pack, unpack
from torch_onnx_q._ops._elements import E2M1
from torch_onnx_q._ops._library import empty, primitive

FOUR_BIT_ELEMENTS = ("int4", "uint4", E2M1.name)


def to_nibbles(codes: Tensor) -> Tensor:
    """Lay 4-bit codes out as ONNX does: in one run, low bits first, with negative ones in two's complement."""
    return pack(codes.flatten().view(torch.uint8) & 15, 4)


def _numbers(stored: Tensor, element: str, shape: torch.Size) -> Tensor:
    if element not in FOUR_BIT_ELEMENTS:
        return stored
    codes = unpack(stored, 4, shape.numel(), torch.uint8).reshape(shape)
    if element == E2M1.name:
        assert E2M1.levels is not None
        return E2M1.levels[codes.long()]
    return (codes.to(torch.int8) ^ 8) - 8 if element == "int4" else codes


@primitive(lambda codes, element, shape, scale, *_: empty(shape, scale.dtype))
def dequantize_native(
    codes: Tensor, element: str, shape: Sequence[int], scale: Tensor, zero_point: Tensor | None, axis: int
) -> Tensor:
    """Dequantize to the type of `scale`, which is a number, a vector along `axis`, or one per block along `axis`.

    4-bit codes and zero points are laid out by `to_nibbles`.
    """
    layout = along(axis, len(shape)) if scale.dim() < 2 else scale.shape
    zeros = None if zero_point is None else _numbers(zero_point, element, scale.shape).reshape(layout)
    numbers = _numbers(codes, element, torch.Size(shape))
    return dequantize_blocks(numbers, scale.reshape(layout), zeros, None).to(scale.dtype)
