"""Exports the parts of one model, and gathers what the user is told."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import pathlib
import time
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from torch_onnx_q import _core, _saving
from torch_onnx_q._errors import VerificationFailure, summarize, warn
from torch_onnx_q._execution import _measures
from torch_onnx_q._findings import Findings
from torch_onnx_q._pretrained._merging import either
from torch_onnx_q._pretrained._part import Part
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._runtime import Runtime, RuntimeFailure
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._verification._result import Verification

# How far the logits of a whole generation may lie below those of the verified calls, and what is always enough.
_MARGIN, _ENOUGH = 20.0, 50.0
_MARGIN_WITH_CODES, _ENOUGH_WITH_CODES = 10.0, 20.0  # Any last bit can flip an activation's code.


def _add(total: Verification, more: Verification) -> None:
    for name, value in vars(more).items():
        own = getattr(total, name)
        if name == "timing":  # That of the slowest graph.
            total.timing = max(filter(None, [own, value]), key=lambda timing: timing.seconds, default=None)
        else:
            setattr(total, name, own and value if isinstance(own, bool) else own + value)


@dataclasses.dataclass
class Exporter:
    reporting: Reporting
    opset: int | None
    verification: Verification | None  # None skips it.
    findings: Findings = dataclasses.field(default_factory=Findings)
    reports: list[pathlib.Path] = dataclasses.field(default_factory=list)
    _rounds_activations: bool = False

    def export(self, part: Part, file: pathlib.Path | None, external_data: bool = False) -> ir.Model:
        if file is not None:
            file.parent.mkdir(exist_ok=True)
        destination = _core.Destination(file, external_data)
        outcome = _core.export(
            part.request(self.opset), destination, self.reporting, None if self.verification is None else part.calls()
        )
        self.findings.add(outcome.findings)
        self.reports += filter(None, [outcome.report])
        if outcome.verification is not None:
            self.add(outcome.verification, any(layer.activations != "float" for layer in outcome.layers))
        return outcome.program.model

    def export_merged(self, switch: str, parts: Sequence[Part], file: pathlib.Path) -> None:
        """Write two parts as one file, which runs the first if its input `switch` is true."""
        merged = torch.onnx.ONNXProgram(either(switch, *(self.export(part, None) for part in parts)), None)
        _saving.save(merged, file, external_data=False, with_weights=True, weights_as_inputs=False)

    def write_json(self, file: pathlib.Path, contents: object) -> None:
        file.write_text(json.dumps(contents, indent=2), encoding="utf-8")

    def add(self, verification: Verification, rounds_activations: bool) -> None:
        assert self.verification is not None
        _add(self.verification, verification)
        self._rounds_activations |= rounds_activations

    def note(self, message: str) -> None:
        self.findings.note(message)
        self._say(f"Note: {message}")

    def warn(self, message: str) -> None:
        self.findings.warn(message)
        self._say(f"Warning: {message}")
        warn(message)

    def _say(self, message: str) -> None:
        with contextlib.closing(Terminal(self.reporting.verbose)) as terminal:
            terminal.say(message)

    def compare_tokens(
        self, in_pytorch: Callable[[], Tensor], in_file: Callable[[Runtime, np.ndarray], np.ndarray]
    ) -> None:
        """Each gives logits as `[batch, step, vocabulary]`. The file is fed PyTorch's tokens, and cannot drift."""
        verification = self.verification
        if verification is None or not verification.ok:
            return
        with contextlib.closing(Terminal(self.reporting.verbose)) as terminal, terminal.following("tokens"):
            start, expected = time.perf_counter(), in_pytorch().float().cpu().numpy()
            try:
                with Runtime() as runtime:
                    runtime.allow_for(0, time.perf_counter() - start)
                    self._judge(verification, expected, in_file(runtime, expected.argmax(-1)))
            except RuntimeFailure as error:
                log_fallback("the runtime fails while it generates")
                verification.problems.append(f"ONNX Runtime cannot generate with the file. {summarize(error)}")
            terminal.end("tokens", verification.ok, time.perf_counter() - start)
        if not verification.ok:
            raise VerificationFailure(verification.verdict(), verification)
        self._say(verification.notes[-1])

    def _judge(self, verification: Verification, expected: np.ndarray, actual: np.ndarray) -> None:
        same = expected.argmax(-1) == actual.argmax(-1)
        agreement = min(map(_measures.sqnr, expected, actual))
        verified = min(min(each.sqnr, each.noise_floor) for each in verification.outputs if each.name == "logits")
        margin, enough = (_MARGIN_WITH_CODES, _ENOUGH_WITH_CODES) if self._rounds_activations else (_MARGIN, _ENOUGH)
        count = f"{same.sum()} of {same.size} greedy tokens are PyTorch's, and the logits agree to {agreement:.0f} dB."
        if agreement < min(verified - margin, enough):
            verification.problems.append(f"Generation differs, though single calls agree: {count}")
        else:
            verification.notes.append(count if same.all() else f"{count} That error decides the others.")
