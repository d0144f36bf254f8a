"""A `GgufFile` loads a model of llama.cpp, with its tokenizer. Nothing beside the file is read."""

from __future__ import annotations

import dataclasses
import functools
import os
import pathlib

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints import _accounting
from torch_onnx_q._pretrained._checkpoints._assembly import assemble
from torch_onnx_q._pretrained._checkpoints._contents import refuse_other_shape
from torch_onnx_q._pretrained._checkpoints._gguf import _config, _files, _tensors, _tokenizer
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint, explained
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._text._paths import HUB

_NAME_ITS_FOLDER = "Name the model's float checkpoint of transformers, and add --quantize int4 or int8."


@dataclasses.dataclass(frozen=True)
class GgufFile(Checkpoint):
    name: str  # Within the folder or the repository.

    @classmethod
    def named(cls, path: str, is_on_hub: bool) -> GgufFile:
        if not is_on_hub:
            return cls(os.path.dirname(path) or os.curdir, False, False, os.path.basename(path))
        if path.count("/") < 2:
            raise UnusableCheckpoint(f"Name a file of the repository, as in {HUB}organisation/name/model.gguf.")
        organisation, repository, name = path.split("/", 2)
        return cls(f"{organisation}/{repository}", True, False, name)

    @functools.cached_property
    def _files(self) -> _files.Files:
        return _files.open_files(self.name, self.file)

    def load(self) -> PreTrainedModel:
        require("accelerate", "accelerate", f"'{self.name}'")
        with explained("The model", self.name):
            return self._load()

    def load_float(self) -> PreTrainedModel:
        raise UnusableCheckpoint(
            f"'{self.name}' is a GGUF file. If it is quantized, export it without --quantize. {_NAME_ITS_FOLDER}"
        )

    def pools(self) -> bool:
        return False

    def _load(self) -> PreTrainedModel:
        fields, (floats, narrow) = self._files.fields, _tensors.split_by_type(self._files.tensors)
        if (architecture := fields.get("general.architecture")) not in _config.ARCHITECTURES:
            raise UnusableCheckpoint(
                f"'{self.name}' has the architecture '{architecture}'. GGUF files are read for "
                f"{', '.join(_config.ARCHITECTURES)}. Choose a checkpoint in another format."
            )
        if not any(_tensors.is_quantized(kind) for kind, _ in narrow.values()):
            raise UnusableCheckpoint(f"'{self.name}' is a float checkpoint: no tensor is quantized. {_NAME_ITS_FOLDER}")
        prefix, rows = f"{architecture}.", {tensor.name: len(tensor.data) for tensor in self._files.tensors}
        if "token_embd.weight" not in rows:
            raise UnusableCheckpoint(f"'{self.name}' lacks the tensor 'token_embd.weight'. Convert the model again.")
        settings = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
        known = {"vocab_size": rows["token_embd.weight"], "tie_word_embeddings": "output.weight" not in rows}
        known_tokens = _tokenizer.special_tokens(fields)
        kind, config = _config.config_of(architecture, _config.Metadata(settings, floats), known | known_tokens)
        divisors = floats.pop("rope_freqs.weight", None)  # Llama 3 stores its scaling of rotary embeddings like this.
        with torch.device("meta"):
            outline = kind(config)
        model, found = assemble(kind, config, _tensors.contents_for(outline, architecture, floats, narrow), self.name)
        _accounting.refuse_lost_tensors(self.name, found, {})
        if divisors is not None:
            rotary = model.get_submodule("model.rotary_emb")
            refuse_other_shape("rope_freqs.weight", divisors.shape, rotary.inv_freq.shape)
            rotary.inv_freq = rotary.inv_freq / divisors
        model.generation_config = GenerationConfig(**known_tokens)
        return model.eval()

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if "tokenizer.ggml.tokens" not in self._files.fields:
            return None
        with explained("The tokenizer", self.name):
            return _tokenizer.tokenizer_of(self._files.first)

    def processor(self, tokenizer: PreTrainedTokenizerBase | None) -> Processor:
        return Processor(getattr(tokenizer, "model_input_names", ()))

    def copy_settings(self, folder: pathlib.Path) -> None:
        """Copy nothing, since the files beside a GGUF file may be another model's."""
