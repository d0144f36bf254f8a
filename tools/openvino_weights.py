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

# The default target's packed bytes are what OpenVINO expands to float32.
TARGETS = ("openvino", "onnx")
SETTINGS = {
    "Default settings": {"INFERENCE_PRECISION_HINT": "f32"},  # That is the default, except on CPUs with bfloat16.
    "Exact": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
}


def runner(path: pathlib.Path, x: torch.Tensor, settings: dict[str, object]) -> measuring.Runner:
    """The input is set once. Handing it over in Python would take half as long as the smallest layer."""
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    request.set_input_tensor(openvino.Tensor(x.numpy()))
    return request.infer


def row(layers: int, width: int, mapping: ao.MappingType, folder: pathlib.Path) -> str:
    config, x = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), mapping), torch.randn(1, width)
    model = by_torchao(config, nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).eval())
    for target in TARGETS:
        with torch_onnx_q.options(target=target):
            torch_onnx_q.export(model, (x,), folder / f"{target}.onnx", verbose=False)

    def ratio(settings: dict[str, object]) -> str:
        runners = {target: runner(folder / f"{target}.onnx", x, settings) for target in TARGETS}
        times = measuring.interleaved_times(runners, rounds=15)
        return f"{times['openvino'] / times['onnx']:.2f}"

    pairs = ([ratio({**each, "INFERENCE_NUM_THREADS": threads}) for threads in (1, 2)] for each in SETTINGS.values())
    return f"| {layers} of width {width}, {mapping.name.lower()} | {' | '.join(map(' / '.join, pairs))} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"| Layers | {' | '.join(SETTINGS)} |\n" + "| --- " * (1 + len(SETTINGS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for layers, width in ((1, 2048), (8, 2048), (1, 4096)):
            for mapping in (ao.MappingType.SYMMETRIC, ao.MappingType.ASYMMETRIC):
                print(row(layers, width, mapping, pathlib.Path(folder)))
