"""These primitives are the parts of a transformer that a runtime has fused kernels for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._ops._library import empty, primitive

# The messages of a decoder's checks that fused attention does without.
GAP_IN_A_WINDOW = "this model's sliding window counts padding between tokens, so pad on the left"
MASK_OF_ANOTHER_WIDTH = "the attention mask must be as long as the past and the new tokens together"


def _like(x: Tensor) -> Tensor:
    return empty(x.shape, x.dtype)


@primitive(lambda x, *_: _like(x))
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalize over the last axis, in float32."""
    return functional.rms_norm(x.float(), x.shape[-1:], gain.float(), eps).to(x.dtype).contiguous()


@primitive(lambda x, *_: (_like(x), _like(x)))
def add_and_rms_norm(x: Tensor, skip: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm of the sum, and the sum."""
    total = (x + skip).contiguous()
    return rms_norm(total, gain, eps), total


@primitive(lambda x, *_: _like(x))
def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first pairs of each head in `[batch, heads, length, width]` by `[batch or 1, 1, length, pairs]`.

    A pair is two neighbours, or else one column from each half of those that turn.
    """
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1).contiguous()


@primitive(lambda x, widths: [empty((*x.shape[:-1], width), x.dtype) for width in widths])
def split_columns(x: Tensor, widths: Sequence[int]) -> list[Tensor]:
    return [part.clone(memory_format=torch.contiguous_format) for part in x.split(list(widths), -1)]


@primitive(lambda mask, *_: _like(mask))
def align_mask(mask: Tensor, tokens: Tensor, past: Tensor) -> Tensor:
    """Move the columns that a mask of fixed width does not use yet to its front, so that the new tokens are last."""
    width, length = mask.shape[1], tokens.shape[1]
    used = max(int((mask.amax(0) * torch.arange(1, width + 1)).max()), length)
    return mask.roll(0 if width == past.shape[2] + length else width - used, 1)


def _padding_shapes(tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    return (
        _like(tokens),
        _like(mask),
        empty(tokens.shape, torch.int64),
        empty(mask.shape[:1], torch.int32),
        empty((), torch.int32),
    )


@primitive(_padding_shapes)
def move_padding_last(tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Move the padding among the new tokens to their end. Their mask follows that of the past.

    Return the tokens, the mask, where each token came from, and `ends` and `total` for `cached_attention`.
    """
    length, total = tokens.shape[1], mask.shape[1]
    past, new = mask.split([total - length, length], 1)
    new, order = new.contiguous().sort(dim=1, descending=True, stable=True)
    ends = past.sum(1) + length - 1
    return tokens.gather(1, order), torch.cat([past, new], 1), order, ends.int(), torch.tensor(total, dtype=torch.int32)


def _attention_shapes(query: Tensor, key: object, value: object, past: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (batch, groups, earlier, width), (*_, heads, _, _, _) = past.shape, rest
    present = (batch, groups, earlier + query.shape[1], width)
    return empty((*query.shape[:2], heads * width), query.dtype), empty(present, past.dtype), empty(present, past.dtype)


@primitive(_attention_shapes)
def cached_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    ends: Tensor,
    total: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    heads: int,
    scale: float,
    window: int | None,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply causal attention to `[batch, length, heads * width]`. Also return the cache with the new entries in it.

    Without `key` and `value`, they follow in `query`. Each row's new tokens take the positions up to its entry in
    `ends`. `cos` and `sin` have a row for each position.
    """
    operands = query, key, value, past_key, past_value, ends, total, cos, sin
    return general_cached_attention(*operands, heads, scale, window, interleaved, None, 0, None)


@primitive(lambda *arguments: _attention_shapes(*arguments[:-3]))
def general_cached_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    ends: Tensor,
    total: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    heads: int,
    scale: float,
    window: int | None,
    interleaved: bool,
    sinks: Tensor | None,
    soft_cap: float,
    counts: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `cached_attention` with one more score for each head, and with a soft cap on the scores unless that is 0.

    With `counts`, of each row's new tokens without padding, the file's cache keeps only the window. This keeps all.
    """
    length, (_, groups, _, width) = query.shape[1], past_key.shape
    joined = torch.cat([part for part in (query, key, value) if part is not None], -1)
    query, key, value = joined.unflatten(-1, (-1, width)).transpose(1, 2).split([heads, groups, groups], 1)
    positions = (ends.long()[:, None] + torch.arange(1 - length, 1))[:, None]
    if cos is not None and sin is not None:
        query, key = (rotate(part, cos[positions], sin[positions], interleaved) for part in (query, key))
    keys, values = (
        functional.pad(past, (0, 0, 0, length)).scatter(2, positions[..., None].expand_as(new), new)
        for past, new in ((past_key, key), (past_value, value))
    )
    ages = positions[..., None] - torch.arange(keys.shape[2])
    visible = (ages >= 0) & (ages < (window or keys.shape[2]))
    scores = query @ keys.repeat_interleave(heads // groups, 1).mT * scale
    scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    y = scores.softmax(-1)[..., : keys.shape[2]] @ values.repeat_interleave(heads // groups, 1)
    return y.transpose(1, 2).flatten(2).contiguous(), keys, values
