"""These functions write a folder from a checkpoint or a model, and verify one that was written."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Sequence

from torch_onnx_q import _options, _targets
from torch_onnx_q._errors import Unsupported, VerificationFailure, summarize, warn
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._pretrained import _loss, _stored
from torch_onnx_q._pretrained._beside import write_settings
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._layouts import layout_for
from torch_onnx_q._pretrained._loading import Loaded, load
from torch_onnx_q._pretrained._quantizing import describe, read_recipe, warn_of_float_weights
from torch_onnx_q._pretrained._request import FolderRequest
from torch_onnx_q._pretrained._sentences import SENTENCE_EMBEDDING, SentenceStages, read_stages
from torch_onnx_q._pretrained._tasks import task_for
from torch_onnx_q._pretrained._tasks._decoder import Decoder
from torch_onnx_q._pretrained._tasks._task import Task
from torch_onnx_q._pretrained._tokenizers import Tokenizer
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._reporting._summary import summary
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._saving._folder import drafted_folder, files_in, refuse_to_replace
from torch_onnx_q._text._log import log_fallback, tolerated
from torch_onnx_q._text._markdown import byte_size
from torch_onnx_q._verification import Verification

_ALWAYS_WRITTEN = ("config.json",)


def write_folder(request: FolderRequest, folder: pathlib.Path, exporter: Exporter) -> None:
    refuse_to_replace(folder, _ALWAYS_WRITTEN)
    target, findings = _targets.load(_options.current().target), Findings()
    with isolated():
        loaded = load(request, target.capabilities)
    if loaded.recipe is not None:
        _say(exporter, describe(loaded.recipe))
        warn_of_float_weights(loaded.model, findings)
    with drafted_folder(folder) as draft:
        tokenizer = write_settings(request, loaded, draft, findings)
        stages = _stages_in(draft, findings)
        if stages is not None and isinstance(request.source, (str, os.PathLike)):
            loaded = _without_head(loaded)
        with isolated():
            task = _task(task_for(loaded.model), loaded, tokenizer, stages, target, request.all_logits)
            layout = layout_for(task.graphs(), target.capabilities, loaded.model.config.model_type)
        files = layout.files()
        refuse_to_replace(folder, [*(file.name + end for file in files for end in ("", ".data")), *files_in(draft)])
        written = [exporter.write(draft, file) for file in files]
        for note in task.notes(any(each.shares_cache for each in written)):
            findings.note(note)
        layout.write_configs(draft, loaded.model, task.processor, written, findings)
        if (generation := task.generation()) is not None:
            exporter.compare(generation, target.host, draft, files)
        _loss.add_loss(exporter, loaded, task, tokenizer, target.host, draft, files, findings)
        size = sum(path.stat().st_size for path in draft.rglob("*.onnx*"))
    _loss.write_report(exporter, loaded, findings)
    exporter.findings.add(findings)
    written_line = f"Wrote {folder}: {byte_size(size)} in {len(files)} ONNX file{'s' * (len(files) > 1)}."
    step = _loss.next_step(exporter.loss, loaded)
    _say(
        exporter, summary(written_line, exporter.layers, exporter.findings, exporter.verification, exporter.loss, step)
    )
    for message in sentences(findings.warnings):
        warn(message)


def _say(exporter: Exporter, lines: Sequence[str]) -> None:
    with contextlib.closing(Terminal(exporter.reporting.verbose)) as terminal:
        for line in lines:
            terminal.say(line)


def _stages_in(folder: pathlib.Path, findings: Findings) -> SentenceStages | None:
    """Read the stages of sentence-transformers. With one that is not known, the file ends before them."""
    try:
        return read_stages(folder)
    except (Unsupported, OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        log_fallback("the stages of sentence-transformers are not known")
        reason = error if isinstance(error, Unsupported) else f"its stages cannot be read ({summarize(error)})"
        findings.warn(
            f"The file has no {SENTENCE_EMBEDDING}, since {reason}. Apply the stages to last_hidden_state yourself."
        )
    return None


def _without_head(loaded: Loaded) -> Loaded:
    """Leave out any head, since sentence-transformers only takes a model's states."""
    reference = getattr(loaded.reference, "base_model", None)
    return dataclasses.replace(loaded, model=loaded.model.base_model, reference=reference)


def _task(
    kind: type[Task],
    loaded: Loaded,
    tokenizer: Tokenizer | None,
    stages: SentenceStages | None,
    target: _targets.Target,
    all_logits: bool,
) -> Task:
    processor = dataclasses.replace(loaded.checkpoint.processor(tokenizer), stages=stages)
    return kind(loaded.model, processor, target.capabilities, all_logits)


def verify_folder(
    request: FolderRequest, folder: pathlib.Path, reporting: Reporting, provider: str | None
) -> Verification:
    """Compare the files that an earlier export wrote with their checkpoint."""
    options, all_logits, outputs = _stored.settings_of(folder)
    exporter = Exporter(reporting, None, verification := Verification())
    target, findings = _targets.load(options.target), Findings()
    with isolated(), _options.options(target=options.target, exact=options.exact):
        loaded = load(request, target.capabilities, read_recipe(folder))
        stages = _stages_in(folder, findings) if SENTENCE_EMBEDDING in outputs else None
        loaded = loaded if stages is None else _without_head(loaded)
        kind = task_for(loaded.model)
        # A decoder's inputs do not depend on its tokenizer, and a GGUF file may have one that we cannot build.
        needs_tokenizer = kind is not Decoder or loaded.reference is not None
        tokenizer = loaded.checkpoint.tokenizer_for(loaded.model) if needs_tokenizer else None
        task = _task(kind, loaded, tokenizer, stages, target, all_logits)
        files = _stored.of_that_release(
            folder, layout_for(task.graphs(), target.capabilities, loaded.model.config.model_type).files()
        )
        for file in files:
            _stored.verify_file(folder, file, exporter, provider)
        if (generation := task.generation()) is not None:
            with tolerated("the folder's generation differs", VerificationFailure):
                exporter.compare(generation, target.host, folder, files)
        if verification.ok:
            _loss.add_loss(exporter, loaded, task, tokenizer, target.host, folder, files, findings)
    verification.notes += [] if exporter.loss else sentences(findings.warnings | findings.notes)
    return verification
