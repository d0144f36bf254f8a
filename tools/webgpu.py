"""Runs files on ONNX Runtime's WebGPU provider, and reads from its profile where each node ran."""

import collections
import dataclasses
import functools
import json
import os
import pathlib
import tempfile
from collections.abc import Mapping

import no_telemetry  # noqa: F401

import numpy as np
import onnxruntime


@dataclasses.dataclass(frozen=True)
class Run:
    outputs: list[np.ndarray]
    on_the_cpu: collections.Counter[str]  # By operator.
    copies: collections.Counter[str]  # Between nodes, by direction. Inputs and outputs may need further ones.


@functools.cache
def _devices() -> list[onnxruntime.OrtEpDevice]:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime_ep_webgpu as plugin

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.get_ep_name()][:1]


def run(path: pathlib.Path, feeds: Mapping[str, np.ndarray]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix, options.log_severity_level = True, f"{folder}/profile", 3
        options.add_provider_for_devices(_devices(), {})
        session = onnxruntime.InferenceSession(path, options, enable_fallback=False)
        outputs = session.run(None, dict(feeds))
        events = json.loads(pathlib.Path(session.end_profiling()).read_bytes())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    return Run(
        outputs,
        collections.Counter(node["op_name"] for node in nodes if node["provider"] == "CPUExecutionProvider"),
        collections.Counter(node["op_name"] for node in nodes if node["op_name"].startswith("Memcpy")),
    )
