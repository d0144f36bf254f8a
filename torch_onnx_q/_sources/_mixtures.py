"""These functions compute transformers' mixtures of experts in a way that can be traced."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _ops, _upstream

LAYER_NAMES = "layer_names"  # The attribute that orders an expert's layers. Loaders reorder a module's children.


def are_experts(module: nn.Module) -> bool:
    """Tell whether the module follows transformers' interface for experts, whose implementations all agree."""
    is_known = all(hasattr(module, name) for name in ("is_concatenated", "is_transposed", "has_gate", "has_bias"))
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    has_weights = "down_proj" in _upstream.own_parameters(module) or are_unstacked(module)
    return is_known and home.startswith("transformers.") and has_weights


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


def mixture(experts: Any, choices: Tensor, shares: Tensor, x: Tensor) -> Tensor:
    """Run each expert on the tokens that chose it. In a trace that may be none."""
    total = torch.zeros_like(x)
    count = sum(map(str.isdigit, _upstream.own_modules(experts))) or experts.down_proj.shape[0]
    for index in range(count):
        number = torch.scalar_tensor(index, dtype=choices.dtype, device=choices.device)
        rows = _ops.expert_input(x, choices, number)
        if isinstance(rows.shape[0], int) and not rows.shape[0]:  # Some libraries' kernels fail on no rows.
            continue
        result = _expert(experts, index, rows)
        if getattr(experts, "has_post_expert_norm", False):
            result = experts._apply_post_expert_norm(result, number.expand(rows.shape[0]))
        total = _ops.add_expert(total, result, choices, shares, number)
    return total
