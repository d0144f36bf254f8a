"""Writes the table of flows against runtimes in docs/targets.md. `tox -e runtimes` checks each cell of it."""

from __future__ import annotations

import functools
import pathlib
import re
import tempfile
from collections.abc import Callable

import no_telemetry  # noqa: F401

import torch

import runtimes
import torch_onnx_q
from flows import FLOWS, Flow
from measuring import sqnr

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "targets.md"
# The target to export for, and how to run the file.
RUNTIMES = {
    "ONNX Runtime": ("onnx", runtimes.in_onnxruntime),
    "Its web build": ("onnx", runtimes.on_the_web),
    "OpenVINO": ("openvino", runtimes.in_openvino),
    "QNN": ("qnn", runtimes.on_the_npu),
    "TensorRT": ("tensorrt", runtimes.engine_bytes),
    "OpenCV": ("onnx", runtimes.in_opencv),
    "tract": ("onnx", runtimes.in_tract),
}
HEADER = f"| Flow | {' | '.join(RUNTIMES)} |"


def _outcome(flow: Flow, expected: torch.Tensor, path: pathlib.Path, run: Callable[..., object]) -> str:
    try:
        result = run(path, [flow.x.numpy()])
    except Exception:
        return "fails"
    if isinstance(result, int):
        return "builds"
    is_right = result.shape == expected.shape and sqnr(expected.numpy(), result) >= flow.decibels
    return "yes" if is_right else "**wrong**"


def _falls_back(outcome: Callable[..., str]) -> bool:
    """Whether a file runs under QNN, but only with the CPU's help."""
    runs = (functools.partial(runtimes.on_the_npu, with_cpu=with_cpu, soc_model="57") for with_cpu in (False, True))
    return [outcome(run) == "fails" for run in runs] == [True, False]


def row(name: str) -> str:
    torch.manual_seed(0)
    flow, cells = FLOWS[name], []
    model = flow.build()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        outcome = functools.partial(_outcome, flow, model(flow.x))

        @functools.cache
        def file_for(target: str) -> pathlib.Path:
            with torch_onnx_q.options(target=target, exact=flow.exact):
                path = pathlib.Path(folder, f"{target}.onnx")
                torch_onnx_q.export(model, (flow.x,), path, verbose=False, external_data=False)
            return path

        for target, run in RUNTIMES.values():
            try:
                cells.append(outcome(file_for(target), run))
            except torch_onnx_q.ExportError:
                is_on_the_cpu = target == "qnn" and _falls_back(functools.partial(outcome, file_for("onnx")))
                cells.append("CPU" if is_on_the_cpu else "refused")
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    table = "\n".join([HEADER, "| --- " * (1 + len(RUNTIMES)) + "|", *map(row, FLOWS)])
    PAGE.write_text(re.sub(r"(?m)^\| Flow \|.*\n(\|.*\n)*", table + "\n", PAGE.read_text("utf-8")), "utf-8")
