"""An `Exporter` writes the ONNX files of one folder, and gathers what the user is told."""

import contextlib
import dataclasses
import pathlib
import time
from collections.abc import Sequence

import onnx_ir as ir
import torch

from torch_onnx_q import _core, _saving
from torch_onnx_q._arguments._graph_spec import GraphSpec
from torch_onnx_q._arguments._request import Call, request_for_spec
from torch_onnx_q._errors import VerificationFailure
from torch_onnx_q._findings import Findings
from torch_onnx_q._inventory._layers import Layer
from torch_onnx_q._loss import Loss
from torch_onnx_q._pretrained._generation import compare_generation
from torch_onnx_q._pretrained._layouts._layout import OnnxFile, Written
from torch_onnx_q._pretrained._looping import for_each_picture
from torch_onnx_q._pretrained._merging import either
from torch_onnx_q._pretrained._tasks._task import Generation
from torch_onnx_q._reporting import Reporting
from torch_onnx_q._reporting._terminal import Terminal
from torch_onnx_q._targets import Host
from torch_onnx_q._verification import Verification


def calls_of(graph: GraphSpec) -> list[Call]:
    return [(tuple(feeds.values()), {}) for feeds in graph.samples or [graph.example()]]


@dataclasses.dataclass
class Exporter:
    reporting: Reporting
    opset: int | None
    verification: Verification | None  # None skips it.
    findings: Findings = dataclasses.field(default_factory=Findings)
    layers: list[Layer] = dataclasses.field(default_factory=list)
    reports: list[pathlib.Path] = dataclasses.field(default_factory=list)
    rounds_activations: bool = False
    noise: float = 0.0  # The largest relative error of a right layer.
    loss: Loss | None = None

    def write(self, folder: pathlib.Path, file: OnnxFile) -> Written:
        (path := folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        written = self._write(path, file)
        if file.own_names:
            model = ir.load(path)
            for value in (*model.graph.inputs, *model.graph.outputs):
                value.name = file.own_names.get(str(value.name), value.name)
            ir.save(model, path)
        return written

    def _write(self, path: pathlib.Path, file: OnnxFile) -> Written:
        if not (file.switch or file.loops):
            outcome = self._export(file.graphs[0], _core.Destination(path, file.external_data, is_draft=True))
            return Written(file, outcome.program.model, outcome.shares_cache)
        parts = [self._export(graph, _core.Destination()).program.model for graph in file.graphs]
        whole = either(file.switch, *parts) if file.switch else for_each_picture(parts[0], file.graphs[0])
        merged = torch.onnx.ONNXProgram(whole, None)
        _saving.save(merged, path, external_data=file.external_data, with_weights=True, weights_as_inputs=False)
        return Written(file, merged.model, shares_cache=False)

    def _export(self, graph: GraphSpec, destination: _core.Destination) -> _core.Outcome:
        reporting = dataclasses.replace(self.reporting, summarizes=False)
        samples = None if self.verification is None else calls_of(graph)
        outcome = _core.export(request_for_spec(graph, self.opset), destination, reporting, samples)
        self.findings.add(outcome.findings)
        self.layers += outcome.layers
        self.reports += filter(None, [outcome.report])
        self.rounds_activations |= outcome.rounds_activations
        self.noise = max(self.noise, outcome.noise)
        if self.verification is not None and outcome.verification is not None:
            self.verification.add(outcome.verification)
        return outcome

    def compare(self, generation: Generation, host: Host, folder: pathlib.Path, files: Sequence[OnnxFile]) -> None:
        if (verification := self.verification) is None or not verification.ok:
            return
        with contextlib.closing(Terminal(self.reporting.verbose)) as terminal, terminal.following("tokens"):
            start = time.perf_counter()
            compare_generation(generation, host, folder, files, verification, self.rounds_activations, self.noise)
            terminal.end("tokens", verification.ok, time.perf_counter() - start)
        if not verification.ok:
            raise VerificationFailure(verification.verdict(), verification)
