"""An `Adapter` is a folder of PEFT. It is loaded beside the quantized layers of its base, and never merged."""

import dataclasses
import functools
import os
import pathlib

from torch import nn
from transformers import PreTrainedTokenizerBase

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._folder import Folder
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint, explained
from torch_onnx_q._pretrained._checkpoints._shards import tensors_of
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._pretrained._tasks._encoder_inputs import Processor

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclasses.dataclass(frozen=True)
class Adapter(Checkpoint):
    @functools.cached_property
    def _base(self) -> Folder:
        name = (self.json(ADAPTER_CONFIG) or {}).get("base_model_name_or_path") or ""
        base = Folder(name, self.may_download and not os.path.isdir(name), self.trust_remote_code)
        if not name or not base.file("config.json"):
            raise UnusableCheckpoint(
                f"The base model of '{self.place}' is '{name}', which is not on this machine. Download it, or correct "
                f"base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        return base

    def load(self) -> nn.Module:
        require("peft", "peft", f"'{self.place}'")
        import peft

        stored = tensors_of(self, _WEIGHTS)
        if self._base.is_float():
            raise UnusableCheckpoint(
                f"The base model of '{self.place}' is the float checkpoint '{self._base.place}', and PEFT does not "
                "record how it was quantized for training. Load it as you did then, save it with save_pretrained(), "
                f"and put that folder in {ADAPTER_CONFIG} as base_model_name_or_path."
            )
        base = self._base.load()
        with explained("The adapter", self.place):
            folder = os.path.dirname(self.file(ADAPTER_CONFIG) or "")
            model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
            taken = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
        own = {name.replace(".default", "") for name in model.state_dict()}  # It may have saved a whole embedding.
        if lost := sorted((taken - stored.keys()) | (stored.keys() - taken - own)):
            raise UnusableCheckpoint(
                f"The tensors of '{self.place}' do not fit its base model, such as '{lost[0]}', so the file would be "
                f"another model. Correct {ADAPTER_CONFIG}."
            )
        return model.eval()

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return super().tokenizer() or self._base.tokenizer()

    def processor(self, tokenizer: PreTrainedTokenizerBase | None) -> Processor:
        own = super().processor(tokenizer)
        return own if own.settings else self._base.processor(tokenizer)

    def copy_settings(self, folder: pathlib.Path) -> None:
        self._base.copy_settings(folder)
        super().copy_settings(folder)
