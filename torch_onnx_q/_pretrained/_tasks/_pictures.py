"""A `Prompter` makes the inputs of a vision-language model as its users do: from pictures, by its processor."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin, Qwen2VLConfig
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from torch_onnx_q._arguments._graph_spec import Feeds
from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._pretrained._tasks._examples import random_tokens, takes

Size = tuple[int, int]  # A height and a width.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # By these a processor marks the tokens of pictures.
BOUNDARY_TOKENS = ("image_start_token_id", "image_end_token_id")  # In a config. They stand around each picture.
_QUESTION, _REQUEST = "What is in these pictures?", "Describe this picture in detail."
_FEWER_TILES = {"do_image_splitting": False}


def _picture(size: Size) -> np.ndarray:
    """Return a picture with slopes and noise, in which no two patches are alike."""
    slopes = np.indices((*size, 3)).transpose(1, 2, 3, 0) @ [1.3, 0.7, 40]
    return (slopes + np.random.default_rng(size).integers(0, 60, slopes.shape)).astype(np.int64).astype(np.uint8)


@dataclasses.dataclass(frozen=True)
class Prompter:
    model: PreTrainedModel
    own: ProcessorMixin | None  # Without it, the architecture's usual image processor is fitted to the config.

    @property
    def takes_one_picture(self) -> bool:
        """Tell whether the processor puts a picture's queries before each text, as BLIP-2's does."""
        return hasattr(self.own, "num_query_tokens")

    def pixels(self, sizes: Sequence[Size], is_small: bool = True) -> Feeds:
        """Return the vision tower's inputs for one prompt with pictures of these sizes."""
        parameters = inspect.signature(self.model.base_model.get_image_features).parameters
        made = self._processed(list(map(_picture, sizes)), is_small)
        return {name: made[name] for name in parameters if name in made}

    def prompt(self, sizes: Sequence[Size], counts: Sequence[int]) -> Feeds:
        """Return the whole model's inputs. Without a processor, `counts` says how many tokens each picture takes."""
        made = self._processed(list(map(_picture, sizes)), is_small=True)
        if self.own is None:
            made = self._random_text(counts) | made
        return {name: value for name, value in made.items() if takes(self.model, name)}

    def asking(self, picture: np.ndarray, question: str) -> Feeds:
        """Return the whole model's inputs for a question about a real picture."""
        if self.own is None:
            raise UnusableCheckpoint("The model has no processor for pictures. Pass its own as tokenizer=.")
        made = self._processed([picture], is_small=True, question=question or _REQUEST)
        return {name: value for name, value in made.items() if takes(self.model, name)}

    def _processed(self, pictures: list[np.ndarray], is_small: bool, question: str = _QUESTION) -> Feeds:
        try:
            images = self.own.image_processor if self.own else _usual_image_processor(self.model.config)
            settings = {name: value for name, value in _FEWER_TILES.items() if is_small and hasattr(images, name)}
            if self.own is None:
                made = images(pictures, return_tensors="pt", **settings)
            else:
                text = question if self.takes_one_picture else _text_for(self.own, len(pictures), question)
                made = self.own(text=[text], images=[pictures], return_tensors="pt", **settings)
        except Exception as error:
            raise UnusableCheckpoint(
                f"No example picture can be made for {type(self.model).__name__}. Pass its processor as tokenizer=, "
                f"or pass the model and example inputs to export(). {summarize(error)}"
            ) from error
        tensors = {name: value for name, value in made.items() if isinstance(value, Tensor)}
        return {
            name: value.to(self.model.device, self.model.dtype if value.is_floating_point() else None)
            for name, value in tensors.items()
        }

    def _random_text(self, counts: Sequence[int]) -> Feeds:
        config = self.model.config
        special = [value for name, value in vars(config).items() if "token" in name]
        words = [word for word in random_tokens(self.model, 64).tolist() if word not in special]
        named = (getattr(config, name, None) for name in ("vision_start_token_id", *BOUNDARY_TOKENS))
        size, tokens = config.get_text_config().vocab_size, words[:3]
        first, start, end = ([token] if isinstance(token, int) and token < size else [] for token in named)
        for number, count in enumerate(counts, 1):
            tokens += (first or start) + [config.image_token_id] * count + end + words[3 * number : 3 * number + 3]
        ids = torch.tensor([tokens], device=self.model.device)
        types = dict.fromkeys(TOKEN_TYPES, (ids == config.image_token_id).long())
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **types}


def _text_for(processor: ProcessorMixin, pictures: int, question: str) -> str:
    if not processor.chat_template:
        return f"{processor.image_token} " * pictures + question
    content = [*[{"type": "image"}] * pictures, {"type": "text", "text": question}]
    return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


def _usual_image_processor(config: PreTrainedConfig) -> BaseImageProcessor:
    """Fit an image processor to a config. A type that names none uses a relative's, or else mostly Qwen2-VL's."""
    processor = PROCESSOR_MAPPING_NAMES.get(config.model_type)
    relatives = (
        kind for kind in IMAGE_PROCESSOR_MAPPING if PROCESSOR_MAPPING_NAMES.get(kind.model_type, "") == processor
    )
    kinds = IMAGE_PROCESSOR_MAPPING[
        type(config) if type(config) in IMAGE_PROCESSOR_MAPPING else next(relatives, Qwen2VLConfig)
    ]
    kind = (kinds.get("pil") or kinds["torchvision"]) if isinstance(kinds, Mapping) else next(filter(None, kinds))
    vision, usual = getattr(config, "vision_config", config), kind().to_dict()
    fitted = {
        "patch_size": getattr(vision, "patch_size", None),
        "temporal_patch_size": getattr(vision, "temporal_patch_size", None),
        "merge_size": getattr(vision, "spatial_merge_size", None),
    }
    side = np.max(getattr(vision, "image_size", None) or 0).item()
    for name in ("size", "crop_size", "max_image_size"):
        # Both edges together give a range of areas, which any tower of that kind takes.
        if side and isinstance(usual.get(name), Mapping) and not {"shortest_edge", "longest_edge"} <= set(usual[name]):
            fitted[name] = dict.fromkeys(usual[name], side)
    return kind(**{name: value for name, value in fitted.items() if value and name in usual})
