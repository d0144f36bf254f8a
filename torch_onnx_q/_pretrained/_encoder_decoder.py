"""Models that generate from an encoding, such as T5 and Whisper: an encoder, and a decoder with a cache."""

from __future__ import annotations

import functools
import itertools
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from torch_onnx_q import _options, _targets
from torch_onnx_q._arguments._caches import cache_of
from torch_onnx_q._execution._measures import to_array
from torch_onnx_q._pretrained._decoder import GENERATED_TOKENS, cache_name
from torch_onnx_q._pretrained._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._part import BATCH, PAST, Inputs, Part, outputs_of, random_tokens
from torch_onnx_q._pretrained._task import Task
from torch_onnx_q._runtime import Runtime

_ENCODED = "encoder_sequence_length"
_MASK, _STATES = "encoder_attention_mask", "encoder_hidden_states"
_SWITCH = "use_cache_branch"
Array = TypeVar("Array", Tensor, np.ndarray)


def _names(prefix: str, layers: int, sides: Sequence[str] = ("decoder", "encoder")) -> list[str]:
    return [f"{prefix}.{n}.{side}.{part}" for n in range(layers) for side in sides for part in ("key", "value")]


class _WithNames(nn.Module):
    def __init__(self, model: PreTrainedModel, names: Iterable[str]) -> None:
        super().__init__()
        self.model, self.names = model, list(names)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.model.get_encoder()(**dict(zip(self.names, inputs)), return_dict=True).last_hidden_state

    def decode(self, given: Inputs, cache: object) -> Seq2SeqLMOutput:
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
    """Without a past, it also gives the keys and values of the encoding. They stay the same from then on."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.names, inputs))
        own, encoded = ([t for name, t in given.items() if f".{side}." in name] for side in ("decoder", "encoder"))
        cache = EncoderDecoderCache(cache_of(own), cache_of(encoded))
        logits = self.decode(given, cache).logits
        sides = [cache.self_attention_cache] if own else [cache.self_attention_cache, cache.cross_attention_cache]
        layers = itertools.chain.from_iterable(zip(*(side.layers for side in sides)))
        return logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


class _Greedy(_WithNames):
    """As `generate` would run, with the model's own cache."""

    def forward(self, tokens: Tensor, *inputs: Tensor) -> Tensor:
        given, cache, logits = _beside_tokens(dict(zip(self.names, inputs)), self.encode(inputs)), None, []
        for _ in range(GENERATED_TOKENS):
            outputs = self.decode({"input_ids": tokens, **given}, cache)
            logits.append(outputs.logits[:, -1:])
            tokens, cache = logits[-1].argmax(-1), outputs[cache_name(self.model)]
        return torch.cat(logits, 1)


def _beside_tokens(inputs: Mapping[str, Array], states: Array) -> dict[str, Array]:
    """What the decoder takes from the encoder."""
    return {_STATES: states, **({_MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {})}


class EncoderDecoder(Task):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        # OpenVINO and TensorRT cannot load the merged decoder. They get the two graphs that they have verified.
        self._is_merged = _targets.load(_options.current().target).compiler is None
        decoders = ["decoder_model_merged"] if self._is_merged else ["decoder_model", "decoder_with_past_model"]
        self._graphs = [f"onnx/{part}.onnx" for part in ("encoder_model", *decoders)]
        self.files = (*self._graphs, *(f"{name}.data" for name in self._graphs))

    def write(self, folder: pathlib.Path, exporter: Exporter) -> None:
        model, paths = self.model, [folder / name for name in self._graphs]
        inputs, axes = usual_inputs(model, model.get_encoder(), self._encode, self.processor)
        encoding = _Encoding(model, inputs)
        states = outputs_of(encoding, inputs)
        exporter.export(Part(encoding, inputs, axes, ["last_hidden_state"], [inputs]), paths[0])
        first = {"input_ids": random_tokens(model, 2, 3), **_beside_tokens(inputs, states)}
        _, *cache = outputs_of(_Decoding(model, first), first)
        layers = len(cache) // 4
        past = dict(zip(_names("past_key_values", layers), (tensor.contiguous() for tensor in cache)))
        later = {**first, "input_ids": random_tokens(model, 2, 4), **past}
        parts = (
            self._decoder(first, _names("present", layers)),
            self._decoder(later, _names("present", layers, ["decoder"])),
        )
        if self._is_merged:
            exporter.export_merged(_SWITCH, parts[::-1], paths[1])
        else:
            for part, path in zip(parts, paths[1:]):
                exporter.export(part, path)
        exporter.compare_tokens(
            lambda: outputs_of(_Greedy(model, inputs), {"decoder_input_ids": first["input_ids"], **inputs}),
            functools.partial(_generated, paths, inputs, first["input_ids"], past),
        )

    def _encode(self, inputs: Inputs) -> object:
        return outputs_of(_Encoding(self.model, inputs), inputs)

    def _decoder(self, inputs: Inputs, presents: list[str]) -> Part:
        axes = {name: {0: BATCH, 2: _ENCODED if ".encoder." in name else PAST} for name in inputs if "." in name}
        axes |= {name: {0: BATCH, 1: _ENCODED} for name in (_STATES, _MASK) if name in inputs}
        axes["input_ids"] = {0: BATCH, 1: "decoder_sequence_length"}
        return Part(_Decoding(self.model, inputs), inputs, axes, ["logits", *presents], [inputs], generates=True)


def _generated(
    paths: Sequence[pathlib.Path], inputs: Inputs, prompt: Tensor, past: Inputs, runtime: Runtime, tokens: np.ndarray
) -> np.ndarray:
    encoder, *decoders = (_targets.load(_options.current().target).host.open(runtime, path) for path in paths)
    arrays = {name: to_array(tensor) for name, tensor in inputs.items()}
    feeds = {"input_ids": to_array(prompt), **_beside_tokens(arrays, encoder.run(arrays)["last_hidden_state"])}
    no_past = {name: to_array(tensor[:, :, :0]) for name, tensor in past.items()}
    logits: list[np.ndarray] = []
    for token in tokens.T:
        if len(decoders) == 1:
            results = decoders[0].run({**no_past, **feeds, _SWITCH: np.array([bool(logits)])})
        else:
            results = decoders[bool(logits)].run(feeds)
        logits.append(results.pop("logits")[:, -1])
        feeds |= {name.replace("present", "past_key_values"): value for name, value in results.items() if value.size}
        feeds["input_ids"] = token[:, None]
    return np.stack(logits, 1)
