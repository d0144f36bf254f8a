"""A model that generates from pictures and text gets a vision graph, an embedding graph and a decoder."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import BATCH, LENGTH, Feeds, GraphSpec, Input, Role, Stage
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._model_state._streams import agree
from torch_onnx_q._pretrained._samples import Kind, Preprocessor, Sample
from torch_onnx_q._pretrained._tasks._decoder import Decoder, decoded
from torch_onnx_q._pretrained._tasks._decoder_calls import Generating, cache_name, generating_part, positions_of
from torch_onnx_q._pretrained._tasks._embeddings import (
    DEEP_FEATURES,
    DEEP_MASK,
    PER_LAYER,
    SHIFTS,
    Columns,
    Embedding,
    PlainVision,
    RowCaller,
    Vision,
)
from torch_onnx_q._pretrained._tasks._examples import Logits, arrays_of, outputs_of, takes
from torch_onnx_q._pretrained._tasks._pictures import BOUNDARY_TOKENS, TOKEN_TYPES, Prompter
from torch_onnx_q._pretrained._tasks._received import Received, UpToTheLanguageModel, are_alike, entry_of, sees_ahead
from torch_onnx_q._pretrained._tasks._task import ANSWERED_TOKENS, GENERATED_TOKENS, Arrays, Generation, Graphs, Trial
from torch_onnx_q._pretrained._tasks._vision_inputs import by_picture, can_be_split, vision_inputs
from torch_onnx_q._tensor_tools._measures import to_array
from torch_onnx_q._text._log import tolerated

_SIZES, _LARGE = ((96, 160), (200, 128)), (900, 1400)  # Of the pictures.
_FEATURES = "image_features"
_NO_PROCESSOR = "The folder has no processor for pictures. Pass the model's own as tokenizer=, or save it there."


class VisionLanguage(Decoder):
    @staticmethod
    def takes(model: PreTrainedModel) -> bool:
        is_a_decoder = model.can_generate() and not model.config.is_encoder_decoder
        return is_a_decoder and hasattr(model.base_model, "get_image_features")

    def graphs(self) -> list[GraphSpec]:
        model = self.model
        if not isinstance(getattr(model.config, "image_token_id", None), int) or not takes(model, "inputs_embeds"):
            raise self._refusal("puts its pictures elsewhere than in the place of one image token")
        self._prompter = prompter = Prompter(model, self.processor.own)
        sizes = _SIZES[:1] if prompter.takes_one_picture else _SIZES
        self._pixels = prompter.pixels(sizes)
        self._vision = inputs = self._vision_inputs()
        plain = Vision(model, list(inputs), Columns(0))
        self._counts = counts = (
            [len(outputs_of(plain, prompter.pixels([size]))) for size in sizes] if prompter.own is None else []
        )
        self._prompt = prompter.prompt(sizes, counts)
        marks_the_prompt = self._marks_the_prompt()
        received = self._received(self._prompt)
        self._columns = dataclasses.replace(self._columns_for(received), marks_the_prompt=marks_the_prompt)

        vision = Vision(model, list(inputs), self._columns)
        pictures = by_picture(self._pixels, inputs)
        self._features = torch.cat([outputs_of(vision, each) for each in pictures])
        self._columns = columns = self._with_own_embeddings(received["inputs_embeds"][0][0])
        self.caller = RowCaller(None, columns)
        (decoder,) = super().graphs()
        self._refuse_other_arguments(decoder, received)
        decoder = dataclasses.replace(decoder, picture_mark=columns.width - 1 if columns.token_types else None)
        inputs = {name: dataclasses.replace(each, example=pictures[0][name]) for name, each in inputs.items()}
        seeing = GraphSpec(Stage.VISION, vision, inputs, [_FEATURES], samples=pictures)
        return [*(self._apart(seeing) if self.capabilities.runs_in_a_browser else (seeing, self._embedding())), decoder]

    def _apart(self, vision: GraphSpec) -> tuple[GraphSpec, GraphSpec]:
        """Return graphs for pictures and for text that do not meet, as transformers.js joins their rows itself."""
        if self._columns.per_layer:
            raise self._refusal("embeds its tokens for each layer, which target='web' does not cover")
        if (
            self._columns.adds_features
            or self._columns.boundaries
            or self._columns.marks_the_prompt
            or self._columns.marked
        ):
            raise self._refusal("changes its text's embeddings beside a picture, which target='web' does not cover")
        sizes = vision.name_of(Role.PICTURE_SIZES)
        if sizes:  # That library takes pictures of one size only.
            self._pixels = self._prompter.pixels(_SIZES[:1] * 2)
            self._prompt = self._prompter.prompt(_SIZES[:1] * 2, self._counts[:1] * 2)
        samples = [_as_in_a_browser(self._prompter.pixels([size]), sizes) for size in _SIZES] if sizes else []
        samples = samples or [_as_in_a_browser(each, sizes) for each in vision.samples]
        inputs = {name: dataclasses.replace(vision.inputs[name], example=each) for name, each in samples[0].items()}
        module = PlainVision(self.model, list(inputs), self._columns, sizes)
        tokens = Input(self._prompt["input_ids"].repeat(2, 1), {0: BATCH, 1: LENGTH})
        return (
            GraphSpec(Stage.VISION, module, inputs, [_FEATURES], samples=samples),
            GraphSpec(Stage.EMBEDDING, Embedding(self.model, self._columns), {"input_ids": tokens}, ["inputs_embeds"]),
        )

    def _refusal(self, reason: str) -> UnusableCheckpoint:
        return UnusableCheckpoint(
            f"{type(self.model).__name__} {reason}. Export its language model alone, or pass inputs to export()."
        )

    def _vision_inputs(self) -> dict[str, Input]:
        singles = [self._prompter.pixels([size], is_small=False) for size in (*_SIZES, _LARGE)]
        if not self._pixels:
            raise self._refusal("takes no pixels from its processor")
        if any(each.keys() != self._pixels.keys() for each in singles):
            raise self._refusal("takes further inputs for some sizes of picture")
        if not can_be_split(inputs := vision_inputs(self._pixels, singles)):
            raise self._refusal("takes its pictures in a form that cannot be split into single ones")
        return inputs

    def _received(self, prompt: Feeds) -> Received:
        return outputs_of(UpToTheLanguageModel(Logits(self.model, list(prompt))), prompt)

    def _marks_the_prompt(self) -> bool:
        """Tell whether all tokens of a prompt see each other, as in PaliGemma. If so, give them their type, 0."""
        types = {name: self._prompt[name] * 0 for name in TOKEN_TYPES if name in self._prompt}
        with tolerated("the model needs the types of its pictures' tokens", UnusableCheckpoint):
            if types and sees_ahead(self._received(self._prompt | types)):
                self._prompt |= types
                return True
        return False

    def value_after_a_prompt(self, name: str) -> int:
        return int(self._columns.marks_the_prompt) if name in TOKEN_TYPES else super().value_after_a_prompt(name)

    def continuing(self, reference: nn.Module, prompt: Feeds, tokens: Tensor, is_real_text: bool) -> Trial:
        if self._columns.marks_the_prompt:  # Or each token of a text would see the one that it is to predict.
            prompt = prompt | {self._columns.token_types: torch.zeros_like(prompt["input_ids"])}
        return super().continuing(reference, prompt, tokens, is_real_text)

    def _with_own_embeddings(self, received: Tensor) -> Columns:
        """Find the tokens of the prompt whose embeddings the model makes in another way than ours so far."""
        tokens, config, hidden = self._prompt["input_ids"][0], self.model.config, self._columns.hidden
        text = self._embedded(tokens[None], self._features[:0])[0][0, :, :hidden]
        is_picture, features = tokens == config.image_token_id, self._features[:, :hidden]
        adds_features = False
        if len(features) == is_picture.sum():
            rest = received[is_picture] - features
            adds_features = bool((rest - text[is_picture]).norm() < rest.norm() / 10)
        boundaries = {
            token: received[tokens == token][0]
            for token in (getattr(config, name, -1) for name in BOUNDARY_TOKENS)
            if token in tokens.tolist() and not agree([received[tokens == token]], [text[tokens == token]])
        }
        return dataclasses.replace(self._columns, adds_features=adds_features, boundaries=boundaries)

    def _columns_for(self, received: Received) -> Columns:
        """Find what the language model gets beside embeddings."""
        if "inputs_embeds" not in received:
            raise self._refusal("does not give embeddings to a language model")
        (embeddings,), prompt = received["inputs_embeds"], self._prompt
        columns = Columns(embeddings.shape[2], len(received.get(DEEP_FEATURES, ())), replaced=self._replaced_tokens())
        if PER_LAYER in received:
            columns = dataclasses.replace(columns, per_layer=received[PER_LAYER][0].shape[2:])
        if "image_grid_thw" in prompt and [each.shape[:-2] for each in received.get("position_ids", ())] == [(3,)]:
            tokens = int((prompt["input_ids"] == self.model.config.image_token_id).sum())
            patches = int(prompt["image_grid_thw"].prod(1).sum())
            # Rounded up, since a model may add a token to each row of a picture.
            columns = dataclasses.replace(columns, merge=math.ceil(math.sqrt(patches / tokens)))
        name = next((name for name in TOKEN_TYPES if name in prompt), "")
        if not (name and sees_ahead(received)):
            return columns
        marked = set(prompt["input_ids"][prompt[name] == 1].tolist())
        if marked != {self.model.config.image_token_id}:  # The prompt may lack some of those that the processor marks.
            marked |= set(getattr(self._prompter.own, "image_token_ids", ()))
        return dataclasses.replace(
            columns, token_types=name, marked=sorted(marked - {self.model.config.image_token_id})
        )

    def _replaced_tokens(self) -> dict[int, int]:
        """Find the placeholders that the model embeds as padding, or that lie beyond its vocabulary."""
        config, text = self.model.config, self.model.config.get_text_config(decoder=True)
        padding = getattr(text, "pad_token_id", None) or 0
        tokens = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        wrapper = UpToTheLanguageModel(Logits(self.model, ["input_ids"]))

        def embedding_of(token: int) -> list[Tensor]:
            with tolerated("the model takes no placeholder without its features", UnusableCheckpoint):
                return outputs_of(wrapper, {"input_ids": self._prompt["input_ids"].new_tensor([[token]])})[
                    "inputs_embeds"
                ]
            return []

        beyond = {config.image_token_id: 0} if config.image_token_id >= text.vocab_size else {}
        return beyond | {each: padding for each in tokens if each and agree(embedding_of(each), embedding_of(padding))}

    def _refuse_other_arguments(self, decoder: GraphSpec, received: Received) -> None:
        """Refuse the model unless the three graphs give its language model just what it gives that itself."""
        tokens, mask = self._prompt["input_ids"], self._prompt["attention_mask"]
        rows, *shifts = self._embedded(tokens, self._features)
        positions = [positions_of(mask, tokens.shape[1]) + offsets for offsets in shifts[:1]]
        feeds = dict(zip(decoder.inputs, (rows, mask, *positions))) | self.state_for(1, 0)
        ours = outputs_of(UpToTheLanguageModel(decoder.module), feeds)
        if DEEP_MASK in received:
            is_picture = received[DEEP_MASK][0]
            deep = [each[is_picture.flatten()] for each in ours[DEEP_FEATURES]]
            ours |= {DEEP_MASK: [is_picture], DEEP_FEATURES: deep}
        passed_on = {name for name in self._prompt if not takes(entry_of(self.model), name)}
        for name in received.keys() - {cache_name(generating_part(self.model)), *passed_on}:
            if not are_alike(ours.get(name, []), received[name]):
                raise self._refusal(f"makes the '{name}' of its language model in a way of its own")

    def _embedded(self, tokens: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        return outputs_of(Embedding(self.model, self._columns), {"input_ids": tokens, _FEATURES: features})

    def inputs_for(self, tokens: Tensor, mask: Tensor) -> dict[str, Input]:
        rows, *positions = self._embedded(tokens, self._features[:0])
        text, mask_input = super().inputs_for(tokens, mask).values()
        inputs = {"inputs_embeds": dataclasses.replace(text, example=rows), "attention_mask": mask_input}
        if positions:
            counted = positions_of(mask, tokens.shape[1]).repeat(3, 1, 1)
            inputs["position_ids"] = Input(counted, {1: BATCH, 2: LENGTH}, Role.POSITIONS)
        return inputs

    def _embedding(self) -> GraphSpec:
        tokens, features = self._prompt["input_ids"].repeat(2, 1), torch.cat([self._features] * 2)
        inputs = {"input_ids": Input(tokens, {0: BATCH, 1: LENGTH}), _FEATURES: Input(features, {0: "image_tokens"})}
        samples = [
            {"input_ids": tokens, _FEATURES: features},
            {"input_ids": tokens[:1, -1:], _FEATURES: features[:0]},
        ]
        outputs = ["inputs_embeds", *(SHIFTS if self._columns.merge else ())]
        return GraphSpec(Stage.EMBEDDING, Embedding(self.model, self._columns), inputs, outputs, samples=samples)

    def notes(self, has_fused_cache: bool) -> list[str]:
        return super().notes(has_fused_cache) + ([_NO_PROCESSOR] if self.processor.own is None else [])

    def generation(self) -> Generation:
        module = Generating(self.model, list(self._prompt), GENERATED_TOKENS)
        return Generation(module, self._prompt, functools.partial(self.generated, self._prompt))

    def trials(self, reference: nn.Module, preprocessor: Preprocessor, sample: Sample) -> Iterator[Trial]:
        if sample.kind is Kind.TEXT:
            yield from super().trials(reference, preprocessor, sample)
            return
        prompt = self.fitted(self._prompter.asking(np.asarray(sample.picture()), sample.text), reference)
        answering = Generating(
            reference, list(prompt), ANSWERED_TOKENS, eos_token_id=self.model.generation_config.eos_token_id
        )
        yield self.continuing(reference, prompt, outputs_of(answering, prompt).argmax(-1), is_real_text=False)

    def generated(self, prompts: Feeds, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
        pixels = {name: prompts[name] for name in self._pixels if name in prompts}
        if self.capabilities.runs_in_a_browser:
            return self._generated_apart(prompts, pixels, graphs, tokens)
        calls = [pixels] if pixels else []
        if pixels and not self.capabilities.loads_merged_graphs:
            calls = by_picture(pixels, self._vision)
        results = (graphs[Stage.VISION](arrays_of(each))[_FEATURES] for each in calls)
        features, start = np.concatenate([to_array(self._features[:0]), *results]), np.zeros((1, 1), np.int64)

        def embedded(input_ids: np.ndarray, features: np.ndarray) -> Arrays:
            new, length = graphs[Stage.EMBEDDING]({"input_ids": input_ids, _FEATURES: features}), input_ids.shape[1]
            if self._columns.merge:
                offsets, deltas = (new[name] for name in SHIFTS)
                new["position_ids"] = start + np.arange(length) + offsets
                start[...] += length + deltas
            return new

        feeds = arrays_of(prompts | self.state_for(1, 0))
        feeds |= embedded(feeds["input_ids"], features)
        return decoded(graphs, feeds, tokens, functools.partial(embedded, features=features[:0]))

    def _generated_apart(self, prompts: Feeds, pixels: Feeds, graphs: Graphs, tokens: np.ndarray) -> np.ndarray:
        """Join the rows and count the positions as transformers.js does, with the model's own count."""
        feeds = arrays_of(prompts | self.state_for(1, 0))
        feeds |= graphs[Stage.EMBEDDING](feeds)
        if pixels:
            features = graphs[Stage.VISION](arrays_of(_as_in_a_browser(pixels, "")))[_FEATURES]
            feeds["inputs_embeds"][feeds["input_ids"] == self.model.config.image_token_id] = features
        positions = np.tile(np.arange(feeds["input_ids"].shape[1]), (3, 1, 1))
        if self._columns.merge and pixels:
            vision = Vision(self.model, list(pixels), self._columns)
            rows = torch.cat([outputs_of(vision, each) for each in by_picture(pixels, self._vision)])
            positions += to_array(self._embedded(prompts["input_ids"], rows)[1])
        later = itertools.count(positions.max() + 1)

        def embedded(input_ids: np.ndarray) -> Arrays:
            return graphs[Stage.EMBEDDING]({"input_ids": input_ids}) | {"position_ids": np.full((3, 1, 1), next(later))}

        return decoded(graphs, feeds | {"position_ids": positions}, tokens, embedded)


def _as_in_a_browser(pixels: Feeds, sizes: str) -> Feeds:
    """Return the inputs that transformers.js gives: no sizes of pictures, and a mask of booleans."""
    return {name: each.bool() if name.endswith("_mask") else each for name, each in pixels.items() if name != sizes}
