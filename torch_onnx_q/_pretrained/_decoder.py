"""Causal language models: one file for the prompt and for each token after it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import pathlib
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import constrain_range
from torch.nn import functional
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from torch_onnx_q import _options, _targets
from torch_onnx_q._arguments._caches import cache_of, tensors_of
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._execution._measures import to_array
from torch_onnx_q._pretrained import _genai
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._limits import Limits, limits_of
from torch_onnx_q._pretrained._part import (
    BATCH,
    LENGTH,
    PAST,
    Inputs,
    Part,
    outputs_of,
    random_floats,
    random_tokens,
    takes,
)
from torch_onnx_q._pretrained._task import Task
from torch_onnx_q._runtime import Runtime

GENERATED_TOKENS = 6  # Of the generation that verification compares.
_DEFAULT_CONTEXT = 4096
_UNEVEN_CACHE = (
    "The tensors of this model's cache differ in shape, which onnxruntime-genai cannot run, so the folder has no "
    "genai_config.json. Call the file in ONNX Runtime."
)
_NOT_IN_GENAI = "onnxruntime-genai has no place for these settings of generation_config.json, and runs without: {}."


def cache_name(model: PreTrainedModel) -> str:
    """Among its arguments and its outputs. Releases of transformers differ."""
    return "cache" if takes(model, "cache") else "past_key_values"


def _positions(mask: Tensor, length: int) -> Tensor:
    """Of the last tokens, with padding left out of the count."""
    return (mask.cumsum(1) - 1).clamp(min=0).narrow(1, mask.shape[1] - length, length)


def _call(model: PreTrainedModel, tokens: Tensor, mask: Tensor, cache: object) -> CausalLMOutputWithPast:
    more = {"position_ids": _positions(mask, tokens.shape[1])} if takes(model, "position_ids") else {}
    return model(
        input_ids=tokens, attention_mask=mask, use_cache=True, return_dict=True, **{cache_name(model): cache}, **more
    )


class _WithCache(nn.Module):
    """The cache as plain tensors: key, value, key, value, by layer."""

    def __init__(self, model: PreTrainedModel, all_logits: bool, limits: Limits) -> None:
        super().__init__()
        self.model, self.all_logits, self.limits = model, all_logits, limits

    def forward(self, input_ids: Tensor, attention_mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache, length = cache_of(past), input_ids.shape[1]
        constrain_range(cast(torch.SymInt, length), min=1)  # Or sizes that are 1 for any token would stay open.
        for tensor in past:  # With one symbol for each size, a trace takes half the time.
            torch._check(tensor.shape[0] == input_ids.shape[0])
            torch._check(tensor.shape[2] == past[0].shape[2])
        if past:
            torch._check(past[0].shape[2] + length == attention_mask.shape[1])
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
    """As `generate` would run, with the model's own cache."""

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


def _names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(count // 2) for part in ("key", "value")]


class Decoder(Task):
    files = ("model.onnx", "model.onnx.data", "genai_config.json")

    def __init__(self, model: PreTrainedModel, all_logits: bool) -> None:
        super().__init__(model)
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        if not takes(model, cache_name(model)) or not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            raise UnusableCheckpoint(
                f"{type(model).__name__} keeps other state than keys and values between tokens. "
                "Write a wrapper that takes and returns that state, and pass it to export()."
            )
        config = model.config.get_text_config(decoder=True)
        lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self._context_length = next(filter(None, lengths), _DEFAULT_CONTEXT)
        self._cache: list[Tensor] = []
        limits = limits_of(model, self._probe, self._context_length)
        checks_width = _targets.load(_options.current().target).stops_on_checks
        self._module = _WithCache(model, all_logits, dataclasses.replace(limits, checks_width=checks_width))

    def _probe(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        """Run a prompt, which also shows what the cache is like."""
        results = outputs_of(_WithCache(self.model, False, Limits()), {"input_ids": tokens, "attention_mask": mask})
        _, *self._cache = results
        return results

    def _inputs(self, batch: int, length: int, past: int) -> Inputs:
        tokens = random_tokens(self.model, batch, length)
        inputs = {"input_ids": tokens, "attention_mask": tokens.new_ones(batch, past + length)}
        for seed, (name, like) in enumerate(zip(_names("past_key_values", len(self._cache)), self._cache)):
            inputs[name] = random_floats(like, batch, like.shape[1], past, like.shape[3], seed=seed)
        return inputs

    def write(self, folder: pathlib.Path, exporter: Exporter) -> None:
        example, path = self._inputs(2, 3, 4), folder / "model.onnx"
        axes = {name: {0: BATCH, 2: PAST} for name in example}
        axes |= {"input_ids": {0: BATCH, 1: LENGTH}, "attention_mask": {0: BATCH, 1: "total_sequence_length"}}
        samples = [self._inputs(3, 5, 0), self._inputs(1, 3, 4)]  # A prompt, and a further one.
        outputs = ["logits", *_names("present", len(self._cache))]
        part = Part(self._module, example, axes, outputs, samples, self._context_length, generates=True)
        file = exporter.export(part, path, external_data=True)
        for sentence in self._module.limits.sentences(is_fused=exporter.findings.shares_cache):
            exporter.note(sentence)
        if len({tensor.shape for tensor in self._cache}) == 1:
            settings = _genai.settings(self.model, file, self._context_length, exporter.findings.shares_cache)
            exporter.write_json(folder / "genai_config.json", settings)
            if lacking := _genai.lacking_settings(self.model):
                exporter.warn(_NOT_IN_GENAI.format(", ".join(lacking)))
        else:
            exporter.warn(_UNEVEN_CACHE)
        prompts = self._inputs(2, 9, 0)
        limits = self._module.limits
        if limits.switch is not None and limits.switch < 9 + GENERATED_TOKENS:
            prompts = self._inputs(2, limits.switch + 5, 0)
        if limits.takes_padding_first:
            prompts["attention_mask"][1, :4] = 0
        exporter.compare_tokens(
            lambda: outputs_of(_Greedy(self.model), dict(itertools.islice(prompts.items(), 2))),
            functools.partial(_generated, path, prompts),
        )


def _generated(path: pathlib.Path, prompts: Inputs, runtime: Runtime, tokens: np.ndarray) -> np.ndarray:
    session = _targets.load(_options.current().target).host.open(runtime, path)
    feeds, logits = {name: to_array(tensor) for name, tensor in prompts.items()}, []
    for token in tokens.T:
        results = session.run(feeds)
        logits.append(results.pop("logits")[:, -1])
        mask = np.pad(feeds["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        feeds = {name.replace("present", "past_key_values"): value for name, value in results.items()}
        feeds |= {"input_ids": token[:, None], "attention_mask": mask}
    return np.stack(logits, 1)
