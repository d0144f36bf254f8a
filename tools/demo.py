"""Quantizes a speech model, exports it, runs it in ONNX Runtime, and prints agreement, size and speed."""

from __future__ import annotations

import io
import pathlib
import tempfile
import warnings

import no_telemetry  # noqa: F401

import torch

import torch_onnx_q
import zoo
from measuring import interleaved_times, onnxruntime_runner, pytorch_runner, sqnr


def main() -> None:
    warnings.simplefilter("ignore")  # PyTorch announces that its quantization API is going away.
    if torch.backends.quantized.engine == "none":  # As on Apple Silicon.
        torch.backends.quantized.engine = "qnnpack"
    torch.manual_seed(0)
    torch.set_num_threads(1)
    original, audio = zoo.SpeechModel().eval(), (torch.randn(1, 3840),)
    saved = io.BytesIO()
    torch.save(zoo.fx_dynamic(original, audio), saved)
    saved.seek(0)
    model = torch.load(saved, weights_only=False).eval()

    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "speech.onnx")
        axes = ({0: "batch", 1: "samples"},)
        torch_onnx_q.export(model, audio, path, dynamic_shapes=axes, external_data=False, verify=True)
        size = path.stat().st_size
        runners = {"pytorch": pytorch_runner(model, audio), "file": onnxruntime_runner(path, audio, threads=1)}

    float_size = sum(parameter.nbytes for parameter in original.parameters())
    times = interleaved_times(runners, rounds=15)
    print(f"\nAgreement with the PyTorch quantized model: {sqnr(runners['pytorch'](), runners['file']()):.0f} dB")
    print(f"Size: {size / 1e6:.1f} MB, {size / float_size:.2f} of the float model (its convolution is not quantized)")
    print(f"Time on one thread: {times['file'] * 1e3:.2f} ms, {times['file'] / times['pytorch']:.2f} of PyTorch's")


if __name__ == "__main__":
    main()
