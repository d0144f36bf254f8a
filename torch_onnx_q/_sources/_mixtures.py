"""These functions compute transformers' mixtures of experts in a way that can be traced."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._tensor_tools._kinds import is_from

LAYER_NAMES = "layer_names"  # The attribute that orders an expert's layers. Loaders reorder a module's children.
_JOINED = ("w1", "v1", "w2")


def are_experts(module: nn.Module) -> bool:
    """Tell whether the module follows transformers' interface for experts, whose implementations all agree."""
    is_known = all(hasattr(module, name) for name in ("is_concatenated", "is_transposed", "has_gate", "has_bias"))
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    has_weights = "down_proj" in _upstream.own_parameters(module) or are_unstacked(module)
    return is_known and home.startswith("transformers.") and has_weights


def are_joined(module: nn.Module) -> bool:
    """Tell whether the experts' weights lie one below the other in three matrices, as DBRX's do."""
    return is_from(type(module), "transformers") and all(hasattr(getattr(module, "mlp", None), x) for x in _JOINED)


def are_unstacked(experts: nn.Module) -> bool:
    """Tell whether each expert is a child with its own layers, as quantized ones are."""
    return LAYER_NAMES in vars(experts)


def _from_stack(experts: Any, name: str, index: int, x: Tensor) -> Tensor:
    weight = getattr(experts, name)[index]
    bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
    return functional.linear(x, weight.t() if experts.is_transposed else weight, bias)


def _expert(experts: Any, index: int, x: Tensor) -> Tensor:
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    if not are_unstacked(experts):
        hidden = _from_stack(experts, "gate_up_proj" if experts.has_gate else "up_proj", index, x)
        return _from_stack(experts, "down_proj", index, activation(hidden))
    *first, last = (experts.get_submodule(f"{index}.{name}") for name in vars(experts)[LAYER_NAMES])
    parts = [layer(x) for layer in first]
    return last(activation(parts[0] if len(parts) == 1 else torch.cat(parts, -1)))


def _normed_expert(experts: Any, index: int, x: Tensor, number: Tensor) -> Tensor:
    result = _expert(experts, index, x)
    if getattr(experts, "has_post_expert_norm", False):
        return experts._apply_post_expert_norm(result, number.expand(x.shape[0]))
    return result


def mixture(experts: Any, choices: Tensor, shares: Tensor, x: Tensor) -> Tensor:
    """Run each expert on the tokens that chose it. In a trace that may be none."""
    if not are_joined(experts):
        count = sum(map(str.isdigit, _upstream.own_modules(experts))) or experts.down_proj.shape[0]
        return _sum_over(functools.partial(_normed_expert, experts), count, choices, shares, x)
    stacks = [getattr(experts.mlp, name).unflatten(0, (experts.num_experts, -1)) for name in _JOINED]

    def expert(index: int, rows: Tensor, _: Tensor) -> Tensor:
        return experts.mlp(rows, *(stack[index] for stack in stacks))

    return _sum_over(expert, experts.num_experts, choices, shares, x.flatten(0, -2)).view_as(x)


def _sum_over(
    expert: Callable[[int, Tensor, Tensor], Tensor], count: int, choices: Tensor, shares: Tensor, x: Tensor
) -> Tensor:
    total = torch.zeros_like(x)
    for index in range(count):
        number = torch.scalar_tensor(index, dtype=choices.dtype, device=choices.device)
        rows = _ops.expert_input(x, choices, number)
        if isinstance(rows.shape[0], int) and not rows.shape[0]:  # Some libraries' kernels fail on no rows.
            continue
        total = _ops.add_expert(total, expert(index, rows, number), choices, shares, number)
    return total
