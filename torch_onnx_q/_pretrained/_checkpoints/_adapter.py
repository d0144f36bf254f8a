"""An `Adapter` is a folder of PEFT. It is loaded beside the layers of its base, and not merged."""

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._folder import Folder
from torch_onnx_q._pretrained._checkpoints._place import Checkpoint, explained
from torch_onnx_q._pretrained._checkpoints._shards import tensors_of
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._requirements import require

ADAPTER_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_CHANGE_THE_BASE = ("olora", "pissa", "corda", "loftq")


@contextlib.contextmanager
def _with_empty_weights(model: PreTrainedModel) -> Iterator[None]:
    """Give a weight to each linear layer that has only packed codes, since PEFT asks it for the type."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and not hasattr(layer, "weight")]
    for layer in layers:
        vars(layer)["weight"] = torch.empty(0, dtype=model.dtype)
    yield
    for layer in layers:
        del vars(layer)["weight"]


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
        return self._on(lambda: self._quantized_as_for_training() if self._base.is_float() else self._base.load())

    def load_float(self) -> nn.Module:
        return self._on(self._base.load_float)

    def _on(self, load_base: Callable[[], PreTrainedModel]) -> nn.Module:
        require("peft", "peft", f"'{self.place}'")
        import peft

        stored = tensors_of(self, _WEIGHTS)
        self._refuse_unsupported_settings(stored)
        base = load_base()
        if (generation := self.generation_config()) is not None:
            base.generation_config = generation
        with explained("The adapter", self.place), _with_empty_weights(base):
            folder = os.path.dirname(self.file(ADAPTER_CONFIG) or "")
            model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
            taken = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
        own = {name.replace(".default", "") for name in model.state_dict()}  # It may have saved a whole embedding.
        if lost := sorted((taken - stored.keys()) | (stored.keys() - taken - own)):
            raise UnusableCheckpoint(
                f"The tensors of '{self.place}' do not fit its base model, such as '{lost[0]}', so the file would be "
                f"another model. Check {ADAPTER_CONFIG}. A quantized layer cannot be among its modules_to_save."
            )
        return model.eval()

    def _quantized_as_for_training(self) -> PreTrainedModel:
        """Load a float base as QLoRA did. bitsandbytes needs no data, so the same settings give the same codes."""
        settings = (self.json("config.json") or {}).get("quantization_config") or {}
        if settings.get("quant_method") != "bitsandbytes":
            raise UnusableCheckpoint(
                f"The base model of '{self.place}' is the float checkpoint '{self._base.place}', and PEFT does not "
                "record how it was quantized for training. Load it with bitsandbytes as you did then, and call "
                f"model.config.save_pretrained('{self.place}') to record that. "
                "If it was trained in float, add --quantize."
            )
        require("bitsandbytes", "bitsandbytes", f"'{self.place}'")
        return self._base.load_with_bitsandbytes(Folder(self.place, self.may_download, self.trust_remote_code))

    def _refuse_unsupported_settings(self, stored: Collection[str]) -> None:
        settings = self.json(ADAPTER_CONFIG) or {}
        start = str(settings.get("init_lora_weights"))
        reasons = {
            "is a DoRA, which needs its base's weights in float": settings.get("use_dora"),
            f"was started by '{start}', which changes its base's weights": start.startswith(_CHANGE_THE_BASE),
            "adapts experts, which PEFT does only on floats": any(".experts." in name for name in stored),
            "names a revision of its base": settings.get("revision") not in (None, "main"),
        }
        if reason := next((reason for reason, applies in reasons.items() if applies), None):
            raise UnusableCheckpoint(
                f"The adapter '{self.place}' {reason}. Load it with its base yourself, merge and quantize it if need "
                "be, and pass the model to export_pretrained()."
            )

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return super().tokenizer() or self._base.tokenizer()

    def processor(self, tokenizer: PreTrainedTokenizerBase | None) -> Processor:
        own = super().processor(tokenizer)
        return own if own.settings else self._base.processor(tokenizer)

    def copy_settings(self, folder: pathlib.Path) -> None:
        self._base.copy_settings(folder)
        super().copy_settings(folder)
