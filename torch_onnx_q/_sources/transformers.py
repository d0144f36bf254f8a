"""This source replaces transformers' mixtures of experts, which loop over values or copy a weight for each token."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _upstream
from torch_onnx_q._calls._position import MODULE_CALL
from torch_onnx_q._recording._trace import current
from torch_onnx_q._sources._modules import between_labels
from torch_onnx_q._sources._source import Source
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run


def _are_experts(module: nn.Module) -> bool:
    """Tell whether the module follows transformers' interface for experts, whose implementations all agree."""
    is_known = all(hasattr(module, name) for name in ("is_concatenated", "is_transposed", "has_gate", "has_bias"))
    home = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return is_known and home.startswith("transformers.") and "down_proj" in _upstream.own_parameters(module)


def _project(experts: Any, name: str, index: int, x: Tensor) -> Tensor:
    weight = getattr(experts, name)[index]
    bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
    return functional.linear(x, weight.t() if experts.is_transposed else weight, bias)


def _mixture(experts: Any, choices: Tensor, shares: Tensor, x: Tensor) -> Tensor:
    """Run each expert on the tokens that chose it, which may be none."""
    total = torch.zeros_like(x)
    for index in range(experts.down_proj.shape[0]):
        is_chosen = choices == index
        rows = is_chosen.any(1).nonzero()[:, 0]
        tokens = x.index_select(0, rows)
        if experts.has_gate:
            hidden = experts._apply_gate(_project(experts, "gate_up_proj", index, tokens))
        else:
            hidden = experts.act_fn(_project(experts, "up_proj", index, tokens))
        share = (shares * is_chosen).sum(1, keepdim=True).index_select(0, rows)
        result = _project(experts, "down_proj", index, hidden)
        if getattr(experts, "has_post_expert_norm", False):
            result = experts._apply_post_expert_norm(result, torch.full_like(rows, index))
        total = total.index_put((rows,), (result * share).to(x.dtype), accumulate=True)
    return total


def _forward(experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    current().position.count_call(MODULE_CALL)
    return between_labels(functools.partial(_mixture, experts, top_k_index, top_k_weights), hidden_states)


class Transformers(Source):
    quantizes = False

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if run.tracing and _are_experts(copy.original):
            vars(copy.twin)["forward"] = functools.partial(_forward, copy.twin)


SOURCE = Transformers()
