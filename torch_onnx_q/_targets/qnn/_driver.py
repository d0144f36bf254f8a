"""This driver runs Qualcomm's HTP back end in the child process. On x86 that is its own simulator."""

import platform
from collections.abc import Sequence

import numpy as np

_PROVIDER = "QNNExecutionProvider"
_SIMULATED_CHIP = "57"  # Snapdragon 8 Gen 3. Without one, the simulator has float32 where a device has float16.


class Driver:
    def __init__(self) -> None:
        import onnxruntime
        import onnxruntime_qnn

        onnxruntime.disable_telemetry_events()
        onnxruntime.register_execution_provider_library(_PROVIDER, onnxruntime_qnn.get_library_path())
        devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == _PROVIDER]
        if not devices:
            raise RuntimeError("it finds no device")
        settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        if platform.machine().lower() in ("x86_64", "amd64"):
            settings["soc_model"] = _SIMULATED_CHIP
        self._options, self.version = onnxruntime.SessionOptions(), onnxruntime_qnn.__version__
        self._options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._options.add_provider_for_devices(devices[:1], settings)

    def run(self, path: str, calls: Sequence[dict[str, np.ndarray]]) -> tuple[list[dict[str, np.ndarray]], None]:
        import onnxruntime

        session = onnxruntime.InferenceSession(path, self._options, enable_fallback=False)
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, session.run(None, feeds))) for feeds in calls], None
