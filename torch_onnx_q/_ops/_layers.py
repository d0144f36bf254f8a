"""These primitives are layers on integer codes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._ops._affine import dequantize_blocks, quantize_blocks, quantize_dynamic, swap_nibbles, unpack
from torch_onnx_q._ops._elements import FOUR_BIT_TABLES
from torch_onnx_q._ops._library import empty, primitive


def _centred(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    return codes.double() if zero_point is None else codes.double() - zero_point.double()


@primitive(lambda codes, scale, zero_point, weight, *_: empty((*codes.shape[:-1], weight.shape[1])))
def integer_matmul(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Multiply codes `[..., K]` with qparams per tensor or per row by a weight `[K, N]` with qparams per column."""
    sums = _centred(codes, zero_point) @ _centred(weight, weight_zero_point)
    y = sums.float().double() * (scale.float() * weight_scale).double()
    return (y if bias is None else y + bias).float()


@primitive(lambda x, weight, *_: empty((*x.shape[:-1], weight.shape[0])))
def dynamic_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None, bias: Tensor | None, levels: int
) -> Tensor:
    """Compute `quantized::linear_dynamic` on a plain `[N, K]` weight."""
    return integer_matmul(*quantize_dynamic(x, levels, False), weight.T, scale, zero_point, bias)


@primitive(lambda x, columns, weight, scale, zero_point, axis: empty((*x.shape[:-1], weight.shape[1 - axis])))
def sparse_linear(
    x: Tensor, columns: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int
) -> Tensor:
    """Multiply in float the few inputs where `columns` is not zero. They run along `axis` of the weight's codes."""
    chosen = columns.nonzero().flatten()
    codes = weight.index_select(axis, chosen).movedim(axis, 0)
    return x.index_select(-1, chosen) @ (_centred(codes, zero_point).float() * scale)


def _conv_shape(codes: Tensor, scale: Tensor, zero_point: Tensor, weight: Tensor, *rest: object) -> Tensor:
    *_, stride, padding, dilation, groups = rest
    y = torch.ops.aten.convolution(
        empty(codes.shape), empty(weight.shape), None, stride, padding, dilation, False, [0], groups
    )
    return empty(y.shape, torch.uint8)


@primitive(_conv_shape)
def requantizing_conv(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolve, and quantize the output with the input's run-time scale and zero point."""
    shape = [-1] + [1] * (weight.dim() - 1)
    zeros = None if weight_zero_point is None else weight_zero_point.reshape(shape)
    kernel = dequantize_blocks(weight, weight_scale.reshape(shape), zeros, None)
    x = dequantize_blocks(codes, scale, zero_point, None)
    y = torch.ops.aten.convolution(x, kernel, bias, stride, padding, dilation, False, [0], groups)
    return quantize_blocks(y, scale, zero_point, 0, 255, torch.uint8)


@primitive(lambda rows, starts, ends: empty((starts.shape[0], rows.shape[1])))
def segment_sum(rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the sum of `rows[start:end]` for each pair."""
    totals = functional.pad(rows.double().cumsum(0), (0, 0, 1, 0))
    return (totals[ends] - totals[starts]).float()


def _block_values(packed: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    codes = unpack(packed, bits, packed.shape[-1] * 8 // bits, torch.uint8)
    if zero_point is None:
        zero_point = torch.full_like(scale, 2 ** (bits - 1))
    elif zero_point.dtype == torch.uint8:
        zero_point = unpack(zero_point, bits, scale.shape[-1], torch.uint8)
    return dequantize_blocks(codes, scale, zero_point, None)


@primitive(lambda x, packed, *_: empty((*x.shape[:-1], packed.shape[0]), x.dtype))
def block_matmul(
    x: Tensor, packed: Tensor, scale: Tensor, zero_point: Tensor | None, bias: Tensor | None, bits: int, exact: bool
) -> Tensor:
    """Apply a linear layer whose weight stays packed in memory. Zero points are packed too, or float."""
    return functional.linear(x, _block_values(packed.flatten(1), scale, zero_point, bits).to(x.dtype), bias)


@primitive(lambda x, packed, scale, table, block, outputs: empty((*x.shape[:-1], outputs), x.dtype))
def table_matmul(x: Tensor, packed: Tensor, scale: Tensor, table: str, block: int, outputs: int) -> Tensor:
    """Apply a linear layer on the flat layout of bitsandbytes, with one of `FOUR_BIT_TABLES`."""
    count = outputs * x.shape[-1]
    codes = unpack(swap_nibbles(packed), 4, count, torch.uint8)
    values = FOUR_BIT_TABLES[table][codes.long()] * scale.repeat_interleave(block)[:count]
    return functional.linear(x, values.reshape(outputs, -1).to(x.dtype))


def _gathered_rows(dtype: torch.dtype) -> Callable[..., Tensor]:
    return lambda packed, indices, scale, zero_point, bits: empty(
        (*indices.shape, packed.shape[1:].numel() * 8 // bits), dtype
    )


@primitive(_gathered_rows(torch.float32))
def block_gather(packed: Tensor, indices: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """Look up an embedding that has the storage of `block_matmul`."""
    return functional.embedding(indices, _block_values(packed.flatten(1), scale, zero_point, bits))


@primitive(_gathered_rows(torch.float16))
def block_gather_half(packed: Tensor, indices: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int) -> Tensor:
    """Return the result of `block_gather` in float16."""
    return block_gather(packed, indices, scale, zero_point, bits).half()


@primitive(lambda query, key, value, *_: empty((*query.shape[:-1], value.shape[-1])))
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Apply scaled dot-product attention to `[batch, heads, length, width]`. Heads may share a key and value."""
    attend = functional.scaled_dot_product_attention
    return attend(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True).contiguous()


@primitive(lambda query, key, value, *_: empty((*query.shape[:-1], value.shape[-1])))
def fused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, heads: int, scale: float) -> Tensor:
    """Apply attention to `[batch, length, heads * width]` tensors, with an additive mask."""
    split = [tensor.unflatten(-1, (heads, -1)).transpose(1, 2) for tensor in (query, key, value)]
    y = functional.scaled_dot_product_attention(split[0], split[1], split[2], bias, scale=scale)
    return y.transpose(1, 2).flatten(2).contiguous()
