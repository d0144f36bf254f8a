"""A decoder whose own code loops over the tokens gets a file that does: a Loop around its step for one token.

Its state may be any tensors, in a cache of its own or in attributes of its layers. Two real steps show which.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._graph_spec import (
    PRESENT,
    GraphSpec,
    Growing,
    LayerState,
    Recurrent,
    Stage,
    examples_of,
    names_of,
)
from torch_onnx_q._pretrained._tasks._decoder import Decoder, context_length_of, last_tokens
from torch_onnx_q._pretrained._tasks._decoder_calls import cache_name, positions_of
from torch_onnx_q._pretrained._tasks._decoder_state import empty_cache, set_length, unknown_state
from torch_onnx_q._pretrained._tasks._examples import outputs_of, random_floats, random_tokens, takes
from torch_onnx_q._pretrained._tasks._limits import Limits, limits_of
from torch_onnx_q._pretrained._tasks._task import Generation
from torch_onnx_q._recording._loops import scan
from torch_onnx_q._tensor_tools._kinds import is_from
from torch_onnx_q._tensor_tools._nesting import map_leaves

_WITH_THEIR_OWN_CACHE = ("minimax", "xlstm")  # Their first step makes it.
# No short probe can admit a type: the loop freezes any count of tokens that a model keeps outside its tensors.
_TYPES = (*_WITH_THEIR_OWN_CACHE, "recurrent_gemma", "zamba")
_SLOW = "The file loops over a prompt's tokens, as this model's own code does, so each takes as long as a later token."


@dataclasses.dataclass(frozen=True)
class _Memory:
    """A `_Memory` is all that a model keeps between two tokens."""

    cache: object
    attributes: dict[tuple[str, str], Tensor]  # By the layer's path and the attribute's name.


def _with_state(memory: _Memory, change: Callable[[Tensor], Tensor]) -> _Memory:
    """Copy a memory, and change each state. A tensor with fewer than two axes only counts the tokens."""

    def copied(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return change(leaf) if leaf.dim() > 1 else leaf.clone()
        if not is_from(type(leaf), "transformers") or isinstance(leaf, PreTrainedConfig):
            return leaf
        twin = copy.copy(leaf)
        vars(twin).update(map_leaves(copied, vars(leaf)))
        return twin

    return _Memory(*map_leaves(copied, (memory.cache, memory.attributes)))


def _state_in(memory: _Memory) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    _with_state(memory, note)
    return found


def _step(model: PreTrainedModel, token: Tensor, mask: Tensor, memory: _Memory) -> tuple[Tensor, _Memory]:
    """Run one token. The layers' attributes are as before afterwards."""
    layers, name = dict(model.named_modules()), cache_name(model)
    before = {path: dict(vars(layer)) for path, layer in layers.items()}
    for (path, attribute), tensor in memory.attributes.items():
        vars(layers[path])[attribute] = tensor
    if isinstance(memory.cache, DynamicCache):
        set_length(memory.cache, mask.shape[1] - 1)
    positions = {"position_ids": positions_of(mask, 1)} if takes(model, "position_ids") else {}
    outputs = model(token, attention_mask=mask, use_cache=True, return_dict=True, **positions, **{name: memory.cache})
    attributes = {
        (path, attribute): value
        for path, layer in layers.items()
        for attribute, value in vars(layer).items()
        if isinstance(value, Tensor) and value is not before[path].get(attribute)
    }
    for path, attribute in attributes:
        vars(layers[path])[attribute] = before[path].get(attribute)
    return outputs.logits[:, -1], _Memory(outputs.get(name, memory.cache), attributes)


class _FirstSteps(nn.Module):
    """This wrapper returns the model's memory after each token."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> list[_Memory]:
        cache = None if self.model.config.model_type in _WITH_THEIR_OWN_CACHE else empty_cache(self.model, ())
        memories = [_Memory(cache, {})]
        for count in range(1, tokens.shape[1] + 1):
            memory = _with_state(memories[-1], Tensor.clone)
            memories.append(
                _step(self.model, tokens[:, count - 1 : count], torch.ones_like(tokens[:, :count]), memory)[1]
            )
        return memories[1:]


class _InALoop(nn.Module):
    """This wrapper takes and returns the state as plain tensors. It passes over padding unchanged."""

    def __init__(
        self, model: PreTrainedModel, like: _Memory, grows: Sequence[bool], all_logits: bool, limits: Limits
    ) -> None:
        super().__init__()
        self.model, self.all_logits, self.limits, self.grows = model, all_logits, limits, tuple(grows)
        self.memory_with = lambda tensors: _with_state(like, lambda _: next(tensors).clone())

    def forward(self, input_ids: Tensor, attention_mask: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        length, width = input_ids.shape[1], attention_mask.shape[1]
        past = list(itertools.compress(state, self.grows))
        for tensor in (attention_mask, *state):
            _upstream.assume(tensor.shape[0] == input_ids.shape[0])
        for tensor in past:
            _upstream.assume(tensor.shape[2] + length == width)
        input_ids = self.limits.checked(input_ids, attention_mask, past)
        # Keys and values move through a buffer of their last length. So each step has the same shapes.
        buffers = [functional.pad(x, (0, 0, length, 0)) if grows else x for x, grows in zip(state, self.grows)]
        whole, columns = functional.pad(attention_mask, (length, 0)), torch.arange(width, device=input_ids.device)

        def step(number: Tensor, before: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
            mask = functional.pad(whole.index_select(1, columns + number), (0, 1), value=1)
            is_token = whole.index_select(1, number[None] + width) != 0
            logits, memory = _step(
                self.model, input_ids.index_select(1, number[None]), mask, self.memory_with(iter(before))
            )
            return logits, [
                new[:, :, 1:]
                if grows
                else torch.where(is_token.view(-1, *[1] * (old.dim() - 1)), new.to(old.dtype), old)
                for old, new, grows in zip(before, _state_in(memory), self.grows, strict=True)
            ]

        logits, following = scan(step, length, buffers)
        logits, new = logits.transpose(0, 1), attention_mask.narrow(1, width - length, length)
        return logits if self.all_logits else last_tokens(logits, new), *following


class TokenByToken(Decoder):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return model.config.model_type in _TYPES

    def graphs(self) -> list[GraphSpec]:
        model, longest = self.model, context_length_of(self.model.config)
        if self.capabilities.runs_in_a_browser:
            raise unknown_state(model)
        first, self._memory = outputs_of(_FirstSteps(model), {"input_ids": random_tokens(model, 3, 2)})
        self._grows = [a.shape != b.shape for a, b in zip(_state_in(first), _state_in(self._memory), strict=True)]
        limits = limits_of(model, self._probe, longest)
        self._limits = dataclasses.replace(limits, checks_width=self.capabilities.stops_on_checks)
        all_logits = self.all_logits or not self.capabilities.gives_last_logits
        module = _InALoop(model, self._memory, self._grows, all_logits, self._limits)
        state, samples = self._state(2, 4), [self._feeds(3, 5, 0)]
        return [
            GraphSpec(
                Stage.DECODER, module, self._unpadded(2, 3, 4), ["logits", *names_of(state, PRESENT)], state, samples
            )
        ]

    def _probe(self, tokens: Tensor, mask: Tensor) -> list[Tensor]:
        feeds = examples_of(self.inputs_for(tokens, mask)) | self.state_for(len(tokens), 0)
        return [outputs_of(_InALoop(self.model, self._memory, self._grows, False, Limits()), feeds)[0]]

    def _state(self, batch: int, past: int) -> list[LayerState]:
        state: list[LayerState] = []
        for number, (like, grows) in enumerate(zip(_state_in(self._memory), self._grows)):
            shape = [past if grows and axis == 2 else size for axis, size in enumerate(like.shape)]
            example = random_floats(like, batch, *shape[1:], seed=number).abs() * bool(past)
            state.append((Growing if grows else Recurrent)(f"own.{number}", [example]))
        return state

    def notes(self, has_fused_cache: bool) -> list[str]:
        return [*super().notes(has_fused_cache), _SLOW]

    def generation(self) -> Generation:
        return self.own_generation(use_cache=True)
