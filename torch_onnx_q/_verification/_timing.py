"""How long a call takes in ONNX Runtime, where it leaves the integer kernels, and what would help."""

from __future__ import annotations

import collections
import dataclasses
import json
import pathlib
import re
from collections.abc import Mapping

import numpy as np

from torch_onnx_q._graph._onnx_graph import MODULE, all_nodes, subgraphs
from torch_onnx_q._runtime import Runtime
from torch_onnx_q._verification._file import File
from torch_onnx_q._verification._kernels import INTEGER_KERNELS, Weights
from torch_onnx_q._verification._result import SlowLayer, Timing

_LONGEST_PROFILED_LOOP = 0.1  # Seconds. Each node of each step is an entry in the profile.
_LARGEST_OVERHEAD = 3  # Microseconds that the profiler adds to each node.
_LISTED, _WORTH_LISTING, _WORTH_ADVICE = 5, 0.01, 0.1
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvTranspose")
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "MatMulNBits", "MatMulBnb4")
_ACTIVATIONS = ("HardSwish", "HardSigmoid", "Sigmoid", "QuickGelu", "Gelu", "Tanh", "Mul", "GlobalAveragePool")
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "LeakyRelu", "Transpose")
_FUSED_NAME = re.compile(r"(_token_\d+|_nchwc|_quant|/\w+)*/?(_kernel_time)?$")

_QUANTIZE = "Quantize the layers that are still float."
_FUSE = "Fuse each batch norm with its convolution before quantizing."
_QUANTIZE_OUTPUTS = (
    "Choose a qconfig that quantizes the input and the output of each convolution, or target='openvino'."
)
_BETWEEN_LAYERS = "Activations run in float between the layers. ReLU would not, and target='openvino' fuses the others."
_BY_THE_RUNTIME = "target='onnxruntime' with exact=False lets the runtime quantize activations, and multiply integers."


@dataclasses.dataclass
class _Call:
    """Of one kernel in the main graph."""

    kernel: str
    module: str
    time: int = 0
    outside: int = 0  # The part of its time that is not spent in integer kernels.


def time_outside_integer_kernels(
    file: File, runtime: Runtime, folder: pathlib.Path, feeds: Mapping[str, np.ndarray], seconds: float
) -> Timing:
    """`seconds` is the time of a call without the profiler."""
    if seconds > _LONGEST_PROFILED_LOOP and any(map(subgraphs, file.model.graph)):
        return Timing(seconds)
    calls = _calls(file, runtime.profile(file.path, feeds, folder))
    total = sum(call.time for call in calls) or 1
    by_module: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for call in calls:
        by_module[call.module][call.kernel] += call.outside
    layers = [
        SlowLayer(module, [kernel for kernel, _ in (+kernels).most_common(3)], kernels.total() / total)
        for module, kernels in by_module.items()
        if kernels.total() >= total * _WORTH_LISTING
    ]
    layers.sort(key=lambda layer: -layer.share)
    advice = [text for text, time in _remedies(file, calls).most_common() if text and time >= total * _WORTH_ADVICE]
    return Timing(seconds, sum(call.outside for call in calls) / total, layers[:_LISTED], advice)


def _calls(file: File, profile: pathlib.Path) -> list[_Call]:
    """Of the last run. A node that the runtime has added counts for the module before it."""
    events = sorted(json.loads(profile.read_bytes()), key=lambda event: (event["ts"], -event["dur"]))
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    events = [event for event in events if event["cat"] == "Node" and event["ts"] >= start]
    overhead = min([_LARGEST_OVERHEAD, *(event["dur"] - 1 for event in events)])
    modules = {
        str(name): node.metadata_props.get(MODULE, "")
        for node in file.model.graph
        for name in (node.name, *(value.name for value in node.outputs))
    }
    loops = {node.op_type for node in all_nodes(file.model) if subgraphs(node)}
    calls, end_of_loop = list[_Call](), start
    for event in events:
        kernel = event["args"]["op_name"]
        if event["ts"] >= end_of_loop:
            calls.append(
                _Call(kernel, modules.get(_FUSED_NAME.sub("", event["name"]), calls[-1].module if calls else ""))
            )
        if kernel in loops:  # Its own entry is mostly the profiler's time, so it counts as the sum of its nodes.
            end_of_loop = max(end_of_loop, event["ts"] + event["dur"])
        else:
            calls[-1].time += event["dur"] - overhead
            calls[-1].outside += 0 if _is_on_integers(file, kernel) else event["dur"] - overhead
    return calls


def _is_on_integers(file: File, kernel: str) -> bool:
    if kernel == "MatMulNBits":
        return not file.options.exact
    return kernel in INTEGER_KERNELS or kernel.startswith("QLinear") or kernel == "NhwcMaxPool"


def _remedies(file: File, calls: list[_Call]) -> collections.Counter[str]:
    """The time that each could save at most."""
    weights = Weights(file.model)
    layers = filter(weights.is_layer, all_nodes(file.model))
    is_quantized = {node.metadata_props.get(MODULE, ""): weights.is_quantized_layer(node) for node in layers}
    has_static_convolutions = any(call.kernel == "QLinearConv" for call in calls)
    by_the_runtime = _BY_THE_RUNTIME if file.options.exact else ""

    def remedy(call: _Call) -> str:
        if call.kernel in (*_CONVOLUTIONS, *_PRODUCTS) and call.module in is_quantized:
            if not is_quantized[call.module]:
                return _QUANTIZE
            return _QUANTIZE_OUTPUTS if call.kernel in _CONVOLUTIONS else by_the_runtime
        if call.kernel == "BatchNormalization":
            return _FUSE
        if call.kernel in ("Scan", "ReduceMin", "ReduceMax"):
            return by_the_runtime
        return _BETWEEN_LAYERS if has_static_convolutions and call.kernel in (*_ACTIVATIONS, *_CONVERSIONS) else ""

    saved: collections.Counter[str] = collections.Counter()
    for call in calls:
        # A batch norm that has become a convolution is on an integer kernel, and still need not be there.
        is_a_norm = call.kernel == "QLinearConv" and call.module in file.convolved_norms
        saved[_FUSE if is_a_norm else remedy(call)] += call.time if is_a_norm else call.outside
    return saved
