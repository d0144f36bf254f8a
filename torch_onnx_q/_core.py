"""The pipeline, top to bottom."""

from __future__ import annotations

import dataclasses
import pathlib

import torch

from torch_onnx_q import _saving
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._errors import warn
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._inspection._schemes import Layer
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporter, Reporting
from torch_onnx_q._verification import Verification, Verifier
from torch_onnx_q._verification._reference import Sample


@dataclasses.dataclass(frozen=True)
class Destination:
    file: _saving.FileLike = None
    external_data: bool = True
    with_weights: bool = True
    weights_as_inputs: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    program: torch.onnx.ONNXProgram
    verification: Verification | None
    findings: Findings
    report: pathlib.Path | None
    layers: list[Layer]


def export(request: Request, destination: Destination, reporting: Reporting, samples: list[Sample] | None) -> Outcome:
    """`samples` are the `(args, kwargs)` to verify with. None skips verification."""
    conversion = Conversion(request)
    with isolated(), Reporter(conversion, reporting) as reporter:
        with reporter.step("save", quietly=True):
            _saving.check_destination(destination.file)
        with reporter.step("capture"):
            conversion.capture()
        reporter.dump_exported_program()
        with reporter.step("decompose"):
            conversion.decompose()
        with reporter.step("translate"):
            conversion.translate()
        program = conversion.program
        assert program is not None
        # A decoder is too large to save twice, and is saved to the draft of a folder.
        draft = destination.file if request.is_decoder and _saving.is_replaceable(destination.file) else None
        if draft is not None:
            _save(program, destination, reporter)
        if samples is not None:
            with Verifier(request.model, draft or program, samples, request.evaluate, conversion) as verifier:
                reporter.verify(verifier)
        if destination.file is not None and draft is None:
            _save(program, destination, reporter)
    for message in sentences(conversion.findings.warnings):
        warn(message)
    return Outcome(program, reporter.verification, conversion.findings, reporter.report_path, conversion.layers)


def _save(program: torch.onnx.ONNXProgram, destination: Destination, reporter: Reporter) -> None:
    with reporter.step("save"):
        _saving.save(program, **vars(destination))
