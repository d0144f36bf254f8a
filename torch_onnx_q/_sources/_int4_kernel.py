"""This module undoes the packing of PyTorch's 4-bit CPU kernel, which torchao and gptqmodel use."""

import torch
from torch import Tensor

from torch_onnx_q._graph._fx_nodes import aten
from torch_onnx_q._ops._weight import Weight

_ROWS_AT_ONCE = 64  # The kernel interleaves up to so many rows, depending on the CPU.


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _places(rows: int, columns: int) -> Tensor:
    """Return where packing puts each code, by packing the codes' own numbers, one hexadecimal digit at a time."""
    numbers = torch.arange(rows * columns, dtype=torch.int32).reshape(rows, columns)
    origins = torch.zeros(rows * columns, dtype=torch.int32)
    for shift in range(0, (rows * columns).bit_length(), 4):
        origins |= _nibbles(aten._convert_weight_to_int4pack_for_cpu(numbers >> shift & 15, 1).flatten()).int() << shift
    return torch.empty_like(origins).scatter_(0, origins.long(), numbers.flatten())


def unpack_int4(name: str, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Weight:
    rows, columns = scales_and_offsets.shape[1], len(scales_and_offsets) * group
    chunks = packed.reshape(rows, columns // 2).split(_ROWS_AT_ONCE)
    places = {count: _places(count, columns) for count in set(map(len, chunks))}
    codes = torch.cat([_nibbles(chunk.flatten())[places[len(chunk)]] for chunk in chunks]).view(torch.int8)
    scale, offset = scales_and_offsets.permute(2, 1, 0).contiguous()
    return Weight.of(name, codes.reshape(rows, columns) - 8, scale, None, offset).packed(4)
