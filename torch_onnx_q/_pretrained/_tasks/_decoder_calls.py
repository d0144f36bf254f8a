"""A `Caller` calls a decoder on its new tokens, with their positions and the cache."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_onnx_q._pretrained._tasks._decoder_state import has_attention
from torch_onnx_q._pretrained._tasks._examples import takes


def cache_name(model: PreTrainedModel) -> str:
    """Return the cache's name among the model's arguments and outputs. Releases of transformers differ."""
    return "cache" if takes(model, "cache") else "past_key_values"


def generating_part(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model, or its language model if that has a head of its own, as BLIP-2's has."""
    part = getattr(model, "language_model", None)
    return (
        part
        if isinstance(part, PreTrainedModel) and part.can_generate() and not takes(model, cache_name(part))
        else model
    )


def positions_of(mask: Tensor, length: int) -> Tensor:
    """Return the positions of the last tokens, with padding left out of the count."""
    return (mask.cumsum(1) - 1).clamp(min=0).narrow(1, mask.shape[1] - length, length)


@dataclasses.dataclass(frozen=True)
class Caller:
    first_position: int | None = None  # Without one, the model counts the positions itself.

    def call(
        self, model: PreTrainedModel, new: Sequence[Tensor], mask: Tensor, cache: object
    ) -> CausalLMOutputWithPast:
        """Call the model. `new` has the file's inputs that describe the new tokens."""
        return self._call_with(model, {"input_ids": new[0]}, new[0].shape[1], mask, cache)

    def _call_with(
        self, model: PreTrainedModel, arguments: dict[str, Tensor], length: int, mask: Tensor, cache: object
    ) -> CausalLMOutputWithPast:
        if self.first_position is not None and "position_ids" not in arguments:
            positions = positions_of(mask, length)
            arguments["position_ids"] = positions + self.first_position if self.first_position else positions
        if not has_attention(model):  # It takes the mask of the new tokens alone.
            mask = mask.narrow(1, mask.shape[1] - length, length)
        return model(**arguments, attention_mask=mask, use_cache=True, return_dict=True, **{cache_name(model): cache})


class Generating(nn.Module):
    """This wrapper calls the model's own `generate` greedily, with these settings alone, and returns the logits."""

    def __init__(self, model: nn.Module, names: Sequence[str], count: int, **settings: object) -> None:
        super().__init__()
        self.model, self.names = cast(PreTrainedModel, model), names
        self.settings = {"max_new_tokens": count, **settings}

    def forward(self, *inputs: Tensor) -> Tensor:
        generating_part(self.model).generation_config = self.model.generation_config = GenerationConfig(
            output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(self.model.generate(**dict(zip(self.names, inputs)), **self.settings).logits, 1)
