"""These functions write a folder from a checkpoint or a model, and verify one that was written."""

import contextlib
import os
import pathlib
from operator import methodcaller
from typing import TypeGuard

from torch import nn
from transformers import PreTrainedModel

from torch_onnx_q import _options, _targets, _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import UnusableCheckpoint, VerificationFailure, summarize, warn
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._pretrained import _stored
from torch_onnx_q._pretrained._checkpoints import open_checkpoint
from torch_onnx_q._pretrained._checkpoints._place import QUANTIZE_FIRST, Checkpoint
from torch_onnx_q._pretrained._configs import write_configs
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._layouts import layout_for
from torch_onnx_q._pretrained._tasks import task_for
from torch_onnx_q._pretrained._tasks._decoder import Decoder
from torch_onnx_q._pretrained._tokenizers import Tokenizer, save_tokenizer
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._reporting._summary import summary
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._saving._folder import drafted_folder, files_in, refuse_to_replace
from torch_onnx_q._stand_in._module_tree import shallow_copy
from torch_onnx_q._tensor_tools._kinds import is_from
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._markdown import byte_size
from torch_onnx_q._text._paths import HUB
from torch_onnx_q._verification import Verification

_ALWAYS_WRITTEN = ("config.json",)
_ADAPTERS_IN_LAYERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")


def write_folder(
    source: object,
    folder: pathlib.Path,
    exporter: Exporter,
    tokenizer: Tokenizer | None,
    all_logits: bool,
    trust_remote_code: bool,
) -> None:
    refuse_to_replace(folder, _ALWAYS_WRITTEN)
    is_named = isinstance(source, (str, os.PathLike))
    with isolated():
        if isinstance(source, (str, os.PathLike)):
            checkpoint = open_checkpoint(os.fspath(source), trust_remote_code)
            model = _without_wrappers(checkpoint.load())
        else:
            model = _without_wrappers(source)
            checkpoint = Checkpoint(model.name_or_path, False, trust_remote_code)
        evidence = detect(Request(model))
        if not (evidence.in_attributes or evidence.has_own_layers):
            raise UnusableCheckpoint(
                f"This {type(model).__name__} is a float model: no layer is quantized. {QUANTIZE_FIRST}"
            )
        kind, target, findings = task_for(model), _targets.load(_options.current().target), Findings()
    with drafted_folder(folder) as draft:
        if _is_a_sentence_transformer(source):
            _save_stages(source, draft)
            tokenizer = tokenizer or getattr(source, "tokenizer", None)
        elif checkpoint.place:
            checkpoint.copy_settings(draft)
        if checkpoint.place and tokenizer is None:
            tokenizer = checkpoint.tokenizer_for(model) if is_named else _tokenizer_on_disk(checkpoint, model, findings)
        if tokenizer is not None:
            save_tokenizer(tokenizer, draft)
        elif model.main_input_name == "input_ids" or model.can_generate():
            findings.note("The folder has no tokenizer. Pass tokenizer=, or save one there.")
        write_configs(model, draft)
        with isolated():
            task = kind(model, checkpoint.processor(tokenizer), target.capabilities, all_logits)
            layout = layout_for(task.graphs(), target.capabilities)
        files = layout.files()
        refuse_to_replace(folder, [*(file.name + end for file in files for end in ("", ".data")), *files_in(draft)])
        written = [exporter.write(draft, file) for file in files]
        for note in task.notes(any(each.shares_cache for each in written)):
            findings.note(note)
        layout.write_configs(draft, model, task.processor, written, findings)
        if (generation := task.generation()) is not None:
            exporter.compare(generation, target.host, draft, files)
        size = sum(path.stat().st_size for path in draft.rglob("*.onnx*"))
    exporter.findings.add(findings)
    _summarize(f"Wrote {folder}: {byte_size(size)} in {len(files)} ONNX file{'s' * (len(files) > 1)}.", exporter)
    for message in sentences(findings.warnings):
        warn(message)


def _summarize(written: str, exporter: Exporter) -> None:
    with contextlib.closing(Terminal(exporter.reporting.verbose)) as terminal:
        for line in summary(written, exporter.layers, exporter.findings, exporter.verification):
            terminal.say(line)


def verify_folder(source: str, folder: pathlib.Path, trust_remote_code: bool) -> Verification:
    """Compare the files that an earlier export wrote with their checkpoint."""
    options, all_logits = _stored.settings_of(folder)
    exporter = Exporter(Reporting(verbose=False), None, verification := Verification())
    target = _targets.load(options.target)
    with isolated(), _options.options(target=options.target, exact=options.exact):
        checkpoint = open_checkpoint(source, trust_remote_code)
        model = _without_wrappers(checkpoint.load())
        kind = task_for(model)
        # A decoder's inputs do not depend on its tokenizer, and a GGUF file may have one that we cannot build.
        processor = checkpoint.processor(None if kind is Decoder else checkpoint.tokenizer_for(model))
        task = kind(model, processor, target.capabilities, all_logits)
        files = layout_for(task.graphs(), target.capabilities).files()
        for file in files:
            _stored.verify_file(folder, file, exporter)
        if (generation := task.generation()) is not None:
            with tolerated("the folder's generation differs", VerificationFailure):
                exporter.compare(generation, target.host, folder, files)
    return verification


def _tokenizer_on_disk(checkpoint: Checkpoint, model: PreTrainedModel, findings: Findings) -> Tokenizer | None:
    """Load the tokenizer of a model in memory, if it still fits. The user has not named its place, which may change."""
    with tolerated("the tokenizer cannot be loaded", UnusableCheckpoint):
        tokenizer = checkpoint.tokenizer_for(model)
        if tokenizer is None or checkpoint.has_vocabulary_of(model):
            return tokenizer
        findings.warn(
            "The model's vocabulary has changed since it was loaded, so the tokenizer on disk is left out of the "
            "folder. Pass the changed one as tokenizer=."
        )
    return None


def _is_a_sentence_transformer(source: object) -> TypeGuard[nn.Sequential]:
    return is_from(type(source), "sentence_transformers") and isinstance(source, nn.Sequential)


def _save_stages(model: nn.Sequential, folder: pathlib.Path) -> None:
    """Let the library save all but the weights of its first stage, which go to the ONNX file."""
    twin, (name, first) = shallow_copy(model), next(model.named_children())
    _upstream.own_modules(twin)[name] = stage = shallow_copy(first)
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
        source = _upstream.uncompiled_module(source)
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
