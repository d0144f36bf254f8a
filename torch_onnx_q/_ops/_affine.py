"""These primitives turn real values into integer codes, and back."""

import numpy as np
import torch
from torch import Tensor

from torch_onnx_q._ops._library import empty, primitive

SMALLEST_DYNAMIC_SCALE = float(np.float32(6.1e-5))


def spread(parameter: Tensor, shape: torch.Size) -> Tensor:
    """Repeat each block's parameter over its block. Along each axis, the blocks divide the tensor evenly."""
    for axis, (blocks, size) in enumerate(zip(parameter.shape, shape)):
        if blocks not in (1, size):
            parameter = parameter.repeat_interleave(size // blocks, axis)
    return parameter


@primitive(lambda x, scale, zero_point, low, high, dtype: empty(x.shape, dtype))
def quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    """Quantize with one scale and zero point, both known at export. A float type rounds in its own way."""
    if dtype.is_floating_point:
        return (x / scale).clamp(low, high).to(dtype).contiguous()
    steps = torch.round(x * float(np.float32(1) / np.float32(scale)))
    return (steps.double() + zero_point).clamp(low, high).to(dtype).contiguous()


@primitive(lambda codes, scale, zero_point: empty(codes.shape))
def dequantize(codes: Tensor, scale: float, zero_point: int) -> Tensor:
    return ((codes.float() - zero_point) * scale).contiguous()


@primitive(lambda x, scale, zero_point, low, high, dtype: empty(x.shape, dtype))
def quantize_blocks(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    """Quantize per tensor, channel, token or group. Parameters are tensors, without axes or with as many as `x`."""
    steps = torch.round(x * spread(1 / scale.float(), x.shape))
    if zero_point is not None:
        steps = steps + spread(zero_point, x.shape)
    return steps.double().clamp(low, high).to(dtype).contiguous()


@primitive(lambda codes, scale, zero_point, offset: empty(codes.shape))
def dequantize_blocks(codes: Tensor, scale: Tensor, zero_point: Tensor | None, offset: Tensor | None) -> Tensor:
    """Return `(codes - zero_point) * scale + offset` in float32, with parameters as in `quantize_blocks`."""
    values = codes.float()
    if zero_point is not None:
        values = values - spread(zero_point.float(), codes.shape)
    values = values * spread(scale.float(), codes.shape)
    return (values if offset is None else values + spread(offset.float(), codes.shape)).contiguous()


@primitive(lambda codes, scale, zero_point, axis: empty(codes.shape))
def dequantize_channels(codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """Dequantize a weight or bias for a runtime to fuse into an integer kernel. Parameters are scalars or vectors."""
    shape = [-1 if index == axis else 1 for index in range(codes.dim())]
    zero_point = None if zero_point is None else zero_point.reshape(shape)
    return dequantize_blocks(codes, scale.reshape(shape), zero_point, None)


@primitive(lambda x, levels, scale_of_zeros: (empty(x.shape, torch.uint8), empty(()), empty((), torch.uint8)))
def quantize_dynamic(x: Tensor, levels: int, scale_of_zeros: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return codes, scale and zero point from the range of `x`, as PyTorch's dynamic kernels choose them.

    `levels` is 127 under `reduce_range`, or 255. 0 leaves the choice to the runtime.
    Any scale serves an all-zero input, unless it is used again; `scale_of_zeros` then asks for PyTorch's.
    """
    levels = levels or 255
    low, high = (min(x.min().item(), 0.0), max(x.max().item(), 0.0)) if x.numel() else (0.0, 0.0)
    step = (high - low) / levels or 0.1
    zero_point = round(min(max(-low / step, 0), levels))
    scale = torch.tensor(max(step, SMALLEST_DYNAMIC_SCALE), dtype=torch.float32)
    codes = (x.double() * (1 / scale).double() + zero_point).float().round().clamp(0, 255)
    return codes.to(torch.uint8).contiguous(), scale, torch.tensor(zero_point, dtype=torch.uint8)


@primitive(lambda codes, low, high: empty(codes.shape, codes.dtype))
def clip_codes(codes: Tensor, low: int, high: int) -> Tensor:
    """Apply ReLU or another clamp to codes. It becomes one Clip, where torchlib's clamp makes a Max and a Min."""
    return codes.clamp(low, high).contiguous()


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack 1-, 2- or 4-bit codes along the last axis, low bits first. Signed codes are shifted to start at 0."""
    per_byte = 8 // bits
    unsigned = (codes + 2 ** (bits - 1)).to(torch.uint8) if codes.dtype == torch.int8 else codes
    if bits == 8:
        return unsigned
    padded = torch.nn.functional.pad(unsigned, (0, -codes.shape[-1] % per_byte))
    packed = padded[..., ::per_byte].clone(memory_format=torch.contiguous_format)
    for position in range(1, per_byte):
        packed |= padded[..., position::per_byte] << (position * bits)
    return packed


@primitive(lambda packed, bits, width, dtype: empty((*packed.shape[:-1], width), dtype))
def unpack(packed: Tensor, bits: int, width: int, dtype: torch.dtype) -> Tensor:
    """Reverse `pack`."""
    parts = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    codes = torch.stack(parts, -1).flatten(-2)[..., :width].to(dtype)
    return (codes - 2 ** (bits - 1) if dtype == torch.int8 else codes).contiguous()


def along(axis: int, rank: int) -> list[int]:
    """Return the shape that lays a vector along one axis."""
    return [-1 if index == axis % rank else 1 for index in range(rank)]


def narrowest_bits(codes: Tensor) -> int:
    """Return 2 or 4 if all codes fit in that many bits, otherwise the width of their type."""
    if codes.dtype in (torch.int8, torch.uint8) and (bits := bits_of(codes)) <= 4:
        return 2 if bits <= 2 else 4
    return 8 * codes.element_size()


def bits_of(codes: Tensor) -> int:
    """Return the fewest bits that hold all of these integers."""
    if not codes.numel():
        return 8 * codes.element_size()
    low, high = map(int, torch.aminmax(codes))
    return max(high, -low - 1, 0).bit_length() + 1 if codes.dtype.is_signed else max(high.bit_length(), 1)


def swap_nibbles(pairs: Tensor) -> Tensor:
    """Swap the two 4-bit codes of each byte, for libraries that have the first in the high bits."""
    return (pairs << 4) | (pairs >> 4)


def can_saturate(lowest_weight: int, highest_weight: int, highest_code: int) -> bool:
    """Tell whether the sum of two products can leave 16 bits."""
    return 2 * lowest_weight * highest_code < -(2**15) or 2 * highest_weight * highest_code >= 2**15
