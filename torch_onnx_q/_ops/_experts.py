"""These primitives route tokens through a mixture of experts. `choices` and `shares` are `[tokens, experts each]`."""

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._ops._affine import unpack
from torch_onnx_q._ops._library import empty, primitive


def _any_count() -> torch.SymInt:
    return torch.library.get_ctx().new_dynamic_size()


@primitive(lambda x, *_: empty((_any_count(), x.shape[1]), x.dtype))
def expert_input(x: Tensor, choices: Tensor, number: Tensor) -> Tensor:
    """Return the rows of the tokens that chose an expert."""
    return x[(choices == number).nonzero()[:, 0]]


@primitive(lambda total, *_: empty(total.shape, total.dtype))
def add_expert(total: Tensor, result: Tensor, choices: Tensor, shares: Tensor, number: Tensor) -> Tensor:
    """Add an expert's result, times its share, to the rows of the tokens that chose it."""
    rows, slots = (choices == number).nonzero().unbind(1)
    return total.index_add(0, rows, (result * shares[rows, slots, None]).to(total.dtype)).contiguous()


@primitive(lambda choices: empty((_any_count(),), choices.dtype))
def chosen_experts(choices: Tensor) -> Tensor:
    return choices.unique()


@primitive(lambda x, *_: empty(x.shape, x.dtype))
def gated_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    up: Tensor,
    up_scale: Tensor,
    up_zero_point: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
    down_scale: Tensor,
    down_zero_point: Tensor | None,
    down_bias: Tensor | None,
    bits: int,
    alpha: float,
    beta: float,
    limit: float | None,
    exact: bool,
) -> Tensor:
    """Run a whole mixture of SwiGLU experts. Each weight is a stack in the layout of `block_matmul`, with flat rows.

    The rows of `up` alternate between the gate and the value.
    """

    def layer(
        x: Tensor, expert: int, codes: Tensor, scale: Tensor, zeros: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        values = unpack(codes[expert], bits, x.shape[1], torch.uint8).float().unflatten(1, (scale.shape[2], -1))
        middle = (
            2 ** (bits - 1) if zeros is None else unpack(zeros[expert], bits, scale.shape[2], torch.uint8)[..., None]
        )
        weight = ((values - middle) * scale[expert, ..., None].float()).flatten(1)
        return functional.linear(x, weight, None if bias is None else bias[expert].float())

    total = torch.zeros(x.shape)
    for number in choices.unique():
        hidden = layer(expert_input(x, choices, number).float(), int(number), up, up_scale, up_zero_point, up_bias)
        hidden = swiglu(hidden[:, ::2], hidden[:, 1::2], alpha, beta, limit)
        result = layer(hidden, int(number), down, down_scale, down_zero_point, down_bias)
        total = add_expert(total, result, choices, shares, number)
    return total.to(x.dtype)


def swiglu(gate: Tensor, value: Tensor, alpha: float, beta: float, limit: float | None) -> Tensor:
    if limit is not None:
        gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (value + beta)
