"""A `Checkpoint` loads a model, and the files that belong beside it, from a folder or the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pathlib
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers import PreTrainedModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._pretrained import _accounting
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._pretrained._tasks._encoder_inputs import Processor
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import HUB

QUANTIZE_FIRST = "Quantize it first, or export a float model with optimum."
# By `quant_method`: a module that transformers needs for it, and the package that has the module.
_LIBRARIES = {
    "auto-round": ("auto_round", "auto-round"),
    "awq": ("gptqmodel", "gptqmodel"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
    "compressed-tensors": ("compressed_tensors", "compressed-tensors"),
    "gptq": ("gptqmodel", "gptqmodel optimum"),
    "hqq": ("hqq", "hqq"),
    "quanto": ("optimum.quanto", "optimum-quanto"),
    "quark": ("quark", "amd-quark"),
    "torchao": ("torchao", "torchao"),
}
# What describes the inputs and the pooling. They are copied as they are.
_SETTINGS = (
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
_OF_A_STAGE = ("config.json", "model.safetensors", "pytorch_model.bin")  # Such as the pooling of sentence-transformers.
_TOKENIZERS = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    place: str  # A folder, or a name on the Hub.
    may_download: bool
    trust_remote_code: bool

    @classmethod
    def named(cls, source: str, trust_remote_code: bool) -> Checkpoint:
        if source.startswith(HUB):
            return cls(source.removeprefix(HUB), True, trust_remote_code)
        if not os.path.isdir(source):
            raise UnusableCheckpoint(
                f"'{source}' is not a folder. For a model on the Hub, write {HUB}organisation/name."
            )
        if not os.path.isfile(os.path.join(source, "config.json")):
            raise UnusableCheckpoint(f"'{source}' has no config.json. Give the folder that save_pretrained() wrote.")
        return cls(source, False, trust_remote_code)

    @property
    def _access(self) -> dict[str, bool]:
        return {"local_files_only": not self.may_download, "trust_remote_code": self.trust_remote_code}

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except UnusableCheckpoint:
            raise
        except Exception as error:
            raise UnusableCheckpoint(f"{what} of '{self.place}' cannot be loaded. {summarize(error)}") from error

    def load(self) -> PreTrainedModel:
        with self._explained("The config.json"):
            fields, _ = transformers.PreTrainedConfig.get_config_dict(self.place, **self._access)
            method, kind = self._quantization_of(fields), self._class_for(fields)
        generation = self._json("generation_config.json")
        if library := _LIBRARIES.get(method):
            require(*library, f"'{self.place}'")
        require("accelerate", "accelerate", f"'{self.place}'")
        with self._explained("The model"):
            model, found = kind.from_pretrained(self.place, device_map="cpu", output_loading_info=True, **self._access)
        if missing := sorted(found["missing_keys"]):
            raise UnusableCheckpoint(
                f"'{self.place}' lacks {len(missing)} of the model's tensors, such as '{missing[0]}', and transformers "
                "would make them up. Save the checkpoint again, or load it yourself and pass the model."
            )
        _accounting.refuse_lost_tensors(self.place, model, found["unexpected_keys"], self._weight_files())
        if generation is not None and model.can_generate():  # transformers overlooks a file that it cannot read.
            with self._explained("The generation_config.json"):
                model.generation_config = transformers.GenerationConfig.from_dict(generation)
        return model.eval()

    def _weight_files(self) -> list[str]:
        index = self._json("model.safetensors.index.json")
        names = ["model.safetensors"] if self._file("model.safetensors") or not index else index["weight_map"].values()
        return [file for name in sorted(set(names)) if (file := self._file(name)) is not None]

    def _json(self, name: str) -> dict[str, Any] | None:
        if (file := self._file(name)) is None:
            return None
        with self._explained(f"The {name}"):
            return dict(json.loads(pathlib.Path(file).read_bytes()))

    def has_vocabulary_of(self, model: PreTrainedModel) -> bool:
        """Tell whether a model in memory has not been given more or fewer tokens since it was loaded."""
        fields = self._json("config.json") or {}
        stored = (fields.get("text_config") or fields).get("vocab_size")
        return stored in (None, getattr(model.config.get_text_config(), "vocab_size", None))

    def processor(self, tokenizer: transformers.PreTrainedTokenizerBase | None) -> Processor:
        settings = self._json("preprocessor_config.json") if self.place else None
        if settings is None and self.place:
            parts = self._json("processor_config.json") or {}
            settings = parts.get("image_processor") or parts.get("feature_extractor")
        return Processor(getattr(tokenizer, "model_input_names", ()), settings or {})

    def _quantization_of(self, fields: Mapping[str, Any]) -> str:
        settings = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
        if not settings and fields.get("compression_config"):
            raise UnusableCheckpoint(
                f"'{self.place}' has a compression_config, which transformers no longer reads. "
                "Save it again with a recent llm-compressor."
            )
        if not settings:
            raise UnusableCheckpoint(
                f"'{self.place}' is a float checkpoint: it has no quantization_config. {QUANTIZE_FIRST}"
            )
        method = settings.get("quant_method", "bitsandbytes")
        if method not in (*_LIBRARIES, *AUTO_QUANTIZER_MAPPING):
            raise UnusableCheckpoint(
                f"'{self.place}' is quantized by '{method}', which transformers cannot load. Choose another format."
            )
        for each in (settings, self._json("quantize_config.json") or {}):  # gptqmodel's own loader reads the second.
            _accounting.refuse_unapplied_settings(self.place, method, each)
        return method

    def _class_for(self, fields: Mapping[str, Any]) -> type[PreTrainedModel]:
        name, own_code = next(iter(fields.get("architectures") or ()), ""), fields.get("auto_map") or {}
        loaders = [key for key, value in own_code.items() if key.startswith("AutoModel") and value.endswith(f".{name}")]
        if loaders and self.trust_remote_code:
            return getattr(transformers, loaders[-1])
        is_built_in = bool(name) and hasattr(transformers, name)
        if is_built_in and any(self._has_code(own_code[key]) for key in loaders):
            raise UnusableCheckpoint(
                f"'{self.place}' brings its own {name}, which may differ from that of transformers. If you trust it, "
                "add --trust-remote-code, or trust_remote_code=True. To use the other, remove 'auto_map' from its "
                "config.json, or load the model yourself and pass it."
            )
        if is_built_in:
            return getattr(transformers, name)
        if loaders:
            raise UnusableCheckpoint(
                f"'{self.place}' needs code of its own. If you trust it, add --trust-remote-code, "
                "or trust_remote_code=True."
            )
        raise UnusableCheckpoint(
            f"The task of '{self.place}' is unknown: transformers {transformers.__version__} has no architecture "
            f"'{name}'. Correct 'architectures' in its config.json, or upgrade transformers."
        )

    def _has_code(self, reference: str) -> bool:
        """Tell whether there is code for a reference, which is `module.Class`, perhaps after `organisation/name--`."""
        return "--" in reference or self._file(f"{reference.rpartition('.')[0]}.py") is not None

    def _file(self, name: str) -> str | None:
        with tolerated(f"the checkpoint has no {name}", OSError, ValueError):
            return transformers.utils.cached_file(self.place, name, local_files_only=not self.may_download)
        return None

    def tokenizer(self) -> transformers.PreTrainedTokenizerBase | None:
        if not any(map(self._file, _TOKENIZERS)):
            return None
        with self._explained("The tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(self.place, **self._access)

    def copy_settings(self, folder: pathlib.Path) -> None:
        stages = []
        if (listing := self._file("modules.json")) is not None:
            with self._explained("The modules.json"):
                paths = (stage["path"] for stage in json.loads(pathlib.Path(listing).read_bytes()))
                stages = [path for path in paths if re.fullmatch(r"\w+", path)]
        for name in (*_SETTINGS, *(f"{stage}/{name}" for stage in stages for name in _OF_A_STAGE)):
            if (file := self._file(name)) is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
