"""These functions run the commands `export`, `analyze` and `verify`."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import pathlib
import re
import sys
import warnings
from typing import Any, cast

import torch

from torch_onnx_q import _core, _options, _pretrained, _saving
from torch_onnx_q._analysis import analyze_request
from torch_onnx_q._arguments._request import make_request
from torch_onnx_q._cli._failure import EXPORT_FAILED, MISMATCH, PASSED, USAGE, Failure
from torch_onnx_q._cli._files import read_start
from torch_onnx_q._cli._functions import source_files
from torch_onnx_q._cli._models import load_model
from torch_onnx_q._cli._samples import examples
from torch_onnx_q._errors import ExportError, ModelFailure, UnusableCheckpoint, VerificationFailure
from torch_onnx_q._findings import Findings, sentences
from torch_onnx_q._pretrained._request import FolderRequest
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._text._log import log, log_fallback
from torch_onnx_q._text._markdown import printable
from torch_onnx_q._text._paths import GGUF, HUB
from torch_onnx_q._verification import verify_samples
from torch_onnx_q._verification._result import Verification

_SUFFIXES = (".pt", ".pt2", ".pth", ".ptl", ".pkl", ".bin", ".zip", ".jit", ".torchscript", ".py")
Result = tuple[int, dict[str, Any], str]  # Exit status, what --json prints, and what is printed otherwise.


def run(arguments: argparse.Namespace) -> int:
    warnings.simplefilter("ignore")  # Ours are in the summary, and PyTorch's are about its own future.
    if arguments.debug:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.DEBUG)
    else:
        logging.disable(logging.WARNING)
    command = {"export": _export, "analyze": _analyze, "verify": _verify}[arguments.command]
    if _names_a_checkpoint(arguments.model):
        command = _verify_folder if arguments.command == "verify" else _export_pretrained
    else:
        _refuse_flags_of_checkpoints(arguments)
    try:
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            status, data, text = command(arguments)
    except VerificationFailure as error:
        log_fallback("the figures of a failed verification are printed")
        verification = cast(Verification, error.verification)
        status, text = MISMATCH, f"{verification}\n\nNothing was written. --no-verify writes the file all the same."
        data = {"output": None, "error": str(error), "verification": json.loads(verification.to_json())}
    except (ExportError, Failure) as error:
        failure = error if isinstance(error, Failure) else _as_failure(arguments.model, error)
        if arguments.json:
            print(json.dumps({"ok": False, "error": str(failure)}, indent=2))
        raise failure from None
    if arguments.json or text:  # An export that passes has printed its summary.
        print(json.dumps({**data, "ok": status == PASSED}, indent=2) if arguments.json else printable(text))
    return status


def _names_a_checkpoint(source: str) -> bool:
    """Tell whether it names a checkpoint. A missing path does, unless it has a model's suffix or names a function."""
    is_missing = not os.path.exists(source) and ":" not in source and not source.endswith(_SUFFIXES)
    return source.startswith(HUB) or source.lower().endswith(GGUF) or os.path.isdir(source) or is_missing


def _refuse_flags_of_checkpoints(arguments: argparse.Namespace) -> None:
    steps = {
        "quantize": "Quantize this model in PyTorch, and export the result.",
        "keep": "Leave it out.",
        "samples": "Give this model's real inputs with --inputs.",
        **({"reference": "Run 'verify' with it after the export."} if arguments.command == "export" else {}),
    }
    for name, step in steps.items():
        if vars(arguments).get(name):
            raise Failure(f"{arguments.model}: --{name} is for a checkpoint of transformers. {step}")


def _as_failure(source: str, error: ExportError) -> Failure:
    if isinstance(error, UnusableCheckpoint):
        return Failure(str(error), USAGE)
    if isinstance(error, ModelFailure):
        return Failure(f"{source}: {' '.join(error.reason.split()).rstrip('.')}. Correct --input or --inputs.", USAGE)
    return Failure(f"{source}: {error}", EXPORT_FAILED)


def _load(arguments: argparse.Namespace) -> tuple[Any, list[Any], dict[str, Any]]:
    if arguments.engine:
        if arguments.engine not in torch.backends.quantized.supported_engines:
            raise Failure(
                f"This torch has no {arguments.engine} engine. Use one of {torch.backends.quantized.supported_engines}."
            )
        torch.backends.quantized.engine = arguments.engine
    elif torch.backends.quantized.engine == "none" and "qnnpack" in torch.backends.quantized.supported_engines:
        torch.backends.quantized.engine = "qnnpack"  # On Apple Silicon, PyTorch selects none.
    model = load_model(arguments.model, arguments.allow_pickle)
    samples, names, axes = examples(arguments.model, model, arguments.specs, arguments.inputs, arguments.allow_pickle)
    return model, samples, {"input_names": names, "dynamic_axes": axes}


def _request(arguments: argparse.Namespace) -> tuple[Any, list[Any]]:
    model, samples, naming = _load(arguments)
    options = _options.Options(
        arguments.target, not arguments.inexact, arguments.uint8_weights, expose_state=arguments.expose_state
    )
    try:
        return make_request(
            model, *samples[0], **naming, opset=arguments.opset, options=options, evaluate=True
        ), samples
    except (ExportError, ValueError) as error:
        raise Failure(f"{arguments.model}: {getattr(error, 'reason', error)} Correct --input or --inputs.") from None


def _export(arguments: argparse.Namespace) -> Result:
    source = arguments.model
    default = (
        pathlib.Path(source).with_suffix(".onnx") if os.path.isfile(source) else source.rpartition(":")[2] + ".onnx"
    )
    output = pathlib.Path(arguments.output or default)
    try:
        _saving.check_destination(output)
    except ExportError as error:
        raise Failure(error.reason) from None
    request, samples = _request(arguments)
    _refuse_to_overwrite(
        output, {"model": source_files(source), "samples": [arguments.inputs] if arguments.inputs else []}
    )
    reporting = Reporting(report=arguments.report is not None, artifacts_dir=arguments.report or output.parent)
    destination = _core.Destination(output, external_data=False)
    outcome = _core.export(request, destination, reporting, None if arguments.no_verify else samples)
    return _ending(output, reporting, outcome.report, outcome.findings, outcome.verification)


def _export_pretrained(arguments: argparse.Namespace) -> Result:
    source = arguments.model
    if arguments.command != "export":
        raise Failure(f"{source}: a checkpoint is analyzed as it is exported. Run 'export' with --report.")
    if arguments.specs or arguments.inputs:
        raise Failure(
            f"{source} is no model file, and a checkpoint needs no example inputs. "
            "Name the model's file, or leave out --input and --inputs."
        )
    output = pathlib.Path(arguments.output or f"{pathlib.Path(source).absolute().name.removesuffix(GGUF)}-onnx")
    reporting = Reporting(report=arguments.report is not None, artifacts_dir=arguments.report or output.parent)
    request = _folder_request(arguments)
    _pretrained.require_transformers()
    from torch_onnx_q._pretrained import _exporter, _steps

    exporter = _exporter.Exporter(reporting, arguments.opset, None if arguments.no_verify else Verification())
    with _options.options(target=arguments.target, exact=not arguments.inexact, uint8_weights=arguments.uint8_weights):
        _steps.write_folder(request, output, exporter)
    report = next(reversed(exporter.reports), None)
    status, data, text = _ending(output, reporting, report, exporter.findings, exporter.verification)
    return status, {**data, "loss": exporter.loss and dataclasses.asdict(exporter.loss)}, text


def _folder_request(arguments: argparse.Namespace) -> FolderRequest:
    given = {field.name: vars(arguments).get(field.name, field.default) for field in dataclasses.fields(FolderRequest)}
    try:
        return FolderRequest(**given | {"source": arguments.model})
    except ValueError as error:
        raise Failure(re.sub(r"(\w+)=", r"--\1", str(error))) from None


def _ending(
    output: pathlib.Path,
    reporting: Reporting,
    report: pathlib.Path | None,
    findings: Findings,
    verification: Verification | None,
) -> Result:
    data = {
        "output": str(output),
        "report": report and str(report),
        "warnings": sentences(findings.warnings),
        "notes": sentences(findings.notes),
        "verification": None if verification is None else json.loads(verification.to_json()),
    }
    if verification is not None and not verification.is_complete:
        return USAGE, data, f"{verification}\n\nWrote {output}, which is not verified."
    return EXPORT_FAILED if reporting.report and not report else PASSED, data, ""


def _refuse_to_overwrite(output: pathlib.Path, read: dict[str, list[str]]) -> None:
    """Raise if the output, or the data file that a large model gets, is one of the files that were read."""
    for written in filter(os.path.isfile, [str(output), f"{output}.data"]):
        for role, files in read.items():
            if any(os.path.isfile(file) and os.path.samefile(file, written) for file in files):
                raise Failure(f"{written}: the output would overwrite the {role}. Choose another with -o.")


def _write_report(arguments: argparse.Namespace, title: str, markdown: str) -> None:
    if arguments.report is not None:
        path = pathlib.Path(arguments.report or ".", f"onnx_{title.lower()}.md")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"# {title}\n\n{markdown}\n", encoding="utf-8")
        except OSError as error:
            raise Failure(f"{path}: it cannot be written ({error.strerror}). Give --report another folder.") from None
        print(printable(f"Report: {path}"))


def _analyze(arguments: argparse.Namespace) -> Result:
    analysis = analyze_request(_request(arguments)[0], raising=(ModelFailure,))
    _write_report(arguments, "Analysis", analysis.to_markdown())
    return PASSED if analysis.error is None else EXPORT_FAILED, json.loads(analysis.to_json()), str(analysis)


def _verify(arguments: argparse.Namespace) -> Result:
    read_start(pathlib.Path(arguments.onnx_file))
    model, samples, _ = _load(arguments)
    reference = None if arguments.reference is None else load_model(arguments.reference, arguments.allow_pickle)
    return _verdict(arguments, verify_samples(model, arguments.onnx_file, samples, True, reference, arguments.provider))


def _verify_folder(arguments: argparse.Namespace) -> Result:
    if arguments.specs or arguments.inputs:
        raise Failure(f"{arguments.model}: a checkpoint needs no example inputs. Leave out --input and --inputs.")
    folder = pathlib.Path(arguments.onnx_file)
    _pretrained.require_transformers()
    from torch_onnx_q._pretrained import _steps

    reporting = Reporting(verbose=False, report=arguments.report is not None)
    return _verdict(arguments, _steps.verify_folder(_folder_request(arguments), folder, reporting, arguments.provider))


def _verdict(arguments: argparse.Namespace, verification: Verification) -> Result:
    _write_report(arguments, "Verification", verification.to_markdown())
    failed = MISMATCH if verification.is_complete else USAGE
    return PASSED if verification.ok else failed, json.loads(verification.to_json()), str(verification)
