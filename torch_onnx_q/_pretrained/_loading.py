"""These functions turn what the user named into a quantized model of transformers, and perhaps its float twin."""

import dataclasses
import os
from collections.abc import Callable
from typing import TypeGuard

from torch import nn
from transformers import PreTrainedModel

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained import _quantizing
from torch_onnx_q._pretrained._checkpoints import open_checkpoint
from torch_onnx_q._pretrained._checkpoints._place import QUANTIZE_FIRST, QUANTIZED_ALREADY, Checkpoint
from torch_onnx_q._pretrained._quantizing import Recipe
from torch_onnx_q._pretrained._request import BITS, FolderRequest
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._pretrained._samples import Samples, read_samples
from torch_onnx_q._targets import Capabilities
from torch_onnx_q._tensor_tools._kinds import is_from
from torch_onnx_q._text._paths import HUB

_ADAPTERS_IN_LAYERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")


@dataclasses.dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    checkpoint: Checkpoint
    recipe: Recipe | None = None  # If we had it quantized.
    reference: nn.Module | None = None  # The float model. With it come the samples.
    samples: Samples | None = None


def load(request: FolderRequest, capabilities: Capabilities, recipe: Recipe | None = None) -> Loaded:
    """Load the model. With `quantize`, or an earlier export's recipe, torchao quantizes a float one."""
    if request.quantize or recipe is not None:
        if request.reference is not None:
            raise UnusableCheckpoint("This folder was made with --quantize, from its reference. Leave --reference out.")
        require("torchao", "'torch_onnx_q[quantize]'", "Quantizing")
        original, checkpoint = _float_model(request.source, request.trust_remote_code)
        samples, plain = read_samples(request.samples, original), _quantizing.with_linear_layers(original)
        recipe = recipe or _quantizing.recipe_for(plain, BITS[str(request.quantize)], request.keep, capabilities)
        return Loaded(
            _quantizing.quantized(plain, recipe), checkpoint, recipe, _quantizing.in_float32(original), samples
        )
    if request.samples is not None and request.reference is None:
        raise UnusableCheckpoint(
            "Samples measure a loss against a float model. Add --quantize for a float checkpoint, or name the float "
            "model with --reference."
        )
    model, checkpoint = _model(request.source, request.trust_remote_code, lambda checkpoint: checkpoint.load())
    evidence = detect(Request(model))
    if not (evidence.in_attributes or evidence.has_own_layers):
        raise UnusableCheckpoint(
            f"This {type(model).__name__} is a float model: no layer is quantized. {QUANTIZE_FIRST}"
        )
    if request.reference is None:
        return Loaded(model, checkpoint)
    original, _ = _float_model(request.reference, request.trust_remote_code)
    if type(original).__name__ not in (kind.__name__ for kind in (type(model), type(model.base_model))):
        raise UnusableCheckpoint(
            f"The reference is a {type(original).__name__}, and the model a {type(model).__name__}. "
            "Name the float model that was quantized."
        )
    if len({getattr(each.config.get_text_config(), "vocab_size", None) for each in (original, model)}) > 1:
        raise UnusableCheckpoint("The reference has another vocabulary. Name the float model that was quantized.")
    return Loaded(model, checkpoint, None, _quantizing.in_float32(original), read_samples(request.samples, model))


def _model(
    source: object, trust_remote_code: bool, load: Callable[[Checkpoint], nn.Module]
) -> tuple[PreTrainedModel, Checkpoint]:
    if isinstance(source, (str, os.PathLike)):
        checkpoint = open_checkpoint(os.fspath(source), trust_remote_code)
        return _without_wrappers(load(checkpoint)), checkpoint
    model = _without_wrappers(source)
    return model, Checkpoint(model.name_or_path, False, trust_remote_code)


def _float_model(source: object, trust_remote_code: bool) -> tuple[PreTrainedModel, Checkpoint]:
    model, checkpoint = _model(source, trust_remote_code, lambda checkpoint: checkpoint.load_float())
    if detect(Request(model)).in_attributes:
        raise UnusableCheckpoint(f"This {type(model).__name__} {QUANTIZED_ALREADY}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UnusableCheckpoint(f"This {type(model).__name__} has weights on the meta device. Load them first.")
    return model, checkpoint


def is_a_sentence_transformer(source: object) -> TypeGuard[nn.Sequential]:
    return is_from(type(source), "sentence_transformers") and isinstance(source, nn.Sequential)


def _without_wrappers(source: object) -> PreTrainedModel:
    if isinstance(source, _upstream.OptimizedModule):
        source = _upstream.uncompiled_module(source)
    if is_a_sentence_transformer(source):
        source = getattr(source[0], "auto_model", source)
    if hasattr(source, "get_base_model") and hasattr(source, "peft_config"):
        for adapter in source.peft_config.values():
            if adapter.peft_type not in _ADAPTERS_IN_LAYERS or getattr(adapter, "alora_invocation_tokens", None):
                raise UnusableCheckpoint(
                    f"PEFT applies this {type(adapter).__name__} around the model, and not just in its layers. "
                    "Pass the PEFT model and example inputs to export()."
                )
        source = source.get_base_model()
    if not isinstance(source, PreTrainedModel):
        raise UnusableCheckpoint(
            f"Expected a folder, {HUB}organisation/name or a model of transformers, not {type(source).__name__}. "
            "Pass any other model to export()."
        )
    return source
