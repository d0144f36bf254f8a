"""These functions measure what a folder's files lose against the float model, and report it."""

import contextlib
import copy
import datetime
import pathlib
import time
from collections.abc import Sequence

from torch import nn

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._loss import Figures, Loss, rank_layers
from torch_onnx_q._loss._measures import Figure, joined
from torch_onnx_q._loss._plot import bar_chart
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._generation import opened
from torch_onnx_q._pretrained._layouts._layout import OnnxFile
from torch_onnx_q._pretrained._loading import Loaded
from torch_onnx_q._pretrained._quantizing import describe
from torch_onnx_q._pretrained._samples import Preprocessor, Sample
from torch_onnx_q._pretrained._tasks._task import Task, Trial
from torch_onnx_q._pretrained._tokenizers import Tokenizer
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._targets import Host
from torch_onnx_q._text import _markdown
from torch_onnx_q._text._log import log_fallback

KEEP = "--keep"
_ENOUGH_TOKENS = 2048
_RANKED_TRIALS, _RANKED_TOKENS = 8, 128  # Each layer costs a run on these.


def add_loss(
    exporter: Exporter,
    loaded: Loaded,
    task: Task,
    tokenizer: Tokenizer | None,
    host: Host,
    folder: pathlib.Path,
    files: Sequence[OnnxFile],
    findings: Findings,
) -> None:
    """Measure the loss, if there is a float model. The files are right even where that fails."""
    if loaded.reference is None:
        return
    config, reporting = loaded.model.config.get_text_config(decoder=True), exporter.reporting
    # A tokenizer keeps the truncation of its last call, so the user's own is not called.
    preprocessor = Preprocessor(folder, copy.deepcopy(tokenizer), getattr(config, "max_position_embeddings", None))
    with contextlib.closing(Terminal(reporting.verbose)) as terminal, terminal.following("loss"), isolated():
        start = time.perf_counter()
        try:
            loss = _measure(loaded, task, preprocessor, host, files, ranks_layers=reporting.report)
        except Exception as error:  # It may come from any preprocessor.
            log_fallback("the loss cannot be measured")
            reason = str(error) if isinstance(error, UnusableCheckpoint) else summarize(error)
            findings.warn(f"The loss against the float model was not measured. {reason}")
            return
        terminal.end("loss", True, time.perf_counter() - start)
    exporter.loss = loss
    if exporter.verification is not None:
        exporter.verification.loss = loss
    if loss.is_large:
        step = (
            next_step(loss, loaded) if loss.layers else "Use more bits, or see --report for the layers that lose most."
        )
        findings.warn(f"The file loses very much against the float model. {step}")


def next_step(loss: Loss | None, loaded: Loaded) -> str:
    if loss is None or loaded.samples is None:
        return ""
    own_samples = "Measure the loss on your own data with --samples." * loaded.samples.are_built_in
    return loss.advice(KEEP if loaded.recipe else "") or own_samples


def _measure(
    loaded: Loaded, task: Task, preprocessor: Preprocessor, host: Host, files: Sequence[OnnxFile], ranks_layers: bool
) -> Loss:
    """Run the files themselves, which with `exact=False` lose more than the quantized model."""
    reference, samples = loaded.reference, loaded.samples
    assert reference is not None and samples is not None
    used: list[Sample] = []
    parts: list[Figures] = []
    ranked: list[Trial] = []
    tokens = 0
    with opened(host, preprocessor.folder, files) as graphs:
        trials = ((each, trial) for each in samples.first for trial in task.trials(reference, preprocessor, each))
        for sample, trial in trials:
            ranked += [trial] if len(ranked) < _RANKED_TRIALS and tokens < _RANKED_TOKENS else []
            used += [] if used and used[-1] is sample else [sample]
            parts.append(trial.of_files(graphs))
            if (tokens := tokens + len(parts[-1].get(Figure.DIVERGENCE, ()))) >= _ENOUGH_TOKENS:
                break
    if not parts:
        raise UnusableCheckpoint("No sample is long enough. Give texts of several words.")
    loss = Loss.of(joined(parts), samples.describe(used))
    if loss.words == 0:
        raise UnusableCheckpoint("The float model hears no word in the samples. Give recordings of speech.")
    if ranks_layers:

        def of_model(model: nn.Module) -> Figures:
            return joined(trial.of_model(model) for trial in ranked)

        loss.layers = rank_layers(reference, task.model, of_model)
    return loss


def write_report(exporter: Exporter, loaded: Loaded, findings: Findings) -> None:
    """Write the loss's report and its plot, if the user asked for reports."""
    if (loss := exporter.loss) is None or not exporter.reporting.report:
        return
    name = f"onnx_loss_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S-%f}.md"
    path = pathlib.Path(exporter.reporting.artifacts_dir, name)
    plot = path.with_suffix(".svg")
    parts = ["# Loss against the float model", loss.to_markdown(KEEP if loaded.recipe else "", plot.name)]
    parts += ["## Settings", _markdown.bullets(describe(loaded.recipe))] if loaded.recipe else []
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if loss.layers:
            plot.write_bytes(bar_chart(loss.layers))
        path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    except OSError as error:
        log_fallback("the report cannot be written")
        findings.warn(f"The report could not be written. {summarize(error)}")
        return
    exporter.reports.append(path)
    with contextlib.closing(Terminal(exporter.reporting.verbose)) as terminal:
        terminal.say(f"Report: {path}")
