"""These functions turn the blocks of each GGUF type into a `Weight`, with the same codes and scales.

The scales and offsets of a K-quant are weights too: codes, with one float16 for each 256 weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_onnx_q._ops._elements import Element, LookupTable, element_of
from torch_onnx_q._ops._weight import Weight

Reader = Callable[[str, Tensor], Weight]  # It gets a name, and bytes as [rows, blocks, bytes of a block].


def _fields(stored: Tensor, bits: int, run: int) -> Tensor:
    """Unpack fields of a few bits. Each run of bytes gives the lowest field of all its bytes, then the next."""
    runs = stored.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _half(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.float16).flatten(1)


def _centred(codes: Tensor, middle: int) -> Tensor:
    return codes.to(torch.int8) - middle


def _weight(
    name: str,
    codes: Tensor,
    scale: Tensor | Weight,
    offset: Tensor | Weight | None = None,
    table: Element | None = None,
) -> Weight:
    codes = codes.flatten(1).contiguous()
    block = (1, codes.shape[1] // scale.shape[1])
    return Weight(name, codes, table or element_of(codes.dtype), block, scale, offset=offset)


def _q4_0(name: str, blocks: Tensor) -> Weight:
    scale, codes = blocks.split([2, 16], -1)
    return _weight(name, _centred(_fields(codes, 4, 16), 8), _half(scale))


def _q4_1(name: str, blocks: Tensor) -> Weight:
    scale, offset, codes = blocks.split([2, 2, 16], -1)
    return _weight(name, _fields(codes, 4, 16), _half(scale), _half(offset))


def _q5_0(name: str, blocks: Tensor) -> Weight:
    scale, high, low = blocks.split([2, 4, 16], -1)
    return _weight(name, _centred(_fields(low, 4, 16) | _fields(high, 1, 1) << 4, 16), _half(scale))


def _q5_1(name: str, blocks: Tensor) -> Weight:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], -1)
    return _weight(name, _fields(low, 4, 16) | _fields(high, 1, 1) << 4, _half(scale), _half(offset))


def _q8_0(name: str, blocks: Tensor) -> Weight:
    scale, codes = blocks.split([2, 32], -1)
    return _weight(name, codes.view(torch.int8), _half(scale))


def _with_minimums(name: str, codes: Tensor, scales: Tensor, minimums: Tensor, overall: Tensor) -> Weight:
    scale, minimum = map(_half, overall.split(2, -1))
    return _weight(name, codes, _weight(f"{name}_scale", scales, scale), _weight(f"{name}_offset", minimums, -minimum))


def _q2_k(name: str, blocks: Tensor) -> Weight:
    pairs, codes, overall = blocks.split([16, 64, 4], -1)
    return _with_minimums(name, _fields(codes, 2, 32), pairs & 15, pairs >> 4, overall)


def _q3_k(name: str, blocks: Tensor) -> Weight:
    high, low, low_scales, high_scales, overall = blocks.split([32, 64, 8, 4, 2], -1)
    scales = _centred(_fields(low_scales, 4, 8) | _fields(high_scales, 2, 4) << 4, 32)
    codes = _centred(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 4)
    return _weight(name, codes, _weight(f"{name}_scale", scales, _half(overall)))


def _six_bit_pairs(stored: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack 8 scales and 8 minimums. The last four of each are spread over a nibble and the others' spare bits."""
    scales, minimums, nibbles = stored.split(4, -1)
    return (
        torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], -1),
        torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], -1),
    )


def _q4_k(name: str, blocks: Tensor) -> Weight:
    overall, pairs, codes = blocks.split([4, 12, 128], -1)
    return _with_minimums(name, _fields(codes, 4, 32), *_six_bit_pairs(pairs), overall)


def _q5_k(name: str, blocks: Tensor) -> Weight:
    overall, pairs, high, low = blocks.split([4, 12, 32, 128], -1)
    return _with_minimums(name, _fields(low, 4, 32) | _fields(high, 1, 32) << 4, *_six_bit_pairs(pairs), overall)


def _q6_k(name: str, blocks: Tensor) -> Weight:
    low, high, scales, overall = blocks.split([128, 64, 16, 2], -1)
    codes = _centred(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 32)
    return _weight(name, codes, _weight(f"{name}_scale", scales.view(torch.int8), _half(overall)))


def _non_linear() -> LookupTable:
    from gguf.quants import IQ4_NL

    return LookupTable("iq4_nl", torch.tensor(IQ4_NL.kvalues, dtype=torch.float32))


def _iq4_nl(name: str, blocks: Tensor) -> Weight:
    scale, codes = blocks.split([2, 16], -1)
    return _weight(name, _fields(codes, 4, 16), _half(scale), table=_non_linear())


def _iq4_xs(name: str, blocks: Tensor) -> Weight:
    overall, high_scales, low_scales, codes = blocks.split([2, 2, 4, 128], -1)
    scales = _centred(_fields(low_scales, 4, 1) | _fields(high_scales, 2, 1) << 4, 32)
    return _weight(name, _fields(codes, 4, 16), _weight(f"{name}_scale", scales, _half(overall)), table=_non_linear())


def _sixteen_bits(dtype: torch.dtype) -> Reader:
    """Return a reader for floats that stay narrow in the file, though the model computes in float32."""
    return lambda name, blocks: Weight.of(name, blocks.flatten(1).contiguous().view(dtype), 1.0)


READERS: dict[str, Reader] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "F16": _sixteen_bits(torch.float16),
    "BF16": _sixteen_bits(torch.bfloat16),
}
