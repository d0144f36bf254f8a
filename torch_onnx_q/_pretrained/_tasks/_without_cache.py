"""A decoder that keeps nothing between tokens gets a file that keeps the tokens, and runs the whole text each time."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._arguments._graph_spec import PRESENT, Feeds, GraphSpec, LayerState, Stage, Tokens, names_of
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._tasks._decoder import Decoder, reads_text_alone
from torch_onnx_q._pretrained._tasks._decoder_state import unknown_state
from torch_onnx_q._pretrained._tasks._examples import outputs_of, random_tokens, takes
from torch_onnx_q._pretrained._tasks._task import Generation, Trial

_FOR_SOME_LENGTHS_ONLY = ("reformer", "rwkv")  # Their code branches on the length of the text, or loops over it.
_LONGEST_TRIAL = 32  # Each token costs a run of all those before it.
_PADDING = "this model takes no padding, so run texts of different lengths apart"
_SLOW = "This model has no cache that a file can use, so each call runs the whole text. It gives the last logits only."


class _WholeText(nn.Module):
    """This wrapper asks for the next token as `generate` does, which for some models adds one to fill in."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        _upstream.assume(earlier.shape[0] == input_ids.shape[0])
        text = torch.cat([earlier, _ops.stop_if(input_ids, (attention_mask == 0).any(), _PADDING)], 1)
        inputs = self.model.prepare_inputs_for_generation(text, use_cache=False)
        return self.model(**inputs, return_dict=True).logits[:, -1:], text


class WithoutCache(Decoder):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return reads_text_alone(model)

    def graphs(self) -> list[GraphSpec]:
        if self.capabilities.runs_in_a_browser or self.model.config.model_type in _FOR_SOME_LENGTHS_ONLY:
            raise unknown_state(self.model)
        if self.all_logits:
            raise UnusableCheckpoint(f"{type(self.model).__name__} predicts one token at a time. Leave out all_logits.")
        state, samples = self._state(2, 4), [self._feeds(3, 5, 0), self._feeds(1, 1, 4)]
        outputs = ["logits", *names_of(state, PRESENT)]
        return [GraphSpec(Stage.DECODER, _WholeText(self.model), self._unpadded(2, 3, 4), outputs, state, samples)]

    def _state(self, batch: int, past: int) -> list[LayerState]:
        return [Tokens("own", [random_tokens(self.model, batch, past).flip(0)])]

    def continuing(self, reference: nn.Module, prompt: Feeds, tokens: Tensor, is_real_text: bool) -> Trial:
        return super().continuing(reference, prompt, tokens[:, :_LONGEST_TRIAL], is_real_text)

    def last_logits(self, model: nn.Module, text: Feeds, count: int) -> Tensor:
        tokens, module = text["input_ids"], _WholeText(cast(PreTrainedModel, model))
        starts = (tokens[:, : end + 1] for end in range(tokens.shape[1])[-count:])
        calls = ({"input_ids": x, "attention_mask": torch.ones_like(x), "earlier": x[:, :0]} for x in starts)
        return torch.cat([outputs_of(module, call)[0] for call in calls], 1)

    def notes(self, has_fused_cache: bool) -> list[str]:
        return [f"The file stops with an error where it would be wrong: {_PADDING}.", _SLOW]

    def generation(self) -> Generation:
        # XLNet's memory only approximates a run of the whole text.
        return self.own_generation(use_cache=False, **({"use_mems": False} if takes(self.model, "use_mems") else {}))
