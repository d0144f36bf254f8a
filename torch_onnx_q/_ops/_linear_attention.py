"""This primitive is the recurrence of linear attention, the gated delta rule and Mamba's selective scan."""

import torch
from torch import Tensor

from torch_onnx_q._ops._library import empty, primitive


@primitive(lambda query, key, value, state, *_: (empty(value.shape), empty(state.shape)))
def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: Tensor, rate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Run a state `[batch, heads, key width, value width]` over `[batch, length, heads, width]`, in float32.

    Each step multiplies it by `exp(decay)`, which has the key's width or 1, and adds `key` times `value`. With a
    `rate`, of width 1, it adds that share of what the state does not yet give for the key. Return what the state gives
    for each query, and the last state. Neighbouring heads may share a query and a key.
    """
    query, key = (part.repeat_interleave(value.shape[2] // part.shape[2], 2) for part in (query, key))
    results = []
    for step in range(value.shape[1]):
        state, keys, new = state * decay[:, step, :, :, None].exp(), key[:, step, :, :, None], value[:, step]
        if rate is not None:
            new = (new - (state * keys).sum(2)) * rate[:, step]
        state = state + keys * new[:, :, None]
        results.append((state * query[:, step, :, :, None]).sum(2))
    return torch.stack(results, 1).contiguous(), state.contiguous()
