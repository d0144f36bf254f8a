"""This driver runs one of ONNX Runtime's other providers in the child process, and tells what it leaves to the CPU."""

import importlib
import json
import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import onnxruntime

Arrays = dict[str, np.ndarray]
_PLUGINS = {"webgpu": "onnxruntime_ep_webgpu"}
_CPU, _SIZES = "CPUExecutionProvider", {"int64", "int32", "bool"}
_PROBE = '<ir_version: 8, opset_import: ["": 13]> probe (float[2] x) => (float[2] y) { y = Relu(x) }'


class Driver:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")  # It proves numbers and placement too.
        import onnx.parser
        import onnxruntime

        self._onnxruntime, self.version = onnxruntime, onnxruntime.__version__
        wanted, built_in = f"{name}executionprovider", onnxruntime.get_available_providers()
        self._provider = next((each for each in built_in if each.lower() == wanted), "")
        self._devices = []
        if not self._provider and name in _PLUGINS:
            plugin = importlib.import_module(_PLUGINS[name])
            onnxruntime.register_execution_provider_library(name, plugin.get_library_path())
            self._provider = plugin.get_ep_name()
            self._devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == self._provider][:1]
        if not self._provider:
            raise LookupError(f"It has no provider '{name}', but only {', '.join(built_in)}.")
        self._open(onnx.parser.parse_model(_PROBE).SerializeToString(), onnxruntime.SessionOptions())

    def _open(self, model: str | bytes, options: "onnxruntime.SessionOptions") -> "onnxruntime.InferenceSession":
        if self._devices:
            options.add_provider_for_devices(self._devices, {})
        providers = None if self._devices else list(dict.fromkeys([self._provider, _CPU]))
        session = self._onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
        if self._provider not in session.get_providers():  # It would go on with the CPU alone.
            raise LookupError(f"{self._provider} finds no device, or lacks a library.")
        return session

    def run(self, path: str, calls: Sequence[Arrays]) -> tuple[list[Arrays], None, dict[str, str]]:
        """Return the outputs, and by name the operators that the CPU ran on more than sizes and indices."""
        with tempfile.TemporaryDirectory() as folder:
            options = self._onnxruntime.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, os.path.join(folder, "profile")
            session = self._open(path, options)
            names = [output.name for output in session.get_outputs()]
            try:
                results = [dict(zip(names, session.run(None, feeds))) for feeds in calls]
            except Exception as error:
                if "requires f16 but the device" in str(error):
                    raise LookupError("The file needs an adapter with shader-f16, which this one lacks.") from error
                raise
            with open(session.end_profiling(), "rb") as profile:
                events = [event for event in json.load(profile) if event.get("args", {}).get("provider") == _CPU]
        on_the_cpu = {
            event["name"].removesuffix("_kernel_time"): event["args"]["op_name"]
            for event in events
            if _has_values(event["args"].get("input_type_shape", ()))
            and event["args"]["op_name"] not in ("Shape", "Size", "If", "Loop")
        }
        return results, None, {} if self._provider == _CPU else on_the_cpu


def _has_values(operands: Sequence[dict[str, list[int]]]) -> bool:
    return any(kind not in _SIZES for operand in operands for kind in operand)
