"""Writes the table of flows against runtimes in docs/targets.md. Tests check each cell of it.

python tools/runtime_table.py [COLUMN ...]

Each environment of tox has the runtimes of some columns. Without a name, it writes those of `tox -e table`.
"""

from __future__ import annotations

import functools
import pathlib
import re
import sys
import tempfile
from collections.abc import Callable, Sequence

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
    "WebGPU": ("web", runtimes.on_webgpu),
    "Arm": ("onnx", runtimes.on_arm),
    "OpenVINO": ("openvino", runtimes.in_openvino),
    "QNN": ("qnn", runtimes.on_the_npu),
    "TensorRT": ("tensorrt", runtimes.engine_bytes),
    "OpenCV": ("onnx", runtimes.in_opencv),
    "tract": ("onnx", runtimes.in_tract),
}
OF_THEIR_OWN_ENVIRONMENTS = ("WebGPU", "Arm")
USUAL = [name for name in RUNTIMES if name not in OF_THEIR_OWN_ENVIRONMENTS]
HEADER = f"| Flow | {' | '.join(RUNTIMES)} |"


def _outcome(flow: Flow, expected: torch.Tensor, path: pathlib.Path, run: Callable[..., object]) -> str:
    try:
        result = run(path, [flow.x.numpy()])
    except Exception:
        return "fails"
    if isinstance(result, int):
        return "builds"
    results = result if run is runtimes.on_arm else [result]
    if not all(each.shape == expected.shape and sqnr(expected.numpy(), each) >= flow.decibels for each in results):
        return "**wrong**"
    return "partly" if run is runtimes.on_webgpu and runtimes.leaves_webgpu(path, [flow.x.numpy()]) else "yes"


def _falls_back(outcome: Callable[..., str]) -> bool:
    """Whether a file runs under QNN, but only with the CPU's help."""
    runs = (functools.partial(runtimes.on_the_npu, with_cpu=with_cpu, soc_model="57") for with_cpu in (False, True))
    return [outcome(run) == "fails" for run in runs] == [True, False]


def cells(name: str, columns: Sequence[str]) -> list[str]:
    torch.manual_seed(0)
    flow, found = FLOWS[name], []
    model = flow.build()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        outcome = functools.partial(_outcome, flow, model(flow.x))

        @functools.cache
        def file_for(target: str) -> pathlib.Path:
            with torch_onnx_q.options(target=target, exact=flow.exact):
                path = pathlib.Path(folder, f"{target}.onnx")
                torch_onnx_q.export(model, (flow.x,), path, verbose=False, external_data=False)
            return path

        for target, run in (RUNTIMES[column] for column in columns):
            try:
                found.append(outcome(file_for(target), run))
            except torch_onnx_q.ExportError:
                is_on_the_cpu = target == "qnn" and _falls_back(functools.partial(outcome, file_for("onnx")))
                found.append("CPU" if is_on_the_cpu else "refused")
    return found


def documented(name: str, columns: Sequence[str]) -> list[str]:
    lines = PAGE.read_text("utf-8").splitlines()
    row = next(line for line in lines[lines.index(HEADER) :] if line.startswith(f"| {name} |"))
    by_column = dict(zip(RUNTIMES, row.strip("| ").split(" | ")[1:]))
    return [by_column[column] for column in columns]


def row(name: str, columns: Sequence[str]) -> str:
    by_column = dict(zip(RUNTIMES, documented(name, list(RUNTIMES)))) | dict(zip(columns, cells(name, columns)))
    return f"| {name} | {' | '.join(by_column.values())} |"


if __name__ == "__main__":
    rows = [row(name, sys.argv[1:] or USUAL) for name in FLOWS]
    table = "\n".join([HEADER, "| --- " * (1 + len(RUNTIMES)) + "|", *rows])
    PAGE.write_text(re.sub(r"(?m)^\| Flow \|.*\n(\|.*\n)*", table + "\n", PAGE.read_text("utf-8")), "utf-8")
