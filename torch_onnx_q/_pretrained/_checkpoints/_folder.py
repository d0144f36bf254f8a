"""A `Folder` loads a checkpoint in the layout of transformers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints import _accounting, _experts, _transforms
from torch_onnx_q._pretrained._checkpoints._assembly import LOADING, assemble
from torch_onnx_q._pretrained._checkpoints._contents import Contents
from torch_onnx_q._pretrained._checkpoints._formats import FORMATS
from torch_onnx_q._pretrained._checkpoints._place import QUANTIZE_FIRST, QUANTIZED_ALREADY, Checkpoint, explained
from torch_onnx_q._pretrained._checkpoints._shards import stored_tensors
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._tensor_tools._kinds import is_from

# By `quant_method`: a module that it needs, and the package that has the module.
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
_HEADS_OF_TRAINING = ("MaskedLM", "CausalLM", "LMHeadModel", "PreTraining")


class Folder(Checkpoint):
    def load(self) -> PreTrainedModel:
        with explained("The config.json", self.place):
            fields, _ = PreTrainedConfig.get_config_dict(self.place, **self.access)
            (method, settings), kind = self._quantization_of(fields), self._class_for(fields)
        if library := _LIBRARIES.get(method):
            require(*library, f"'{self.place}'")
        return self._loaded(lambda: self._load_weights(kind, method, settings))

    def load_float(self) -> PreTrainedModel:
        with explained("The config.json", self.place):
            fields, _ = PreTrainedConfig.get_config_dict(self.place, **self.access)
            kind = self._class_for(fields)
            if not self.is_float() or fields.get("compression_config"):
                raise UnusableCheckpoint(f"'{self.place}' {QUANTIZED_ALREADY}")
        if self.pools() and is_from(kind, "transformers") and kind.__name__.endswith(_HEADS_OF_TRAINING):
            kind = transformers.MODEL_MAPPING[kind.config_class]  # Its head is not used, and often not stored.

        def load() -> PreTrainedModel:
            stored = stored_tensors(self)
            model, found = kind.from_pretrained(self.place, **LOADING, **self.access)
            # Such checkpoints often keep the heads of their training.
            found["unexpected_keys"] = {name for name in found["unexpected_keys"] if _is_of_a_layer(name, model)}
            _accounting.refuse_lost_tensors(self.place, found, stored)
            return model

        return self._loaded(load)

    def load_with_bitsandbytes(self, described: Self) -> PreTrainedModel:
        """Load a float checkpoint under the config of another folder, and let bitsandbytes quantize it as that says."""

        def load() -> PreTrainedModel:
            kind = self._class_for(self.json("config.json") or {})
            config = described.config_for(kind)
            quantization = transformers.BitsAndBytesConfig.from_dict(config.quantization_config)
            more = {"config": _without_quantization(config), "quantization_config": quantization}
            model, found = kind.from_pretrained(self.place, **LOADING, **more, **self.access)
            _accounting.refuse_lost_tensors(self.place, found, stored_tensors(self))
            return model

        return self._loaded(load)

    def _loaded(self, load: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        generation = self.generation_config()
        require("accelerate", "accelerate", f"'{self.place}'")
        with explained("The model", self.place):
            model = load()
        if generation is not None and model.can_generate():
            model.generation_config = generation
        return model.eval()

    def _load_weights(self, kind: type[PreTrainedModel], method: str, settings: Mapping[str, Any]) -> PreTrainedModel:
        """Let transformers load what it keeps quantized, and assemble the other models from their tensors."""
        tensors, config, more = stored_tensors(self), self.config_for(kind), _transforms.for_loading(settings)
        if _experts.are_in(config):
            with torch.device("meta"):
                outline = kind(copy.deepcopy(config))
            text = config.get_text_config(decoder=True)
            own = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", {})
            tensors = _experts.in_own_layers(outline, tensors, own)
        if method in FORMATS:
            contents = FORMATS[method].read(self, tensors, settings)
            model, found = assemble(kind, _without_quantization(config), contents, self.place)
        elif _experts.need_own_layers(tensors, method):
            model, found = assemble(kind, config, Contents(tensors), self.place, **more)
        else:
            model, found = kind.from_pretrained(self.place, **LOADING, **more, **self.access)
        found["unexpected_keys"] = set(found["unexpected_keys"]) - _transforms.apply(model, settings, tensors)
        _accounting.refuse_lost_tensors(self.place, found, tensors)
        if method not in FORMATS:
            _accounting.refuse_expanded_codes(self.place, model, tensors)
        return model

    def config_for(self, kind: type[PreTrainedModel]) -> PreTrainedConfig:
        config = (kind.config_class or transformers.AutoConfig).from_pretrained(self.place, **self.access)
        config.name_or_path = self.place
        return config

    def is_float(self) -> bool:
        return not (_settings_in(self.json("config.json") or {}) or self._format_by_file())

    def _format_by_file(self) -> str | None:
        return next((name for name, each in FORMATS.items() if each.own_file and self.file(each.own_file)), None)

    def _quantization_of(self, fields: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        if own := self._format_by_file():
            return own, {}
        settings = _settings_in(fields)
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
        beside = self.json("quantize_config.json") or {}  # gptqmodel's own loader reads it.
        for each in (settings, beside):
            _accounting.refuse_unapplied_settings(self.place, method, each)
        return method, {**beside, **{name: value for name, value in settings.items() if value or name not in beside}}

    def _class_for(self, fields: Mapping[str, Any]) -> type[PreTrainedModel]:
        name, own_code = next(iter(fields.get("architectures") or ()), ""), fields.get("auto_map") or {}
        loaders = [key for key, value in own_code.items() if key.startswith("AutoModel") and value.endswith(f".{name}")]
        if loaders and self.trust_remote_code:
            return get_class_from_dynamic_module(
                own_code[loaders[-1]], self.place, local_files_only=not self.may_download
            )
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
        return "--" in reference or self.file(f"{reference.rpartition('.')[0]}.py") is not None


def _is_of_a_layer(name: str, model: PreTrainedModel) -> bool:
    """Tell whether a tensor belongs to a layer that the model has, as a bias or a scale would."""
    path = name.rpartition(".")[0]
    return any(isinstance(layer, nn.Linear) and own == path for own, layer in model.named_modules())


def _settings_in(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    return fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")


def _without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config
