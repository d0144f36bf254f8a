"""These functions spell out an archive's fused transformer kernels, which have no translation."""

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # The `mask_type` of a `[batch, length]` mask.


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor]:
    projections = zip((query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2) for parts in projections)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), output_weight, output_bias)
    return y, weights.mean(1) if average else weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    expansion: Tensor,
    expansion_bias: Tensor,
    contraction: Tensor,
    contraction_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    attention = weight, bias, output_weight, output_bias

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *attention, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, expansion, expansion_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), contraction, contraction_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], gain, shift, eps)
    return x
