"""Opens files in the runtimes that people deploy on, through their own interfaces and with none of our code."""

from __future__ import annotations

import functools
import json
import os
import pathlib
import subprocess
from collections.abc import Sequence
from typing import Any

import no_telemetry  # noqa: F401

import numpy as np
import onnx
import onnxruntime

import arm
import webgpu
from measuring import compile_for_openvino

Path = str | os.PathLike[str]
_WEB_SCRIPT = pathlib.Path(__file__).with_name("run_on_the_web.cjs")


class Rejected(Exception):
    """TensorRT's parser or builder does not take the file as it is written."""


def _named(path: Path, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    names = [value.name for value in onnx.load(path, load_external_data=False).graph.input]
    return dict(zip(names, inputs, strict=True))


def in_onnxruntime(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, _named(path, inputs))[0]


def on_the_web(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """ONNX Runtime's WebAssembly build, under Node. NODE_PATH must lead to onnxruntime-web."""
    feeds = {
        name: {"type": array.dtype.name, "dims": array.shape, "data": array.flatten().tolist()}
        for name, array in _named(path, inputs).items()
    }
    command = ["node", str(_WEB_SCRIPT), str(path)]
    done = subprocess.run(command, input=json.dumps(feeds), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    result = json.loads(done.stdout)
    return np.array(result["data"]).reshape(result["dims"])


def on_webgpu(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    return webgpu.run(pathlib.Path(path), _named(path, inputs)).outputs[0]


def leaves_webgpu(path: Path, inputs: Sequence[np.ndarray]) -> bool:
    """Whether any value goes between the CPU and the GPU, but for the inputs and the outputs."""
    return bool(webgpu.run(pathlib.Path(path), _named(path, inputs)).copies)


def on_arm(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The results of all cores, one after another."""
    return np.stack([arm.run_on(core, pathlib.Path(path), _named(path, inputs))[0] for core in arm.CORES])


def in_openvino(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    return compile_for_openvino(path, 1)(list(inputs))[0]


@functools.cache
def _npu() -> tuple[list[Any], dict[str, str]]:
    import onnxruntime_qnn

    onnxruntime.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
    return devices[:1], {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}


def on_the_npu(path: Path, inputs: Sequence[np.ndarray], with_cpu: bool = False, **settings: str) -> np.ndarray:
    """With `soc_model`, the simulator computes in float16 as that chip does, and has more float operators."""
    devices, usual = _npu()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not with_cpu)))
    options.add_provider_for_devices(devices, usual | settings)
    return onnxruntime.InferenceSession(path, options, enable_fallback=False).run(None, _named(path, inputs))[0]


def in_opencv(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    import cv2

    network = cv2.dnn.readNetFromONNX(str(path))
    for name, array in _named(path, inputs).items():
        network.setInput(array, name)
    return network.forward()


def in_tract(path: Path, inputs: Sequence[np.ndarray]) -> np.ndarray:
    import tract

    return tract.onnx().load(str(path)).into_model().into_runnable().run(list(inputs))[0].to_numpy()


def engine_bytes(path: Path, inputs: Sequence[np.ndarray]) -> int:
    """The size of TensorRT's engine. A warning that it reads a type as another counts as a rejection."""
    import tensorrt_rtx_bindings as tensorrt

    messages = []

    class Log(tensorrt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(tensorrt.ILogger.WARNING):
                messages.append(message)

    builder = tensorrt.Builder(log := Log())
    network = builder.create_network(0)
    parser, config = tensorrt.OnnxParser(network, log), builder.create_builder_config()
    if not parser.parse_from_file(str(path)) or any("INT8 instead" in message for message in messages):
        raise Rejected("\n".join(messages))
    profile = builder.create_optimization_profile()
    for name, array in _named(path, inputs).items():
        profile.set_shape(name, array.shape, array.shape, array.shape)
    config.add_optimization_profile(profile)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise Rejected("\n".join(messages))
    return int(engine.nbytes)
