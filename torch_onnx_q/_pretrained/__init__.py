"""`export_pretrained()` turns a model of transformers into a folder that runtimes take as it is."""

from __future__ import annotations

import os
import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from torch_onnx_q._pretrained._request import FolderRequest
from torch_onnx_q._pretrained._requirements import require
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._verification._result import Verification

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


def export_pretrained(
    model_or_folder: torch.nn.Module | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    quantize: str | None = None,
    keep: str | Sequence[str] = (),
    samples: str | os.PathLike[str] | Sequence[str] | None = None,
    reference: torch.nn.Module | str | os.PathLike[str] | None = None,
    all_logits: bool = False,
    trust_remote_code: bool = False,
    opset_version: int | None = None,
    verify: bool = True,
    verbose: bool = True,
    report: bool = False,
    artifacts_dir: str | os.PathLike[str] = ".",
) -> Verification | None:
    """Export a model of transformers with its tokenizer and configs. It needs no example inputs.

    Args:
        model_or_folder: A model, a checkpoint's or an adapter's folder, a GGUF file, or "hf://organisation/name",
            perhaps followed by "/model.gguf". Only a name on the Hub uses the network.
        output: The folder to write. It appears whole or not at all.
        tokenizer: By default the checkpoint's own, if it is on this machine. For a model that sees, its processor.
        quantize: "int4" or "int8" has torchao quantize a copy of a float model, and measures the loss against that.
        keep: Layers or modules that get more bits than the recipe gives them. A name may have `*` in it.
        samples: What the loss is measured on: a text or JSONL file, a folder, or a list of texts.
        reference: The float model or checkpoint of a model that is quantized already, to measure its loss.
        all_logits: With `target="onnxruntime"`, give a decoder's logits for each position, and not just the last.
        trust_remote_code: Run the code that a checkpoint brings.

    The other arguments mean what they mean to `export`, and so does `torch_onnx_q.options`.

    Returns:
        What verification found, with any `loss`, or None with `verify=False`.

    Raises:
        ExportError: It names the cause and the next step. After a failed verification, nothing is written.
    """
    reporting = Reporting(verbose=verbose, report=report, artifacts_dir=artifacts_dir)
    layers = [keep] if isinstance(keep, str) else keep
    request = FolderRequest(
        model_or_folder, tokenizer, all_logits, trust_remote_code, quantize, layers, samples, reference
    )
    require_transformers()
    from torch_onnx_q._pretrained import _exporter, _steps

    exporter = _exporter.Exporter(reporting, opset_version, Verification() if verify else None)
    _steps.write_folder(request, pathlib.Path(output), exporter)
    return exporter.verification


def require_transformers() -> None:
    """Refuse by name if it is missing. The other modules of this package import it."""
    require("transformers", "'torch_onnx_q[transformers]'", "A pretrained model")
