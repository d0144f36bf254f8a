"""These rows record embeddings and embedding bags with 8, 4 or 2 bits and a scale and offset per row."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._trace import current, once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight, name_of
from torch_onnx_q._sources.torch_ao._table import operator
from torch_onnx_q._sources.torch_ao._tensors import weight_of

_ROWS = "Gather of packed rows, which alone are dequantized"
_BAGS = f"{_ROWS}, and their sum per bag"


def _table(table: Packed | Tensor, bits: int) -> Weight:
    by_bits = _readings(table)
    if bits not in by_bits:
        weight = _unpack(table, bits) if isinstance(table, Packed) else _split_rows(table, bits)
        with untraced():
            by_bits[bits] = weight if bits == 8 else weight.packed(bits)
    return by_bits[bits]


@once_per_trace
def _readings(table: Packed | Tensor) -> dict[int, Weight]:
    return {}


def _unpack(packed: Packed, bits: int) -> Weight:
    if packed.bit_rate() != bits:
        raise Unsupported(
            f"It reads a {packed.bit_rate()}-bit table as {bits}-bit, and returns garbage. "
            "Quantize in FX mode, use an EmbeddingBag, or set the module's dtype to the table's."
        )
    with untraced():
        table = packed.real.unpack()
        weight = weight_of(packed.name, table)
        offset = -table.q_per_channel_zero_points().unsqueeze(1) * weight.scales
        precision = torch.float32 if bits == 8 else torch.float16
        return Weight.of(packed.name, weight.codes, weight.scales.to(precision), None, offset.to(precision))


def _split_rows(table: Tensor, bits: int) -> Weight:
    """Read a table in which each row holds codes, then its scale and offset."""
    rows = current().constant(table)
    if rows is None:
        raise Unsupported("Its table depends on the model's inputs. Pack it before the model runs.")
    name, precision = name_of(table), torch.float32 if bits == 8 else torch.float16
    with untraced():
        codes, tail = rows.split([rows.shape[1] - 2 * precision.itemsize, 2 * precision.itemsize], 1)
        scale, offset = tail.contiguous().view(precision).chunk(2, 1)
        codes = _ops.unpack(codes, bits, codes.shape[1] * 8 // bits, torch.uint8)
        return Weight.of(name, codes, scale.contiguous(), None, offset.contiguous())


@operator("quantized::embedding_byte", _ROWS, bits=8)
@operator("quantized::embedding_4bit", _ROWS, bits=4)
def _embedding(table: Packed, indices: Tensor, pruned: bool, *, bits: int) -> Tensor:
    return functional.embedding(indices, dequantize_weight(_table(table, bits)))


@operator("quantized::embedding_bag_byte embedding_bag_byte_rowwise_offsets", _BAGS, bits=8)
@operator("quantized::embedding_bag_4bit embedding_bag_4bit_rowwise_offsets", _BAGS, bits=4)
@operator("quantized::embedding_bag_2bit_rowwise_offsets", _BAGS, bits=2)
def _bag(
    table: Packed | Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    scale_grad_by_freq: bool,
    mode: int,
    pruned: bool,
    weights: Tensor | None,
    mapping: Tensor | None,
    include_last_offset: bool,
    *,
    bits: int,
) -> Tensor:
    # The module keeps no record of the mode it was converted from, so there a mean cannot be told from a sum.
    if mode or isinstance(table, Packed):
        current().warn("PyTorch's quantized EmbeddingBag always sums, whatever its mode. The file does too.")
    if pruned and mapping is not None and mapping.numel() > 1:  # A map of one element means "not pruned".
        indices = mapping[indices.long()]
        kept = (indices >= 0).float()
        indices, weights = indices.clamp(min=0), kept if weights is None else kept * weights.reshape(indices.shape)
    rows = functional.embedding(indices, dequantize_weight(_table(table, bits)))
    if weights is not None:
        rows = rows * weights.reshape(indices.shape).unsqueeze(-1)
    if indices.dim() == 2:
        sums = rows.sum(1)
        return sums[:-1] if include_last_offset else sums
    assert offsets is not None
    bounds = offsets.long()
    if not include_last_offset:
        bounds = torch.cat([bounds, bounds.new_full((1,), indices.shape[0])])
    return _ops.segment_sum(rows, bounds[:-1], bounds[1:])
