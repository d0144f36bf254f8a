"""This module runs the steps of an export, from capture to saving."""

import dataclasses
import pathlib

import torch

from torch_onnx_q import _saving, _targets
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._conversion import Conversion
from torch_onnx_q._errors import warn
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._inventory._layers import Layer
from torch_onnx_q._process._isolation import isolated
from torch_onnx_q._reporting import Reporter, Reporting
from torch_onnx_q._runner._reference import Sample
from torch_onnx_q._verification import Verification, Verifier


@dataclasses.dataclass(frozen=True)
class Destination:
    file: _saving.FileLike = None
    external_data: bool = True
    with_weights: bool = True
    weights_as_inputs: bool = False
    is_draft: bool = False  # Its caller discards it on an error, so it can be verified where it lies.


@dataclasses.dataclass(frozen=True)
class Outcome:
    program: torch.onnx.ONNXProgram
    verification: Verification | None
    findings: Findings
    report: pathlib.Path | None
    layers: list[Layer]
    shares_cache: bool
    rounds_activations: bool
    noise: float  # The relative error of a right layer, if the file was verified.


def export(request: Request, destination: Destination, reporting: Reporting, samples: list[Sample] | None) -> Outcome:
    """Convert, verify and save a model. `samples` are the `(args, kwargs)` to verify with. None skips verification."""
    conversion = Conversion(request)
    if _targets.load(request.options.target).capabilities.runs_in_a_browser and request.spec is None:
        destination = dataclasses.replace(destination, external_data=False)  # A browser looks for no second file.
    with isolated(), Reporter(conversion, reporting, destination.file) as reporter:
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
        draft = destination.file if destination.is_draft and _saving.is_replaceable(destination.file) else None
        if draft is not None:
            _save(program, destination, reporter)
        rounds, noise = any(layer.rounds_its_input for layer in conversion.layers), 0.0
        if samples is not None:
            with Verifier(request.model, draft or program, samples, request.evaluate, conversion) as verifier:
                reporter.verify(verifier)
            rounds |= verifier.rounds_activations  # It also sees those between layers.
            noise = verifier.noise
        if destination.file is not None and draft is None:
            _save(program, destination, reporter)
    for message in sentences(conversion.findings.warnings):
        warn(message)
    findings, shares_cache = conversion.findings, conversion.lowered.shares_cache
    return Outcome(
        program, reporter.verification, findings, reporter.report_path, conversion.layers, shares_cache, rounds, noise
    )


def _save(program: torch.onnx.ONNXProgram, destination: Destination, reporter: Reporter) -> None:
    with reporter.step("save"):
        settings = {name: value for name, value in vars(destination).items() if name != "is_draft"}
        _saving.save(program, **settings)
