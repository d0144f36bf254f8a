"""This package tells the user how an export goes: on the terminal while it runs, and in a report at its end."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from torch_onnx_q._conversion import Conversion
from torch_onnx_q._errors import ExportError, VerificationFailure, summarize
from torch_onnx_q._inventory._tensors import float_bytes
from torch_onnx_q._reporting._report import STEPS, build_report
from torch_onnx_q._reporting._summary import summary
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._text import _markdown
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._verification import Verification, Verifier


@dataclasses.dataclass(frozen=True)
class Reporting:
    verbose: bool = True
    report: bool = False
    profile: bool = False
    dump_exported_program: bool = False
    artifacts_dir: str | os.PathLike[str] = "."
    summarizes: bool = True  # A folder has one summary for all its graphs.


class Reporter:
    """A `Reporter` wraps the whole export, so that the report is written in one place however the export ends."""

    def __init__(self, conversion: Conversion, settings: Reporting, file: object) -> None:
        self._conversion, self._settings, self._file = conversion, settings, file
        self._passed: dict[str, bool] = {}
        self._stem = f"onnx_export_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S-%f}"
        self._profiler: Any = None
        self.verification: Verification | None = None
        self.report_path: pathlib.Path | None = None

    def __enter__(self) -> Reporter:
        if self._settings.profile:
            import pyinstrument

            self._profiler = pyinstrument.Profiler(async_mode="disabled")
            self._profiler.start()
        self._terminal = Terminal(self._settings.verbose)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._terminal.close()
        profile = None
        if self._profiler is not None:
            self._profiler.stop()
            profile = self._profiler.output_text(unicode=self._settings.report)
        if self._settings.report:
            with self._best_effort("The report could not be written"):
                text = build_report(self._conversion, self._passed, error, self.verification, profile)
                path = self._artifact(f"{self._stem}_{'success' if all(self._passed.values()) else 'failure'}.md")
                path.write_text(text, encoding="utf-8", errors="backslashreplace")
                self.report_path = path
                self._terminal.say(f"Report: {path}")
                if isinstance(error, ExportError):
                    error.reason += f"\nThe report is in '{path}'."
        elif profile is not None:
            self._terminal.say(profile)
        if error is None and self._settings.verbose and self._settings.summarizes:
            self._summarize()

    def _artifact(self, name: str) -> pathlib.Path:
        folder = pathlib.Path(self._settings.artifacts_dir)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    @contextlib.contextmanager
    def _best_effort(self, complaint: str) -> Iterator[None]:
        """Turn an error into a warning, so that it does not take the place of the export's own outcome."""
        try:
            yield
        except Exception as error:
            log_fallback(complaint)
            self._conversion.findings.warn(f"{complaint}. {summarize(error)}")
            self._terminal.say(f"{complaint}. {summarize(error)}")

    @contextlib.contextmanager
    def step(self, name: str, *, quietly: bool = False) -> Iterator[None]:
        """Show and time one step. Any error leaves as an ExportError that names the step."""
        start = time.perf_counter()
        self._passed[name] = True
        try:
            with self._terminal.following(name, list(STEPS).index(name) / len(STEPS)):
                yield
        except BaseException as error:
            self._passed[name] = False
            if isinstance(error, ExportError):
                error.step = error.step or name
            elif isinstance(error, Exception):
                raise ExportError(summarize(error), step=name) from error
            raise
        finally:
            if quietly and self._passed[name]:
                del self._passed[name]
            else:
                self._terminal.end(name, self._passed[name], time.perf_counter() - start)

    def dump_exported_program(self) -> None:
        if self._settings.dump_exported_program:
            with self._best_effort("The ExportedProgram could not be saved"):
                torch.export.save(self._conversion.exported, path := self._artifact(f"{self._stem}.pt2"))  # type: ignore
                self._terminal.say(f"ExportedProgram: {path}")

    def verify(self, verifier: Verifier) -> None:
        """Raise if the file differs from the model. One that could not be judged gets a warning."""
        self.verification = verifier.result
        for name, check in verifier.steps():
            with self.step(name):
                self._passed[name] = check()
            if not self._passed[name] and verifier.result.is_complete:
                failure = VerificationFailure(verifier.result.verdict(), verifier.result)
                failure.step = name
                raise failure
            if not self._passed[name]:
                self._conversion.findings.warn(verifier.result.verdict())
                return

    def _summarize(self) -> None:
        conversion = self._conversion
        assert conversion.program is not None
        stored = conversion.program.model.graph.initializers.values()
        size = sum(value.const_value.nbytes for value in stored if value.const_value is not None)
        in_float = float_bytes(conversion.tensors, conversion.layers)
        is_smaller = in_float and any(layer.is_quantized for layer in conversion.layers)
        share = f", {size / in_float:.2f} of the float model's" if is_smaller else ""
        action = (
            f"Wrote {os.fspath(self._file)}" if isinstance(self._file, (str, os.PathLike)) else "Exported the model"
        )
        written = f"{action}: {_markdown.byte_size(size)} of tensors{share}."
        for line in summary(written, conversion.layers, conversion.findings, self.verification):
            self._terminal.say(line)
