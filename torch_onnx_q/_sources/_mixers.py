"""These kernels take the place of those that transformers' hybrid decoders share, which loop over the tokens.

They take any number of tokens after any state, and a state passes over padding unchanged, wherever that stands.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._sources._helper_calls import calls_any, with_helpers

if TYPE_CHECKING:
    from transformers import Cache

TOKENS = "torch_onnx_q_tokens"  # A cache asks for these kernels with this attribute, which holds `NewTokens`.


@dataclasses.dataclass(frozen=True, eq=False)
class NewTokens:
    mask: Tensor  # [batch, length], with 0 for padding.
    is_a_later_step: Tensor  # Whether it is one token after earlier ones.

    def without_padding(self, x: Tensor) -> Tensor:
        return (x.flatten(2) * self.mask[:, :, None].to(x.dtype)).view_as(x)

    def windows(self, kept: int, width: int) -> tuple[Tensor, Tensor]:
        """Find the window that ends with each new token, and the last `kept` tokens. Both pass over padding.

        The results are flat indices into `[batch, kept + length]`, where the new tokens follow the earlier ones.
        """
        (batch, length), earlier = self.mask.shape, torch.arange(kept, device=self.mask.device)
        starts = torch.arange(batch, device=self.mask.device)[:, None] * (kept + length)
        padding_last = (torch.arange(length, device=self.mask.device) - self.mask * length).sort(1).indices
        order, ends = torch.cat([starts + earlier, starts + kept + padding_last], 1), starts + self.mask.cumsum(1)
        seen = (ends - self.mask)[..., None] + torch.arange(kept - width + 1, kept + 1, device=self.mask.device)
        return order.take(seen), order.take(ends[:, -1:] + earlier)


def _tokens_of(cache: "Cache") -> NewTokens:
    return cast(NewTokens, getattr(cache, TOKENS))


def _causal_convolution(
    conv: nn.Conv1d,
    x: Tensor,
    cache: "Cache",
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: object,
) -> Tensor:
    from transformers.activations import ACT2FN

    states = cache.layers[layer_idx].conv_states
    seen, last = _tokens_of(cache).windows(states[state_idx].shape[2], conv.kernel_size[0])
    # ONNX Runtime's Conv has a cost for each channel, which would take a tenth of a token's time.
    rows = torch.cat([states[state_idx].mT, x.mT.to(states[state_idx].dtype)], 1).flatten(0, 1)
    states[state_idx] = functional.embedding(last, rows).mT
    y = (functional.embedding(seen, rows).float() * conv.weight[:, 0].T.float()).sum(2)
    y = (y if conv.bias is None else y + conv.bias).mT.to(conv.weight.dtype)
    return (y if activation is None else ACT2FN[activation](y)).to(x.dtype)


def _attend(
    cache: "Cache", query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: Tensor, rate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Run linear attention over the new tokens, and keep padding from its state."""
    tokens = _tokens_of(cache)
    return _ops.linear_attention(
        query.float(),
        key.float(),
        tokens.without_padding(value.float()) if rate is None else value.float(),
        state.float(),
        tokens.without_padding(decay.float()),
        None if rate is None else tokens.without_padding(rate.float()),
    )


def _delta_rule(
    cache: "Cache",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor]:
    scaled, scale = _of_length if use_qk_l2norm_in_kernel else torch.mul, query.shape[3] ** -0.5
    queries, keys = scaled(query.float(), scale), scaled(key.float(), 1.0)
    y, state = _attend(cache, queries, keys, value, initial_state, g if g.dim() == 4 else g[..., None], beta[..., None])
    return y.to(query.dtype), state


def _of_length(x: Tensor, length: float) -> Tensor:
    """Scale vectors to a length, written as an RMSNorm, which runtimes fuse."""
    width = x.shape[3]
    gain = torch.full((width,), length / math.sqrt(width), device=x.device)
    return x * (x.pow(2).mean(3, keepdim=True) + 1e-6 / width).rsqrt() * gain


def _mamba(
    mixer: nn.Module, x: Tensor, step: Tensor, keys: Tensor, queries: Tensor, gate: Tensor, cache: "Cache", **_: object
) -> Tensor:
    """Make each channel a head. `x`, `step` and `gate` have their channels first."""
    states, bias = cache.layers[mixer.layer_idx].recurrent_states, mixer.get_submodule("dt_proj").bias
    values, step = x.transpose(1, 2).float(), step.transpose(1, 2).float()
    step = functional.softplus(step if bias is None else step + cast(Tensor, bias).float())[..., None]
    decay = -mixer.get_parameter("A_log").float().exp() * step
    y, state = _attend(
        cache, queries[:, :, None], keys[:, :, None], values[..., None] * step, states[0][..., None], decay
    )
    states[0] = state.flatten(2).to(states[0].dtype)
    y = y.flatten(2) + values * mixer.get_parameter("D").float()
    return (y.transpose(1, 2) * functional.silu(gate.float())).to(x.dtype)


def _mamba2(
    mixer: nn.Module, x: Tensor, keys: Tensor, queries: Tensor, step: Tensor, cache: "Cache", **_: object
) -> Tensor:
    states, sizes = cache.layers[mixer.layer_idx].recurrent_states, vars(mixer)
    values = x.float().unflatten(2, (sizes["num_heads"], -1))
    keys, queries = (part.unflatten(2, (sizes["n_groups"], -1)) for part in (keys, queries))
    step = functional.softplus(step + mixer.get_parameter("dt_bias").to(step.dtype)).float()
    if (limits := tuple(sizes["time_step_limit"])) != (0, math.inf):  # transformers leaves them out of a later step.
        step = torch.where(_tokens_of(cache).is_a_later_step, step, step.clamp(*limits))
    decay = -mixer.get_parameter("A_log").float().exp() * step
    y, state = _attend(cache, queries, keys, values * step[..., None], states[0].mT, decay[..., None])
    states[0] = state.mT.to(states[0].dtype)
    return (y + values * mixer.get_parameter("D").float()[:, None]).flatten(2)


_WITH_A_CACHE = {
    "causal_conv1d_forward": _causal_convolution,
    "mamba_scan_forward": _mamba,
    "mamba2_scan_forward": _mamba2,
}
_DELTA_RULES = (
    *("torch_recurrent_gated_delta_rule", "torch_chunk_gated_delta_rule"),
    *("recurrent_kimi_delta_attention", "chunk_kimi_delta_attention"),
)


def is_a_mixer(module: nn.Module) -> bool:
    """Tell whether a module of transformers calls one of those kernels in its own `forward`."""
    return calls_any(module, [*_WITH_A_CACHE, *_DELTA_RULES])


def mix(mixer: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Call a mixer, with our kernels among its globals if its cache asks for them."""
    cache = next((value for value in (*args, *kwargs.values()) if hasattr(value, TOKENS)), None)
    if cache is None:
        return type(mixer).forward(mixer, *args, **kwargs)
    kernels = _WITH_A_CACHE | dict.fromkeys(_DELTA_RULES, functools.partial(_delta_rule, cache))
    return with_helpers(mixer, kernels)(*args, **kwargs)
