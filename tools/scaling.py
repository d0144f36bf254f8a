"""Export time and extra memory as a model gets ten times the layers, or ten times the weights."""

import multiprocessing
import pathlib
import tempfile
import threading
import time
import warnings

import no_telemetry  # noqa: F401

import psutil
import torch
from torch import nn
from torch.ao.quantization import quantize_dynamic

import torch_onnx_q

SIZES = {"base": (30, 1024), "10 times the layers": (300, 1024), "10 times the weights": (30, 3238)}


def export_cost(model: nn.Module, x: torch.Tensor) -> tuple[float, float]:
    """Seconds, and the most bytes by which the process grew."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        torch_onnx_q.export(model, x, pathlib.Path(folder, "model.onnx"), verbose=False)
        seconds = time.perf_counter() - start
    done.set()
    return seconds, max(sizes) - sizes[0]


def measure(layers: int, width: int) -> tuple[float, float]:
    warnings.simplefilter("ignore")
    blocks = (quantize_dynamic(nn.Sequential(nn.Linear(width, width), nn.GELU())) for _ in range(layers))
    model, x = nn.Sequential(*blocks).eval(), torch.randn(2, width)
    torch_onnx_q.export(model[:1], x, verbose=False)  # Imports and caches, which do not grow with the model.
    return export_cost(model, x)


def main() -> None:
    print("| Model | Weights, MB | Export time, base = 1 | Peak extra memory, MB |\n| --- | --- | --- | --- |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = {name: pool.apply(measure, size) for name, size in SIZES.items()}
    for name, (seconds, extra) in results.items():
        layers, width = SIZES[name]
        print(f"| {name} | {layers * width**2 / 1e6:.0f} | {seconds / results['base'][0]:.1f} | {extra / 1e6:.0f} |")


if __name__ == "__main__":
    main()
