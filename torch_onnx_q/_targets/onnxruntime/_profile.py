"""A profile says how long a call takes in ONNX Runtime, where it leaves the integer kernels, and what would help."""

import collections
import dataclasses
import json
import pathlib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import MODULE, all_nodes, constant_array, producer, subgraphs
from torch_onnx_q._graph._onnx_layers import INTEGER_KERNELS, Weights
from torch_onnx_q._graph._provenance import recorded_options
from torch_onnx_q._runtime._timing import SlowLayer, Timing
from torch_onnx_q._text._paths import GAIN, qualified

# In seconds. Each node of each step is an entry in the profile, so a loop's takes about 50 times as long as the loop.
_LONGEST_PROFILED_LOOP = 0.1
_SHORT_CALL, _SHORT_LOOP = 0.5, 0.005  # A longer one is profiled twice, and not five times.
_LISTED, _WORTH_LISTING, _WORTH_ADVICE = 5, 0.01, 0.1
_CONVOLUTIONS = ("Conv", "FusedConv", "ConvTranspose")
_MATMULS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "MatMulNBits", "MatMulBnb4")
_ACTIVATIONS = ("HardSwish", "HardSigmoid", "Sigmoid", "QuickGelu", "Gelu", "Tanh", "Mul")
_FUSED_NAME = re.compile(r"(_token_\d+|_nchwc|_quant|/\w+)*/?(_kernel_time)?$")

_QUANTIZE = "Quantize the layers that are still float."
_FUSE = "Fuse each batch norm with its convolution before quantizing."
_QUANTIZE_OUTPUTS = (
    "Choose a qconfig that quantizes the input and the output of each convolution, or target='openvino'."
)
_BETWEEN_LAYERS = "Activations run in float between the layers. ReLU would not, and target='openvino' fuses the others."
_UPSAMPLE = "A transposed convolution runs on integers only between two quantizers, if its stride is its window."
_BY_THE_RUNTIME = "target='onnxruntime' with exact=False lets the runtime quantize activations, and multiply integers."


@dataclasses.dataclass
class _Call:
    """A `_Call` is the run of one kernel in the main graph."""

    kernel: str
    module: str
    time: int = 0
    outside: int = 0  # The part of its time that is not spent in integer kernels.


def time_outside_integer_kernels(model: ir.Model, record: Callable[[int], pathlib.Path], seconds: float) -> Timing:
    """Read a profile, which `record` makes of so many calls. `seconds` is the time of a call without the profiler."""
    has_loop = any(map(subgraphs, model.graph))
    if has_loop and seconds > _LONGEST_PROFILED_LOOP:
        return Timing(seconds)
    repeats = 5 if seconds < (_SHORT_LOOP if has_loop else _SHORT_CALL) else 2
    calls = _calls(model, record(repeats), seconds)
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
    advice = [text for text, time in _remedies(model, calls).most_common() if text and time >= total * _WORTH_ADVICE]
    return Timing(seconds, sum(call.outside for call in calls) / total, layers[:_LISTED], advice)


class _Event(NamedTuple):
    name: str
    kernel: str
    start: int
    end: int
    time: int  # In microseconds, as all here.


def _events(profile: pathlib.Path) -> list[_Event]:
    """Return the last run's events, each with its shortest time in any run: the first allocates, and any may stall."""
    entries = sorted(json.loads(profile.read_bytes()), key=lambda entry: (entry["ts"], -entry["dur"]))
    runs: list[list[_Event]] = []
    for entry in entries:
        if entry["name"] == "model_run":
            runs.append([])
        elif entry["cat"] == "Node" and runs:
            start, time = entry["ts"], entry["dur"]
            runs[-1].append(_Event(entry["name"], entry["args"]["op_name"], start, start + time, time))
    alike = (run for run in runs if len(run) == len(runs[-1]))
    return [each[-1]._replace(time=min(event.time for event in each)) for each in zip(*alike)]


def _calls(model: ir.Model, profile: pathlib.Path, seconds: float) -> list[_Call]:
    """Group the events into calls. A node that the runtime has added counts for the module before it."""
    events, is_exact = _events(profile), recorded_options(model).exact
    modules = {
        str(name): _module_of(node)
        for node in model.graph
        for name in (node.name, *(value.name for value in node.outputs))
    }
    loops = {node.op_type for node in all_nodes(model) if subgraphs(node)}
    # The profiler adds about the same time to each node, and a loop's own entry is mostly that.
    times = [event.time for event in events if event.kernel not in loops]
    overhead = max(0, min((sum(times) - seconds * 1e6) / len(times), min(times) - 1))
    calls, end_of_loop = list[_Call](), 0
    for event in events:
        if event.start >= end_of_loop:
            before = calls[-1].module if calls else ""
            calls.append(_Call(event.kernel, modules.get(_FUSED_NAME.sub("", event.name), before)))
        if event.kernel in loops:
            end_of_loop = max(end_of_loop, event.end)
        else:
            calls[-1].time += round(event.time - overhead)
            calls[-1].outside += 0 if _is_on_integers(event.kernel, is_exact) else round(event.time - overhead)
    return calls


def _is_on_integers(kernel: str, is_exact: bool) -> bool:
    if kernel == "MatMulNBits":
        return not is_exact
    return kernel in INTEGER_KERNELS or kernel.startswith("QLinear") or kernel == "NhwcMaxPool"


def _remedies(model: ir.Model, calls: list[_Call]) -> collections.Counter[str]:
    """Return the most time that each remedy could save."""
    weights = Weights(model)
    layers = filter(weights.is_layer, all_nodes(model))
    is_quantized = {_module_of(node): weights.is_quantized_layer(node) for node in layers}
    has_static_convolutions = any(call.kernel == "QLinearConv" for call in calls)
    by_the_runtime = _BY_THE_RUNTIME if recorded_options(model).exact else ""
    has_integer_matmuls = any(node.op_type == "MatMulInteger" for node in all_nodes(model))
    has_small_floats = any("FLOAT8" in str(value.dtype) for value in model.graph.initializers.values())
    fusable = {_module_of(node) for node in model.graph if _is_a_norm(model, node) and _follows_a_convolution(node)}

    def remedy(call: _Call) -> str:
        if call.kernel in (*_CONVOLUTIONS, *_MATMULS) and call.module in is_quantized:
            if not is_quantized[call.module]:
                return _QUANTIZE
            if call.kernel in _CONVOLUTIONS:
                return _UPSAMPLE if call.kernel == "ConvTranspose" else _QUANTIZE_OUTPUTS
            return "" if has_small_floats else by_the_runtime
        if call.kernel in ("Scan", "ReduceMin", "ReduceMax") and has_integer_matmuls and call.module in is_quantized:
            return by_the_runtime
        return _BETWEEN_LAYERS if has_static_convolutions and call.kernel in _ACTIVATIONS else ""

    saved: collections.Counter[str] = collections.Counter()
    for call in calls:
        # A batch norm that has become a convolution is on an integer kernel, and still need not be there.
        is_fusable = call.module in fusable and call.kernel in ("QLinearConv", "BatchNormalization")
        saved[_FUSE if is_fusable else remedy(call)] += call.time if is_fusable else call.outside
    return saved


def _module_of(node: ir.Node) -> str:
    return node.metadata_props.get(MODULE, "")


def _is_a_norm(model: ir.Model, node: ir.Node) -> bool:
    is_convolved = node.op_type == "Conv" and qualified(_module_of(node), GAIN) in model.graph.initializers
    return is_convolved or node.op_type == "BatchNormalization"


def _follows_a_convolution(norm: ir.Node) -> bool:
    """Tell whether a norm directly follows a convolution. A quantizer whose zero point is 0 stands for a ReLU."""
    value = norm.inputs[0]
    while (step := producer(value, "DequantizeLinear", "QuantizeLinear", "LeakyRelu")) is not None:
        if step.op_type == "QuantizeLinear" and not np.any(constant_array(step.inputs[-1])):
            return False
        value = step.inputs[0]
    return producer(value, "Conv") is not None
