"""This driver runs OpenVINO's CPU plugin in the child process."""

import sys
from collections.abc import Sequence

import numpy as np

# Its own choices would be bfloat16 on some CPUs, and int8 inputs for compressed weights.
_AS_WRITTEN = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected")


class Driver:
    def __init__(self) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        self._core, self.version = openvino.Core(), openvino.__version__.partition("-")[0]

    def run(self, path: str, calls: Sequence[dict[str, np.ndarray]]) -> tuple[list[dict[str, np.ndarray]], int]:
        compiled = self._core.compile_model(path, "CPU", _AS_WRITTEN)
        names = {name for port in compiled.inputs for name in port.names}  # It drops an input that nothing reads.
        runs = (compiled({name: feeds[name] for name in feeds if name in names}) for feeds in calls)
        results = [{name: array for port, array in run.items() for name in port.names} for run in runs]
        nodes = compiled.get_runtime_model().get_ordered_ops()
        kernels = (node for node in nodes if node.get_rt_info()["layerType"].astype(str) in _LAYERS)
        # A kernel's own precision is that of its weights also where it expands them to float.
        types = [kernel.get_input_element_type(0).get_type_name() for kernel in kernels]
        return results, types.count("u8") + types.count("i8")
