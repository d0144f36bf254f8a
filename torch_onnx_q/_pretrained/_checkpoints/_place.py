"""A `Checkpoint` reads the files that belong beside a model, from a folder or the Hugging Face Hub."""

import contextlib
import dataclasses
import json
import pathlib
import re
import shutil
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._sentences import kinds_of_stages, pools
from torch_onnx_q._pretrained._tasks._vision_language import VisionLanguage
from torch_onnx_q._pretrained._tokenizers import Tokenizer
from torch_onnx_q._text._log import tolerated

QUANTIZE_FIRST = 'Add --quantize int4 or int8, which is quantize="int4" in Python.'
QUANTIZED_ALREADY = "is quantized already. Export it without --quantize, or name its float model."
# What describes the inputs and the pooling. They are copied as they are.
_SETTINGS = (
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_OF_A_STAGE = ("config.json", "model.safetensors", "pytorch_model.bin")  # Such as the pooling of sentence-transformers.
_TOKENIZERS = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


@contextlib.contextmanager
def explained(what: str, place: str) -> Iterator[None]:
    """Turn an error of another library into a refusal that names what was being loaded."""
    try:
        yield
    except UnusableCheckpoint:
        raise
    except Exception as error:
        raise UnusableCheckpoint(f"{what} of '{place}' cannot be loaded. {summarize(error)}") from error


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    place: str  # A folder, or a name on the Hub.
    may_download: bool
    trust_remote_code: bool

    def load(self) -> nn.Module:
        """Return the model with its codes. Each kind of checkpoint has its own way."""
        raise NotImplementedError

    def load_float(self) -> nn.Module:
        """Return a model that is not quantized yet, and refuse any other."""
        raise UnusableCheckpoint(f"'{self.place}' {QUANTIZED_ALREADY}")

    def pools(self) -> bool:
        """Tell whether sentence-transformers makes one embedding of a text with it."""
        with explained("The modules.json", self.place):
            return pools(kinds_of_stages(self.file("modules.json")))

    @property
    def access(self) -> dict[str, bool]:
        return {"local_files_only": not self.may_download, "trust_remote_code": self.trust_remote_code}

    def file(self, name: str) -> str | None:
        with tolerated(f"the checkpoint has no {name}", OSError, ValueError):
            return transformers.utils.cached_file(self.place, name, local_files_only=not self.may_download)
        return None

    def json(self, name: str) -> dict[str, Any] | None:
        if (file := self.file(name)) is None:
            return None
        with explained(f"The {name}", self.place):
            return dict(json.loads(pathlib.Path(file).read_bytes()))

    def generation_config(self) -> transformers.GenerationConfig | None:
        """Read the settings for generation. transformers overlooks a file that it cannot read."""
        fields = self.json("generation_config.json")
        with explained("The generation_config.json", self.place):
            return None if fields is None else transformers.GenerationConfig.from_dict(fields)

    def has_vocabulary_of(self, model: PreTrainedModel) -> bool:
        """Tell whether a model in memory has not been given more or fewer tokens since it was loaded."""
        fields = self.json("config.json") or {}
        stored = (fields.get("text_config") or fields).get("vocab_size")
        return stored in (None, getattr(model.config.get_text_config(), "vocab_size", None))

    def processor(self, tokenizer: Tokenizer | None) -> Processor:
        settings = self.json("preprocessor_config.json") if self.place else None
        if settings is None and self.place:
            parts = self.json("processor_config.json") or {}
            settings = parts.get("image_processor") or parts.get("feature_extractor")
        own = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
        return Processor(getattr(tokenizer, "model_input_names", ()), settings or {}, own)

    def tokenizer_for(self, model: PreTrainedModel) -> Tokenizer | None:
        """Return the tokenizer. For a model that sees, return the whole processor that holds it, if there is one."""
        if not (VisionLanguage.takes(model) and any(map(self.file, _TOKENIZERS)) and self.processor(None).settings):
            return self.tokenizer()
        with explained("The processor", self.place):
            return transformers.AutoProcessor.from_pretrained(self.place, **self.access)

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if not any(map(self.file, _TOKENIZERS)):
            return None
        with explained("The tokenizer", self.place):
            return transformers.AutoTokenizer.from_pretrained(self.place, **self.access)

    def copy_settings(self, folder: pathlib.Path) -> None:
        stages = []
        if (listing := self.file("modules.json")) is not None:
            with explained("The modules.json", self.place):
                paths = (stage["path"] for stage in json.loads(pathlib.Path(listing).read_bytes()))
                stages = [path for path in paths if re.fullmatch(r"\w+", path)]
        for name in (*_SETTINGS, *(f"{stage}/{name}" for stage in stages for name in _OF_A_STAGE)):
            if (file := self.file(name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
