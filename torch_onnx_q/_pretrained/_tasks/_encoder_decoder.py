"""A model that generates from an encoding, such as T5 or Whisper, gets an encoder and a decoder with a cache."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from torch_onnx_q._arguments._caches import cache_of
from torch_onnx_q._arguments._graph_spec import (
    BATCH,
    ENCODED_LENGTH,
    PAST,
    PRESENT,
    CrossAttention,
    Feeds,
    GraphSpec,
    Input,
    KeyValue,
    LayerState,
    Role,
    Stage,
    names_of,
)
from torch_onnx_q._pretrained._tasks._decoder_calls import cache_name
from torch_onnx_q._pretrained._tasks._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._tasks._examples import outputs_of, random_tokens
from torch_onnx_q._pretrained._tasks._task import GENERATED_TOKENS, Generation, Graphs, Task
from torch_onnx_q._tensor_tools._measures import to_array

_MASK, _STATES = "encoder_attention_mask", "encoder_hidden_states"
Array = TypeVar("Array", Tensor, np.ndarray)


class _WithNames(nn.Module):
    def __init__(self, model: PreTrainedModel, names: Iterable[str]) -> None:
        super().__init__()
        self.model, self.names = model, list(names)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.model.get_encoder()(**dict(zip(self.names, inputs)), return_dict=True).last_hidden_state

    def decode(self, given: Feeds, cache: object) -> Seq2SeqLMOutput:
        return self.model(
            decoder_input_ids=given["input_ids"],
            encoder_outputs=BaseModelOutput(given[_STATES]),
            use_cache=True,
            return_dict=True,
            **{cache_name(self.model): cache},
            **({"attention_mask": given[_MASK]} if _MASK in given else {}),
        )


class _Encoding(_WithNames):
    def forward(self, *inputs: Tensor) -> Tensor:
        return self.encode(inputs)


class _Decoding(_WithNames):
    """This wrapper runs one step. Without a past, it also gives the encoding's keys and values, which then stay."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.names, inputs))
        own, encoded = ([t for name, t in given.items() if f".{side}." in name] for side in ("decoder", "encoder"))
        cache = EncoderDecoderCache(cache_of(own), cache_of(encoded))
        logits = self.decode(given, cache).logits
        sides = [cache.self_attention_cache] if own else [cache.self_attention_cache, cache.cross_attention_cache]
        layers = itertools.chain.from_iterable(zip(*(side.layers for side in sides)))
        return logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


class _Greedy(_WithNames):
    """This wrapper decodes greedily as `generate` would, with the model's own cache."""

    def forward(self, tokens: Tensor, *inputs: Tensor) -> Tensor:
        given, cache, logits = _beside_tokens(dict(zip(self.names, inputs)), self.encode(inputs)), None, []
        for _ in range(GENERATED_TOKENS):
            outputs = self.decode({"input_ids": tokens, **given}, cache)
            logits.append(outputs.logits[:, -1:])
            tokens, cache = logits[-1].argmax(-1), outputs[cache_name(self.model)]
        return torch.cat(logits, 1)


def _beside_tokens(inputs: Mapping[str, Array], states: Array) -> dict[str, Array]:
    """Return what the decoder takes from the encoder."""
    return {_STATES: states, **({_MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {})}


class EncoderDecoder(Task):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        return model.config.is_encoder_decoder

    def graphs(self) -> list[GraphSpec]:
        model = self.model
        inputs = usual_inputs(model, model.get_encoder(), self._encode, self.processor)
        encoder = GraphSpec(Stage.ENCODER, _Encoding(model, inputs), inputs, ["last_hidden_state"])
        self._source = encoder.example()
        encoding = _beside_tokens(self._source, self._encode(self._source))
        first = {"input_ids": random_tokens(model, 2, 3), **encoding}
        _, *cache = (tensor.contiguous() for tensor in outputs_of(_Decoding(model, first), first))
        state: list[LayerState] = []
        for layer in range(len(cache) // 4):
            own, crossed = cache[4 * layer : 4 * layer + 2], cache[4 * layer + 2 : 4 * layer + 4]
            state += [KeyValue(f"{layer}.decoder", own), CrossAttention(f"{layer}.encoder", crossed)]
        return [
            encoder,
            self._step(Stage.FIRST_STEP, 3, encoding, [], state),
            self._step(Stage.LATER_STEP, 4, encoding, state, state[::2]),
        ]

    def _encode(self, inputs: Feeds) -> Tensor:
        return outputs_of(_Encoding(self.model, inputs), inputs)

    def _step(
        self, stage: Stage, length: int, encoding: Feeds, taken: Sequence[LayerState], given: Sequence[LayerState]
    ) -> GraphSpec:
        tokens = Input(random_tokens(self.model, 2, length), {0: BATCH, 1: "decoder_sequence_length"}, Role.TOKENS)
        inputs = {"input_ids": tokens} | {name: Input(x, {0: BATCH, 1: ENCODED_LENGTH}) for name, x in encoding.items()}
        module = _Decoding(self.model, [*inputs, *names_of(taken, PAST)])
        return GraphSpec(stage, module, inputs, ["logits", *names_of(given, PRESENT)], taken)

    def generation(self) -> Generation:
        prompt, source = random_tokens(self.model, 2, 3), self._source
        return Generation(
            lambda: outputs_of(_Greedy(self.model, source), {"decoder_input_ids": prompt, **source}),
            functools.partial(_generated, source, prompt),
        )


def _generated(source: Feeds, prompt: Tensor, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
    arrays = {name: to_array(tensor) for name, tensor in source.items()}
    feeds = {
        "input_ids": to_array(prompt),
        **_beside_tokens(arrays, graphs[Stage.ENCODER](arrays)["last_hidden_state"]),
    }
    logits: list[np.ndarray] = []
    for token in tokens.T:
        results = graphs[Stage.LATER_STEP if logits else Stage.FIRST_STEP](feeds)
        logits.append(results.pop("logits")[:, -1])
        feeds |= {name.replace(PRESENT, PAST): value for name, value in results.items()} | {"input_ids": token[:, None]}
    return np.stack(logits, 1)
