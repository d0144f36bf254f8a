"""A model that generates from an encoding, such as T5 or Whisper, gets an encoder and a decoder with a cache."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, Seq2SeqLMOutput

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
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._loss._measures import Figures, Pair, of_next_tokens, of_words
from torch_onnx_q._model_state._streams import agree
from torch_onnx_q._pretrained._samples import Kind, Preprocessor, Sample
from torch_onnx_q._pretrained._tasks._decoder_calls import cache_name
from torch_onnx_q._pretrained._tasks._encoder_inputs import usual_inputs
from torch_onnx_q._pretrained._tasks._examples import Logits, arrays_of, outputs_of, random_tokens
from torch_onnx_q._pretrained._tasks._task import ANSWERED_TOKENS, GENERATED_TOKENS, Generation, Graphs, Task, Trial
from torch_onnx_q._tensor_tools._measures import to_array

_MASK, _STATES = "encoder_attention_mask", "encoder_hidden_states"
_LONGEST_TRANSCRIPT = 224  # Tokens.
Array = TypeVar("Array", Tensor, np.ndarray)


class _WithNames(nn.Module):
    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        super().__init__()
        self.model, self.names = cast(PreTrainedModel, model), list(names)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        outputs = self.model.get_encoder()(**dict(zip(self.names, inputs)), return_dict=True)
        pooled = outputs.get("pooler_output")
        # An encoder of pictures may end with a map of features, and project that to a row for each token.
        return pooled if pooled is not None and pooled.dim() == 3 < outputs[0].dim() else outputs.last_hidden_state

    def decode(self, given: Feeds, cache: object) -> Seq2SeqLMOutput:
        return self.model(
            decoder_input_ids=given["input_ids"],
            encoder_outputs=BaseModelOutputWithPooling(given[_STATES], given[_STATES]),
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
    """This wrapper decodes greedily as `generate` would, with the model's own cache. It stops at the tokens `ends`."""

    def __init__(self, model: nn.Module, names: Iterable[str], count: int, ends: Sequence[int] = ()) -> None:
        super().__init__(model, names)
        self.count, self.ends = count, ends

    def forward(self, tokens: Tensor, *inputs: Tensor) -> Tensor:
        given, cache, logits = _beside_tokens(dict(zip(self.names, inputs)), self.encode(inputs)), None, []
        for _ in range(self.count):
            outputs = self.decode({"input_ids": tokens, **given}, cache)
            logits.append(outputs.logits[:, -1:])
            tokens, cache = logits[-1].argmax(-1), outputs[cache_name(self.model)]
            if tokens[0].item() in self.ends:
                break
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
        logits, *cache = (tensor.contiguous() for tensor in outputs_of(_Decoding(model, first), first))
        whole = {**self._source, "decoder_input_ids": first["input_ids"]}
        if not agree([logits], [outputs_of(Logits(model, list(whole)), whole)]):
            raise UnusableCheckpoint(
                f"The decoder of {type(model).__name__} reads more than its encoder's last states. "
                "Pass the model and example inputs to export()."
            )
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
            _Greedy(self.model, source, GENERATED_TOKENS),
            {"decoder_input_ids": prompt, **source},
            functools.partial(_generated, source, prompt),
        )

    def trials(self, reference: nn.Module, preprocessor: Preprocessor, sample: Sample) -> Iterator[Trial]:
        """Compare the predictions along the float model's answer. For speech, the files then write their own."""
        settings, config = self.model.generation_config, self.model.config
        first = (getattr(each, "decoder_start_token_id", None) for each in (settings, config))
        start = torch.tensor([[next(each for each in (*first, settings.bos_token_id, 0) if each is not None)]])
        ends = np.ravel(settings.eos_token_id if settings.eos_token_id is not None else []).tolist()
        longest = _LONGEST_TRANSCRIPT if sample.kind is Kind.SOUND else ANSWERED_TOKENS
        count = min(longest, getattr(config, "max_target_positions", None) or preprocessor.positions or longest)
        source = preprocessor.inputs(sample, list(self._source))
        greedy = _Greedy(reference, source, count, ends)
        expected = outputs_of(greedy, self.fitted({"decoder_input_ids": start, **source}, reference)).cpu()
        answer = expected.argmax(-1)
        whole = {**source, "decoder_input_ids": torch.cat([start, answer[:, :-1]], 1)}

        def compared(actual: np.ndarray) -> Figures:
            return of_next_tokens(Pair(to_array(expected), actual))

        def of_files(graphs: Graphs) -> Figures:
            feeds = self.fitted(source, self.model)
            if sample.kind is not Kind.SOUND:
                return compared(_generated(feeds, start, graphs, to_array(answer)))
            steps, tokens = _Steps(feeds, graphs), start[0].tolist()
            while len(tokens) <= count and (len(tokens) == 1 or tokens[-1] not in ends):
                tokens.append(int(steps.logits_after(np.array([tokens[-1:]])).argmax()))
            return of_words(preprocessor.text_of(answer[0].tolist()), preprocessor.text_of(tokens[1:]))

        yield Trial(
            of_files,
            lambda model: compared(to_array(outputs_of(Logits(model, list(whole)), self.fitted(whole, model)))),
        )


class _Steps:
    """This runs the files: the encoder once, and then the decoder with its cache."""

    def __init__(self, source: Feeds, graphs: Graphs) -> None:
        self._graphs, self._stage, arrays = graphs, Stage.FIRST_STEP, arrays_of(source)
        self._feeds = _beside_tokens(arrays, graphs[Stage.ENCODER](arrays)["last_hidden_state"])

    def logits_after(self, tokens: np.ndarray) -> np.ndarray:
        results, self._stage = self._graphs[self._stage](self._feeds | {"input_ids": tokens}), Stage.LATER_STEP
        logits = results.pop("logits")
        self._feeds |= {name.replace(PRESENT, PAST): value for name, value in results.items()}
        return logits[:, -1]


def _generated(source: Feeds, prompt: Tensor, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
    steps = _Steps(source, graphs)
    return np.stack([steps.logits_after(each) for each in (to_array(prompt), *tokens.T[:-1, :, None])], 1)
