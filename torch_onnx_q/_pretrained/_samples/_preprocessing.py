"""A `Preprocessor` makes a model's inputs from a sample, with the tokenizer and the settings of its folder."""

import dataclasses
import functools
import pathlib
from collections.abc import Sequence

import torch
import transformers
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedTokenizerBase, ProcessorMixin, SequenceFeatureExtractor

from torch_onnx_q._arguments._graph_spec import Feeds
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._samples._reading import Kind, Sample
from torch_onnx_q._pretrained._tokenizers import Tokenizer

_LONGEST_TEXT = 128  # Tokens.


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    folder: pathlib.Path
    saved: Tokenizer | None
    positions: int | None  # The most that the model has.

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        own = getattr(self.saved, "tokenizer", None) if isinstance(self.saved, ProcessorMixin) else self.saved
        if not isinstance(own, PreTrainedTokenizerBase):
            raise UnusableCheckpoint("The model has no tokenizer. Pass one as tokenizer=.")
        return own

    @functools.cached_property
    def _of_pictures(self) -> BaseImageProcessor:
        self._require_settings("image processor")
        return transformers.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @functools.cached_property
    def _of_sounds(self) -> SequenceFeatureExtractor:
        self._require_settings("feature extractor")
        return transformers.AutoFeatureExtractor.from_pretrained(self.folder, trust_remote_code=False)

    def _require_settings(self, what: str) -> None:
        if not any(self.folder.glob("*processor_config.json")):
            raise UnusableCheckpoint(f"The model has no {what}. Pass its own as tokenizer=.")

    def _tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, verbose=False)["input_ids"]

    def windows(self, text: str) -> list[Tensor]:
        """Cut a text into batches of one for a decoder. Each starts as the text does, as with a start token."""
        tokens, size = self._tokens(text), min(_LONGEST_TEXT, self.positions or _LONGEST_TEXT)
        start = [token for token in tokens[:1] if token == self.tokenizer.bos_token_id]
        step = size - len(start)
        windows = (start + tokens[first : first + step] for first in range(len(start), len(tokens), step))
        return [torch.tensor([window]) for window in windows if len(window) > 1]

    def inputs(self, sample: Sample, names: Sequence[str]) -> Feeds:
        """Return these inputs for a batch of one."""
        if sample.kind is Kind.TEXT:
            longest = min(_LONGEST_TEXT, self.tokenizer.model_max_length, (self.positions or 1000) - 2)
            wanted = {"return_token_type_ids": True, "return_attention_mask": True}
            made = self.tokenizer(sample.text, truncation=True, max_length=longest, return_tensors="pt", **wanted)
        elif sample.kind is Kind.PICTURE:
            made = self._of_pictures(sample.picture(), return_tensors="pt")
        else:
            rate, masks = self._of_sounds.sampling_rate, "attention_mask" in names
            made = self._of_sounds(
                sample.sound(rate), sampling_rate=rate, return_attention_mask=masks, return_tensors="pt"
            )
        if missing := [name for name in names if name not in made]:
            raise UnusableCheckpoint(
                f"The model takes '{missing[0]}', which a {sample.kind.name.lower()} does not give."
            )
        return {name: made[name] if made[name].is_floating_point() else made[name].long() for name in names}

    def text_of(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)
