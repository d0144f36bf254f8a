"""Peak memory of ONNX Runtime as it loads 4-bit weights, over that of the float file."""

import pathlib
import subprocess
import sys
import tempfile
import warnings

import no_telemetry  # noqa: F401

import torch
from torch import nn

import torch_onnx_q
import zoo

WIDTH, LAYERS = 2048, 12
FILES = {"default": {}, "default, exact=False": {"exact": False}, "onnxruntime": {"target": "onnxruntime"}}
# Linux's high-water mark, which unlike that of `resource` is not inherited from the parent.
LOADING = """
import pathlib, re, sys
import numpy, onnxruntime
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
before = peak()
session = onnxruntime.InferenceSession(sys.argv[1])
(x,) = session.get_inputs()
session.run(None, {x.name: numpy.ones(x.shape, numpy.float32)})
print((peak() - before) * 1024)
"""


def peak_bytes(model: nn.Module, **options: object) -> int:
    with tempfile.TemporaryDirectory() as folder, torch_onnx_q.options(**options):
        path = pathlib.Path(folder, "model.onnx")
        torch_onnx_q.export(model, (torch.randn(1, WIDTH),), path, verbose=False)
        return int(subprocess.check_output([sys.executable, "-c", LOADING, path]))


def main() -> None:
    warnings.simplefilter("ignore")
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).eval()
    quantized, in_float = zoo.weight_only(model, 4), peak_bytes(model)
    print(f"| File | Peak, MB | Over the float file's {in_float / 1e6:.0f} MB |\n| --- | --- | --- |")
    for name, options in FILES.items():
        peak = peak_bytes(quantized, **options)
        print(f"| {name} | {peak / 1e6:.0f} | {peak / in_float:.2f} |")


if __name__ == "__main__":
    main()
