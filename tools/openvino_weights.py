"""Times one row through 4-bit layers in OpenVINO, over the time of the same layers on expanded weights."""

from __future__ import annotations

import pathlib
import tempfile
import warnings

import no_telemetry  # noqa: F401

import openvino
import torch
from torch import nn
from torchao import quantization as ao

import measuring
import torch_onnx_q
from flows import by_torchao

FILES = {
    "Exact": {"target": "openvino"},
    "exact=False": {"target": "openvino", "exact": False},
    "expanded": {},  # The default target's packed bytes are what OpenVINO expands to float32.
}
COLUMNS = list(FILES)[:-1]


def runner(path: pathlib.Path, x: torch.Tensor, threads: int) -> measuring.Runner:
    """The input is set once. Handing it over in Python would take half as long as the smallest layer."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x.numpy()))
    return request.infer


def row(layers: int, width: int, mapping: ao.MappingType, folder: pathlib.Path) -> str:
    config, x = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), mapping), torch.randn(1, width)
    model = by_torchao(config, nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).eval())
    for name, options in FILES.items():
        with torch_onnx_q.options(**options):
            torch_onnx_q.export(model, (x,), folder / f"{name}.onnx", verbose=False)
    by_threads = [
        measuring.interleaved_times({name: runner(folder / f"{name}.onnx", x, threads) for name in FILES}, rounds=15)
        for threads in (1, 2)
    ]
    pairs = ([f"{times[name] / times['expanded']:.2f}" for times in by_threads] for name in COLUMNS)
    return f"| {layers} of width {width}, {mapping.name.lower()} | {' | '.join(map(' / '.join, pairs))} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"| Layers | {' | '.join(COLUMNS)} |\n" + "| --- " * (1 + len(COLUMNS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for layers, width in ((1, 2048), (8, 2048), (1, 4096)):
            for mapping in (ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC):
                print(row(layers, width, mapping, pathlib.Path(folder)))
