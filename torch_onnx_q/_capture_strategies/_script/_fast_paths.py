"""The fused transformer kernels that an archive may call, which have no translation, in plain operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # The `mask_type` of a `[batch, length]` mask.


def multi_head_attention(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> Any:
    weight, bias, output_weight, output_bias, mask, _, average, mask_type = rest
    projections = zip((query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2) for parts in projections)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), output_weight, output_bias)
    return y, weights.mean(1) if average else weights


def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    expansion, contraction, (mask, mask_type) = rest[11:13], rest[13:15], rest[15:]

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *expansion)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *contraction)

    for block, (gain, shift) in zip((attend, feed_forward), norms):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
