"""A causal language model gets one file, for the prompt and for each token after it."""

import contextlib
import dataclasses
import functools
import itertools
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import constrain_range
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._caches import cache_of, tensors_of
from torch_onnx_q._arguments._graph_spec import (
    BATCH,
    LENGTH,
    PAST,
    PRESENT,
    Feeds,
    GraphSpec,
    Input,
    KeyValue,
    LayerState,
    Role,
    Stage,
    names_of,
)
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._tasks._examples import outputs_of, random_floats, random_tokens, takes
from torch_onnx_q._pretrained._tasks._limits import Limits, limits_of
from torch_onnx_q._pretrained._tasks._task import GENERATED_TOKENS, Generation, Graphs, Task
from torch_onnx_q._tensor_tools._measures import to_array

_DEFAULT_CONTEXT = 4096


def cache_name(model: PreTrainedModel) -> str:
    """Return the cache's name among the model's arguments and outputs. Releases of transformers differ."""
    return "cache" if takes(model, "cache") else "past_key_values"


def _positions(mask: Tensor, length: int) -> Tensor:
    """Return the positions of the last tokens, with padding left out of the count."""
    return (mask.cumsum(1) - 1).clamp(min=0).narrow(1, mask.shape[1] - length, length)


def _call(model: PreTrainedModel, tokens: Tensor, mask: Tensor, cache: object) -> CausalLMOutputWithPast:
    more = {"position_ids": _positions(mask, tokens.shape[1])} if takes(model, "position_ids") else {}
    return model(
        input_ids=tokens, attention_mask=mask, use_cache=True, return_dict=True, **{cache_name(model): cache}, **more
    )


class _WithCache(nn.Module):
    """This wrapper takes and returns the cache as plain tensors: key, value, key, value, by layer."""

    def __init__(self, model: PreTrainedModel, all_logits: bool, limits: Limits) -> None:
        super().__init__()
        self.model, self.all_logits, self.limits = model, all_logits, limits

    def forward(self, input_ids: Tensor, attention_mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache, length = cache_of(past), input_ids.shape[1]
        constrain_range(cast(torch.SymInt, length), min=1)  # Or sizes that are 1 for any token would stay dynamic.
        for tensor in past:  # With one symbol for each size, a trace takes half the time.
            _upstream.assume(tensor.shape[0] == input_ids.shape[0])
            _upstream.assume(tensor.shape[2] == past[0].shape[2])
        if past:
            _upstream.assume(past[0].shape[2] + length == attention_mask.shape[1])
        input_ids = self.limits.checked(input_ids, attention_mask, past)
        new = attention_mask.narrow(1, attention_mask.shape[1] - length, length)
        last = new.cumsum(1).argmax(1, keepdim=True)  # Each row's last token that is no padding.
        picked = []

        def pick(states: Tensor) -> Tensor:
            picked.append(True)
            return states.gather(1, last[..., None].expand(-1, -1, states.shape[2]))

        with contextlib.ExitStack() as stack:
            if not self.all_logits and (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, args: (pick(args[0]),)))
            logits = _call(self.model, input_ids, attention_mask, cache).logits
        return logits if self.all_logits or picked else pick(logits), *tensors_of(cache)


class _Greedy(nn.Module):
    """This wrapper decodes greedily as `generate` would, with the model's own cache."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        cache, logits = None, []
        for _ in range(GENERATED_TOKENS):
            outputs = _call(self.model, tokens, mask, cache)
            logits.append(outputs.logits[:, -1:])
            tokens, cache = logits[-1].argmax(-1), outputs[cache_name(self.model)]
            mask = functional.pad(mask, (0, 1), value=1)
        return torch.cat(logits, 1)


class Decoder(Task):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return model.config.get_text_config(decoder=True) is model.config and model.main_input_name == "input_ids"

    def graphs(self) -> list[GraphSpec]:
        model = self.model
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        if not takes(model, cache_name(model)) or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            raise UnusableCheckpoint(
                f"{type(model).__name__} keeps other state than keys and values between tokens. "
                "Write a wrapper that takes and returns that state, and pass it to export()."
            )
        lengths = (getattr(model.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        context_length = next(filter(None, lengths), _DEFAULT_CONTEXT)
        limits = limits_of(model, self._probe, context_length)
        self._limits = dataclasses.replace(limits, checks_width=self.capabilities.stops_on_checks)
        module = _WithCache(model, self.all_logits or not self.capabilities.gives_last_logits, self._limits)
        tokens, mask, *_ = self._feeds(2, 3, 4).values()
        inputs = {
            "input_ids": Input(tokens, {0: BATCH, 1: LENGTH}, Role.TOKENS),
            "attention_mask": Input(mask, {0: BATCH, 1: "total_sequence_length"}, Role.MASK),
        }
        state, samples = self._state(2, 4), [self._feeds(3, 5, 0), self._feeds(1, 3, 4)]  # A prompt, and a further one.
        outputs = ["logits", *names_of(state, PRESENT)]
        return [GraphSpec(Stage.DECODER, module, inputs, outputs, state, samples, context_length)]

    def _probe(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """Run a prompt, which also shows what the cache is like."""
        results = outputs_of(_WithCache(self.model, False, Limits()), {"input_ids": tokens, "attention_mask": mask})
        _, *self._cache = results
        return results

    def _state(self, batch: int, past: int) -> list[LayerState]:
        shapes = ((like, (batch, like.shape[1], past, like.shape[3])) for like in self._cache)
        tensors = [random_floats(like, *shape, seed=seed) for seed, (like, shape) in enumerate(shapes)]
        return [KeyValue(str(layer), pair) for layer, pair in enumerate(zip(tensors[::2], tensors[1::2]))]

    def _feeds(self, batch: int, length: int, past: int) -> Feeds:
        tokens, state = random_tokens(self.model, batch, length), self._state(batch, past)
        cache = zip(names_of(state, PAST), (tensor for each in state for tensor in each.examples))
        return {"input_ids": tokens, "attention_mask": tokens.new_ones(batch, past + length), **dict(cache)}

    def notes(self, has_fused_cache: bool) -> list[str]:
        return self._limits.sentences(has_fused_cache)

    def generation(self) -> Generation:
        switch = self._limits.switch
        prompts = self._feeds(2, switch + 5 if switch is not None and switch < 9 + GENERATED_TOKENS else 9, 0)
        if self._limits.takes_padding_first:
            prompts["attention_mask"][1, :4] = 0
        return Generation(
            lambda: outputs_of(_Greedy(self.model), dict(itertools.islice(prompts.items(), 2))),
            functools.partial(_generated, prompts),
        )


def _generated(prompts: Feeds, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
    feeds, logits = {name: to_array(tensor) for name, tensor in prompts.items()}, []
    for token in tokens.T:
        results = graphs[Stage.DECODER](feeds)
        logits.append(results.pop("logits")[:, -1])
        mask = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        feeds = {name.replace(PRESENT, PAST): value for name, value in results.items()}
        feeds |= {"input_ids": token[:, None], "attention_mask": mask}
    return np.stack(logits, 1)
