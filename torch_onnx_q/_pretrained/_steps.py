"""From a checkpoint or a model to a folder."""

from __future__ import annotations

import copy
import os
import pathlib
from operator import methodcaller
from typing import TypeGuard

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from torch_onnx_q import _options, _targets, _upstream
from torch_onnx_q._capture_strategies._detection import holds_quantization
from torch_onnx_q._errors import UnusableCheckpoint, VerificationFailure, summarize
from torch_onnx_q._execution._kinds import is_from
from torch_onnx_q._execution._stand_in import shallow_copy
from torch_onnx_q._pretrained import _stored
from torch_onnx_q._pretrained._decoder import Decoder
from torch_onnx_q._pretrained._encoder import Encoder
from torch_onnx_q._pretrained._encoder_decoder import EncoderDecoder
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._folder import drafted_folder, files_in, refuse_to_replace
from torch_onnx_q._pretrained._loading import QUANTIZE_FIRST, Checkpoint
from torch_onnx_q._pretrained._task import Task
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import HUB
from torch_onnx_q._verification import Verification

_ALWAYS_WRITTEN = ("config.json",)
_ADAPTERS_IN_LAYERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")


def write_folder(
    source: object,
    folder: pathlib.Path,
    exporter: Exporter,
    tokenizer: PreTrainedTokenizerBase | None,
    all_logits: bool,
    trust_remote_code: bool,
) -> None:
    refuse_to_replace(folder, _ALWAYS_WRITTEN)
    is_named = isinstance(source, (str, os.PathLike))
    with isolated():
        if isinstance(source, (str, os.PathLike)):
            checkpoint = Checkpoint.named(os.fspath(source), trust_remote_code)
            model = checkpoint.load()
        else:
            model = _without_wrappers(source)
            checkpoint = Checkpoint(model.name_or_path, False, trust_remote_code)
        _refuse_if_float(model)
        task = _task_of(model, all_logits)
    with drafted_folder(folder) as draft:
        if _is_a_sentence_transformer(source):
            _save_stages(source, draft)
            tokenizer = tokenizer or getattr(source, "tokenizer", None)
        elif checkpoint.place:
            checkpoint.copy_settings(draft)
        if checkpoint.place and tokenizer is None:
            tokenizer = checkpoint.tokenizer() if is_named else _tokenizer_on_disk(checkpoint, model, exporter)
        if tokenizer is not None:
            tokenizer.save_pretrained(draft)
        elif model.main_input_name == "input_ids" or model.can_generate():
            exporter.note("The folder has no tokenizer. Pass tokenizer=, or save one there.")
        task.processor = checkpoint.processor(tokenizer)
        _write_configs(model, draft)
        refuse_to_replace(folder, [*task.files, *files_in(draft)])
        task.write(draft, exporter)


def verify_folder(source: str, folder: pathlib.Path, trust_remote_code: bool, reporting: Reporting) -> Verification:
    """Compare the files that an earlier export wrote with their checkpoint."""
    options, all_logits = _stored.settings_of(folder)
    verification = Verification()
    with isolated(), _options.options(target=options.target, exact=options.exact):
        checkpoint = Checkpoint.named(source, trust_remote_code)
        task = _task_of(checkpoint.load(), all_logits)
        task.processor = checkpoint.processor(checkpoint.tokenizer())
        with tolerated("the folder's generation differs", VerificationFailure):
            task.write(folder, _stored.Checker(reporting, None, verification))
    return verification


def _tokenizer_on_disk(
    checkpoint: Checkpoint, model: PreTrainedModel, exporter: Exporter
) -> PreTrainedTokenizerBase | None:
    """Where a model in memory came from may have changed since, and the user has not named that place."""
    with tolerated("the tokenizer cannot be loaded", UnusableCheckpoint):
        tokenizer = checkpoint.tokenizer()
        if tokenizer is None or checkpoint.has_vocabulary_of(model):
            return tokenizer
        exporter.warn(
            "The model's vocabulary has changed since it was loaded, so the tokenizer on disk is left out of the "
            "folder. Pass the changed one as tokenizer=."
        )
    return None


def _is_a_sentence_transformer(source: object) -> TypeGuard[nn.Sequential]:
    return is_from(type(source), "sentence_transformers") and isinstance(source, nn.Sequential)


def _save_stages(model: nn.Sequential, folder: pathlib.Path) -> None:
    """Let the library save all but the weights of its first stage, which go to the ONNX file."""
    twin, (name, first) = shallow_copy(model), next(model.named_children())
    twin._modules[name] = stage = shallow_copy(first)
    vars(stage)["save"] = lambda path, **_: methodcaller("save_config", path)(first)
    try:
        methodcaller("save", str(folder), create_model_card=False)(twin)
    except Exception as error:
        raise UnusableCheckpoint(
            "sentence-transformers cannot save the stages after the transformer. Quantize only model[0].auto_model. "
            f"{summarize(error)}"
        ) from error


def _without_wrappers(source: object) -> PreTrainedModel:
    if isinstance(source, _upstream.OptimizedModule):
        source = source._orig_mod
    if _is_a_sentence_transformer(source):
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


def _refuse_if_float(model: PreTrainedModel) -> None:
    """A layer from neither PyTorch nor transformers may quantize by hand, which only a trace would show."""
    kinds = {type(module) for module in model.modules() if module._parameters or module._buffers}
    if not holds_quantization(model) and all(is_from(kind, "torch.nn", "transformers") for kind in kinds):
        raise UnusableCheckpoint(
            f"This {type(model).__name__} is a float model: no layer is quantized. {QUANTIZE_FIRST}"
        )


def _task_of(model: PreTrainedModel, all_logits: bool) -> Task:
    if not model.can_generate():
        return Encoder(model)
    if model.config.is_encoder_decoder:
        return EncoderDecoder(model)
    if model.config.get_text_config(decoder=True) is not model.config or model.main_input_name != "input_ids":
        raise UnusableCheckpoint(
            f"The task of {type(model).__name__} is unknown: it generates from more than text. "
            "Export its language model alone, or pass example inputs to export()."
        )
    return Decoder(model, all_logits or not _targets.load(_options.current().target).gives_last_logits)


def _write_configs(model: PreTrainedModel, folder: pathlib.Path) -> None:
    config = copy.copy(model.config)
    vars(config).pop("quantization_config", None)  # It would make loaders look for the library.
    config.architectures = [type(model).__name__]
    setattr(config, "transformers.js_config", {"dtype": "fp32"})  # That makes it read the files without a suffix.
    config.to_json_file(folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
