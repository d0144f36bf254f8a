"""This module describes one of ONNX Runtime's other providers as a driver."""

import pathlib

from torch_onnx_q._targets._target import Driver

_SUFFIX = "ExecutionProvider"
# By a provider's name in lower case: what people call it, and the package that has it.
_KNOWN = {
    "webgpu": ("WebGPU", "onnxruntime-ep-webgpu"),
    "cuda": ("CUDA", "onnxruntime-gpu"),
    "tensorrt": ("TensorRT", "onnxruntime-gpu"),
    "dml": ("DirectML", "onnxruntime-directml"),
}


def driver_for(provider: str) -> Driver:
    """Return the driver for a name such as "CUDAExecutionProvider" or "cuda"."""
    name = provider.lower().removesuffix(_SUFFIX.lower())
    title, package = _KNOWN.get(name, (provider.removesuffix(_SUFFIX), "onnxruntime"))
    script = pathlib.Path(__file__).with_name("_provider_driver.py")
    return Driver(f"ONNX Runtime {{}} on {title}", script, package, arguments=(name,), device=title, is_required=True)
