"""A causal language model gets one file, for the prompt and for each token after it."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import constrain_range
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from torch_onnx_q import _upstream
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
    Recurrent,
    Role,
    Stage,
    examples_of,
    names_of,
)
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._loss._measures import Figures, Pair, of_next_tokens
from torch_onnx_q._model_state._streams import agree
from torch_onnx_q._pretrained._samples import Preprocessor, Sample
from torch_onnx_q._pretrained._tasks._decoder_calls import Caller, Generating, cache_name, generating_part
from torch_onnx_q._pretrained._tasks._decoder_state import (
    Slot,
    cache_with,
    slots_of,
    unknown_state,
    use_our_kernels,
)
from torch_onnx_q._pretrained._tasks._examples import Logits, arrays_of, outputs_of, random_floats, random_tokens, takes
from torch_onnx_q._pretrained._tasks._limits import SAME_IF_NOISY, Limits, limits_of
from torch_onnx_q._pretrained._tasks._task import GENERATED_TOKENS, Arrays, Generation, Graphs, Task, Trial
from torch_onnx_q._pretrained._tasks._usual_cache import fits_the_usual_cache
from torch_onnx_q._recording._trace import is_traced
from torch_onnx_q._sources._mixers import NewTokens
from torch_onnx_q._tensor_tools._measures import sqnr, to_array

_DEFAULT_CONTEXT = 4096


class _WithCache(nn.Module):
    """This wrapper takes and returns the cache as plain tensors, in the order of its slots."""

    def __init__(
        self,
        model: PreTrainedModel,
        caller: Caller,
        slots: Sequence[Slot],
        all_logits: bool,
        limits: Limits,
        on_own_window: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self.model, self.caller, self.slots = model, caller, tuple(slots)
        self.all_logits, self.limits, self.on_own_window = all_logits, limits, on_own_window

    def forward(self, input_ids: Tensor, attention_mask: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        """Run the new tokens, which may be embeddings. Their positions may come before the state."""
        count = len(rest) - sum(len(slot.kind.PARTS) for slot in self.slots)
        positions, state = rest[:count], rest[count:]
        length, past = input_ids.shape[1], _states_of(KeyValue, self.slots, state)
        constrain_range(cast(torch.SymInt, length), min=1)  # Or sizes that are 1 for any token would stay dynamic.
        for tensor in state:  # With one symbol for each size, a trace takes half the time.
            _upstream.assume(tensor.shape[0] == input_ids.shape[0])
        for tensor in positions:
            _upstream.assume(tensor.shape[1] == input_ids.shape[0])
            _upstream.assume(tensor.shape[2] == length)
        for tensor in past:
            _upstream.assume(tensor.shape[2] == past[0].shape[2])
        if past:
            _upstream.assume(past[0].shape[2] + length == attention_mask.shape[1])
        cache = cache_with(self.model, self.slots, state, attention_mask.shape[1] - length)
        input_ids = self.limits.checked(input_ids, attention_mask, past)
        new = attention_mask.narrow(1, attention_mask.shape[1] - length, length)
        # Without padding, a real run keeps the model's own kernels, and so verification compares ours with those.
        if len(past) < len(state) and (is_traced(new) or not new.all()):
            is_a_later_step = (torch.ones_like(new[:1]).sum() == 1) & (attention_mask.sum(1).amax() > 1)
            use_our_kernels(cache, NewTokens(new, is_a_later_step), self.on_own_window)
        picked = []

        def pick(states: Tensor) -> Tensor:
            picked.append(True)
            return last_tokens(states, new)

        with contextlib.ExitStack() as stack:
            if not self.all_logits and (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, args: (pick(args[0]),)))
            logits = self.caller.call(self.model, [input_ids, *positions], attention_mask, cache).logits
        return logits if self.all_logits or picked else pick(logits), *(
            x for slot in self.slots for x in slot.read(cache)
        )


def last_tokens(states: Tensor, mask: Tensor) -> Tensor:
    """Pick each row's last token that is no padding."""
    return states.gather(1, mask.cumsum(1).argmax(1, keepdim=True)[..., None].expand(-1, -1, states.shape[2]))


def context_length_of(config: PreTrainedConfig) -> int:
    lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next(filter(None, lengths), _DEFAULT_CONTEXT)


def _states_of(wanted: type[LayerState], slots: Sequence[Slot], state: Sequence[Tensor]) -> list[Tensor]:
    kinds = (slot.kind for slot in slots for _ in slot.kind.PARTS)
    return [tensor for kind, tensor in zip(kinds, state) if kind is wanted]


class _Prompt(nn.Module):
    """This wrapper runs a prompt, and returns its logits and what the cache then holds."""

    def __init__(self, model: PreTrainedModel, caller: Caller) -> None:
        super().__init__()
        self.model, self.caller = model, caller

    def forward(self, tokens: Tensor, mask: Tensor, *positions: Tensor) -> tuple[Tensor, dict[Slot, list[Tensor]]]:
        cache = cache_with(self.model, (), (), 0)
        logits = self.caller.call(self.model, [tokens, *positions], mask, cache).logits
        return logits, {slot: slot.read(cache) for slot in slots_of(self.model, cache)}


class _Greedy(nn.Module):
    """This wrapper decodes greedily as `generate` would, with the model's own cache."""

    def __init__(self, model: PreTrainedModel, caller: Caller) -> None:
        super().__init__()
        self.model, self.caller = model, caller

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        cache, logits = None, []
        for _ in range(GENERATED_TOKENS):
            outputs = self.caller.call(self.model, [tokens], mask, cache)
            logits.append(outputs.logits[:, -1:])
            tokens, cache = logits[-1].argmax(-1), outputs[cache_name(self.model)]
            mask = functional.pad(mask, (0, 1), value=1)
        return torch.cat(logits, 1)


def reads_text_alone(model: PreTrainedModel) -> bool:
    is_all_text = model.config.get_text_config(decoder=True) is model.config and not takes(model, "pixel_values")
    return is_all_text and model.main_input_name == "input_ids"


def _with_first_position(model: PreTrainedModel, caller: Caller, prompt: Feeds, expected: list[Tensor]) -> Caller:
    """Find the position that the model itself gives a first token. RoBERTa's comes after its padding token.

    `expected` has the prompt's logits and cache. Only the keys show a rotary shift.
    """
    for first in dict.fromkeys((0, (getattr(model.config, "pad_token_id", None) or 0) + 1, 1)):
        counting = dataclasses.replace(caller, first_position=first)
        if agree(tensors_in(outputs_of(_Prompt(model, counting), prompt)), expected):
            return counting
    raise UnusableCheckpoint(
        f"{type(model).__name__} counts positions in a way of its own. Pass it with example inputs to export()."
    )


class Decoder(Task):
    caller = Caller()
    _has_own_window = False  # The probes find it.

    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return reads_text_alone(model) and fits_the_usual_cache(model)

    def graphs(self) -> list[GraphSpec]:
        model, config = generating_part(self.model), self.model.config.get_text_config(decoder=True)
        if not takes(model, cache_name(model)):
            raise unknown_state(model)
        prompt = examples_of(self._unpadded(1, 2, 0))
        logits, self._cache = outputs_of(_Prompt(model, self.caller), prompt)
        if any(slot.kind is KeyValue and parts[0].shape[2:3] != (2,) for slot, parts in self._cache.items()):
            raise unknown_state(model)  # Its cache has more than the prompt's tokens.
        if takes(model, "position_ids"):
            self.caller = _with_first_position(model, self.caller, prompt, tensors_in((logits, self._cache)))
        context_length = context_length_of(config) - (self.caller.first_position or 0)
        limits = limits_of(model, self._probe, context_length)
        ignores_padding = self._recurrences_ignore_padding()
        takes_gaps = limits.takes_gaps and ignores_padding and not self._has_own_window
        self._limits = dataclasses.replace(
            limits, takes_gaps=takes_gaps, checks_width=self.capabilities.stops_on_checks
        )
        all_logits = self.all_logits or not self.capabilities.gives_last_logits
        module = _WithCache(model, self.caller, list(self._cache), all_logits, self._limits)
        past = min(4, limits.window or 4)  # A file may keep no more than the window.
        # Some of transformers' scans forget their state before several tokens.
        later = (3, 1) if all(slot.kind is KeyValue for slot in self._cache) else (1,)
        state, samples = self._state(2, 4), [self._feeds(3, 5, 0), *(self._feeds(1, count, past) for count in later)]
        outputs = ["logits", *names_of(state, PRESENT)]
        inputs, has_beams = self._unpadded(2, 3, 4), (getattr(model.generation_config, "num_beams", None) or 1) > 1
        graph = GraphSpec(Stage.DECODER, module, inputs, outputs, state, samples, context_length)
        return [dataclasses.replace(graph, keeps_whole_cache=has_beams, may_move_padding=ignores_padding)]

    def inputs_for(self, tokens: Tensor, mask: Tensor) -> dict[str, Input]:
        """Return the graph's inputs but for its state. The tokens come first, and then the mask."""
        return {
            "input_ids": Input(tokens, {0: BATCH, 1: LENGTH}, Role.TOKENS),
            "attention_mask": Input(mask, {0: BATCH, 1: "total_sequence_length"}, Role.MASK),
        }

    def _unpadded(self, batch: int, length: int, past: int) -> dict[str, Input]:
        tokens = random_tokens(self.model, batch, length)
        return self.inputs_for(tokens, tokens.new_ones(batch, past + length))

    def _probe(self, tokens: Tensor, mask: Tensor) -> list[Tensor]:
        """Run a prompt, and return its logits, keys and values."""
        logits, *state = self._after_prompt(tokens, mask)
        return [logits, *_states_of(KeyValue, list(self._cache), state)]

    def _after_prompt(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        feeds = self._feeds(len(tokens), 1, 0) | examples_of(self.inputs_for(tokens, mask))
        module = _WithCache(
            generating_part(self.model), self.caller, list(self._cache), False, Limits(), self._note_own_window
        )
        return outputs_of(module, feeds)

    def _note_own_window(self) -> None:
        self._has_own_window = True

    def _recurrences_ignore_padding(self) -> bool:
        """Tell whether padding at a call's end leaves the recurrent states as they were. Our own kernels do."""
        if not any(slot.kind is Recurrent for slot in self._cache):
            return True
        tokens, mask = random_tokens(self.model, 1, 6), torch.tensor([[1, 1, 1, 0, 0, 0]], device=self.model.device)
        padded, alone = (
            _states_of(Recurrent, list(self._cache), self._after_prompt(tokens[:, :length], mask[:, :length])[1:])[0]
            for length in (6, 3)
        )
        return sqnr(to_array(alone), to_array(padded)) > SAME_IF_NOISY

    def _state(self, batch: int, past: int) -> list[LayerState]:
        seeds = itertools.count()

        def example(slot: Slot, like: Tensor) -> Tensor:
            shape = [past if axis in slot.kind.AXES else size for axis, size in enumerate(like.shape)]
            return random_floats(like, batch, *shape[1:], seed=next(seeds)) * bool(past)

        return [slot.kind(slot.scope, [example(slot, like) for like in parts]) for slot, parts in self._cache.items()]

    def _feeds(self, batch: int, length: int, past: int) -> Feeds:
        return examples_of(self._unpadded(batch, length, past)) | self.state_for(batch, past)

    def state_for(self, batch: int, past: int) -> Feeds:
        state = self._state(batch, past)
        return dict(zip(names_of(state, PAST), (tensor for each in state for tensor in each.examples)))

    def notes(self, has_fused_cache: bool) -> list[str]:
        return self._limits.sentences(has_fused_cache)

    def generation(self) -> Generation:
        switch = self._limits.switch
        prompts = self._feeds(2, switch + 5 if switch is not None and switch < 9 + GENERATED_TOKENS else 9, 0)
        if self._limits.takes_padding_first:
            prompts["attention_mask"][1, :4] = 0
        text = dict(itertools.islice(prompts.items(), 2))
        return Generation(_Greedy(self.model, self.caller), text, functools.partial(self.generated, prompts))

    def own_generation(self, **settings: bool) -> Generation:
        """Compare with `generate`, for a model that the usual cache does not fit."""
        prompts = self._feeds(2, 9, 0)
        text = dict(itertools.islice(prompts.items(), 2))
        module = Generating(self.model, list(text), GENERATED_TOKENS, **settings)
        return Generation(module, text, functools.partial(self.generated, prompts))

    def generated(self, prompts: Feeds, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
        """Return the files' logits before each of the tokens that follow these prompts."""
        feeds = arrays_of(prompts | self.state_for(len(tokens), 0))
        return decoded(graphs, feeds, tokens, lambda token: {"input_ids": token})

    def trials(self, reference: nn.Module, preprocessor: Preprocessor, sample: Sample) -> Iterator[Trial]:
        for tokens in preprocessor.windows(sample.text):
            prompt = {"input_ids": tokens[:, :1], "attention_mask": torch.ones_like(tokens[:, :1])}
            yield self.continuing(reference, prompt, tokens[:, 1:], is_real_text=True)

    def value_after_a_prompt(self, name: str) -> int:
        """Return what a generated token has in the mask, or in another input that has a value for each token."""
        return int(name == "attention_mask")

    def last_logits(self, model: nn.Module, text: Feeds, count: int) -> Tensor:
        """Return what a model in PyTorch predicts after each of a text's last tokens."""
        return outputs_of(Logits(model, list(text)), text)[:, -count:]

    def continuing(self, reference: nn.Module, prompt: Feeds, tokens: Tensor, is_real_text: bool) -> Trial:
        """Return the trial of predicting each of the tokens that follow a prompt."""
        whole, length = dict(prompt), prompt["input_ids"].shape[1]
        for name, each in prompt.items():
            if name == "input_ids":
                whole[name] = torch.cat([each, tokens[:, :-1]], 1)
            elif each.shape == (1, length) and not each.is_floating_point():
                whole[name] = functional.pad(each, (0, tokens.shape[1] - 1), value=self.value_after_a_prompt(name))

        def in_pytorch(model: nn.Module) -> np.ndarray:
            return to_array(self.last_logits(model, self.fitted(whole, model), tokens.shape[1]))

        def compared(actual: np.ndarray) -> Figures:
            return of_next_tokens(Pair(expected, actual), to_array(tokens) if is_real_text else None)

        expected = in_pytorch(reference)
        return Trial(
            lambda graphs: compared(self.generated(self.fitted(prompt, self.model), graphs, to_array(tokens))),
            lambda model: compared(in_pytorch(model)),
        )


def decoded(
    graphs: Graphs, feeds: Arrays, tokens: np.ndarray, inputs_for: Callable[[np.ndarray], Arrays]
) -> np.ndarray:
    """Run a prompt and then each of the tokens, and return the logits that come before each."""
    logits = []
    for token in tokens.T:
        results = graphs[Stage.DECODER](feeds)
        logits.append(results.pop("logits")[:, -1])
        mask = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        feeds = {name.replace(PRESENT, PAST): value for name, value in results.items()}
        feeds |= {**inputs_for(token[:, None]), "attention_mask": mask}
    return np.stack(logits, 1)
