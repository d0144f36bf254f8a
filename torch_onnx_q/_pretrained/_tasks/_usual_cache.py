"""This module runs a decoder to tell whether transformers' usual cache holds all that it keeps between tokens."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._model_state._streams import agree
from torch_onnx_q._pretrained._tasks._decoder_calls import Caller, cache_name
from torch_onnx_q._pretrained._tasks._decoder_state import Slot, cache_with, set_length, slots_of
from torch_onnx_q._pretrained._tasks._examples import outputs_of, random_tokens
from torch_onnx_q._tensor_tools._kinds import is_from
from torch_onnx_q._text._log import tolerated

State = dict[Slot, list[Tensor]]


class _Calls(nn.Module):
    """This wrapper runs calls on one cache, which starts with `state` after `past` tokens.

    It returns the last logits, and what the cache then holds. That is nothing if the model does not return it.
    """

    def __init__(self, model: PreTrainedModel, state: State, past: int) -> None:
        super().__init__()
        self.model, self.state, self.past = model, state, past

    def forward(self, *calls: Tensor) -> tuple[Tensor, State]:
        tensors, length = [tensor.clone() for parts in self.state.values() for tensor in parts], self.past
        cache = cache_with(self.model, list(self.state), tensors, length)
        for tokens in calls:
            set_length(cache, length)
            length += tokens.shape[1]
            outputs = Caller().call(self.model, [tokens], torch.ones_like(tokens[:, :1]).repeat(1, length), cache)
        slots = slots_of(self.model, cache) if cache_name(self.model) in outputs else ()
        return outputs.logits, {slot: slot.read(cache) for slot in slots}


def fits_the_usual_cache(model: PreTrainedModel) -> bool:
    if model.config.model_type == "prophetnet":  # Its code for that cache takes no prompt.
        return False
    prompt, token = random_tokens(model, 1, 3).split([2, 1], 1)
    with tolerated("the model does not take the usual cache", UnusableCheckpoint):
        _, state = outputs_of(_Calls(model, {}, 0), {"input_ids": prompt})
        if not state or is_from(
            type(model), "transformers"
        ):  # The sweep checks its types, and a run can take a minute.
            return bool(state)
        kept, _ = outputs_of(_Calls(model, {}, 0), {"input_ids": prompt, "next input_ids": token})
        restored, _ = outputs_of(_Calls(model, state, prompt.shape[1]), {"input_ids": token})
        return agree([restored], [kept])
    return False
