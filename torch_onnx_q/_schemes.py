"""Reads from a captured program which layers it has, and how each is quantized."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._fx_nodes import calls, module_path
from torch_onnx_q._program import Program
from torch_onnx_q._weights import CONVOLUTIONS, narrowest_bits

aten = torch.ops.aten
_KEEP_THE_GRID = ("to", "view", "reshape", "flatten", "permute", "transpose", "relu", "max_pool2d", "dropout")


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer with a weight, and how it is quantized."""

    module: str
    kind: str
    weights: str
    activations: str
    parameters: int

    @property
    def is_quantized(self) -> bool:
        return self.weights not in ("float32", "float64", "bfloat16")


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    is_buffer: bool
    dtype: str
    elements: int
    bytes: int
    float_bytes: int  # What it takes in the float model: nothing, if it is a scale or a zero point.


def find_tensors(program: Program) -> list[StoredTensor]:
    buffers, found = set(program.exported.graph_signature.buffers), {}
    for node in program.graph.find_nodes(op="placeholder"):
        if (tensor := program.value(node)) is None:
            continue
        name, elements = program.name(node), tensor.numel()
        is_parameter_of_codes = any(word in name.rpartition(".")[2] for word in ("_scale", "zero_point", "_offset"))
        bits = narrowest_bits(tensor) if tensor.dim() > 1 and not tensor.is_meta else 8 * tensor.element_size()
        dtype = str(tensor.dtype).removeprefix("torch.").replace("int8", f"int{bits}")
        float_bytes = 0 if is_parameter_of_codes else elements * max(4, tensor.element_size())
        stored = StoredTensor(name in buffers, dtype, elements, -(-elements * bits // 8), float_bytes)
        found[tensor.data_ptr() or name, elements] = stored  # Tied weights count once.
    return list(found.values())


_LAYER_WEIGHTS = {
    **dict.fromkeys((aten.linear.default, aten.matmul.default, aten.mm.default, _ops.dynamic_linear), ("linear", 1)),
    **dict.fromkeys(CONVOLUTIONS, ("convolution", 1)),
    **dict.fromkeys((aten.embedding.default, aten.embedding_bag.padding_idx), ("embedding", 0)),
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), ("recurrent", 2)),
    aten.addmm.default: ("linear", 2),
    _ops.recurrence: ("recurrent", 3),
}


def find_layers(program: Program) -> list[Layer]:
    """Of a captured program. A layer that is called twice is listed once."""
    layers: dict[tuple[str, str], Layer] = {}
    for node in program.nodes(*_LAYER_WEIGHTS):
        kind, position = _LAYER_WEIGHTS[node.target]
        sources = _stored_sources(program, node.args[position])
        if not sources:
            continue
        largest = max(sources, key=lambda source: program.tensor(source).numel())
        tensor = program.tensor(largest)
        scales = [program.tensor(s) for s in sources if s is not largest and program.tensor(s).is_floating_point()]
        if node.target in (_ops.dynamic_linear, _ops.recurrence) and node.args[position + 1] is not None:
            scales = [program.tensor(node.args[position + 1])]  # type: ignore[arg-type]
        weights = _scheme(tensor, max((scale.numel() for scale in scales), default=1))
        layer = Layer(module_path(node), kind, weights, _activations(node, kind), tensor.numel())
        layers.setdefault((layer.module, program.name(largest)), layer)
    return list(layers.values())


def _stored_sources(program: Program, argument: Any, depth: int = 10) -> list[torch.fx.Node]:
    """The constants that an argument is computed from, or nothing if it depends on the inputs."""
    if isinstance(argument, torch.fx.Node) and argument.op == "placeholder":
        return [argument] if program.value(argument) is not None else []
    inputs = argument if isinstance(argument, (list, tuple)) else argument.all_input_nodes if depth else []
    found: list[torch.fx.Node] = []
    for source in inputs:
        if not (sources := _stored_sources(program, source, depth - 1)):
            return []
        found += sources
    return found


def _scheme(codes: Tensor, scales: int) -> str:
    name = str(codes.dtype).removeprefix("torch.")
    if codes.is_floating_point() and codes.element_size() > 1:
        return name
    name = name if codes.is_floating_point() else f"{name.rstrip('0123456789')}{narrowest_bits(codes)}"
    if scales == 1 or scales in codes.shape[:2]:
        return f"{name} per {'tensor' if scales == 1 else 'channel'}"
    return f"{name} in groups of {codes.numel() // scales}"


def _activations(layer: torch.fx.Node, kind: str) -> str:
    if layer.target is _ops.dynamic_linear or (layer.target is _ops.recurrence and layer.args[4] is not None):
        return f"dynamic, {7 if layer.args[5 if kind == 'linear' else 7] == 127 else 8} bits"
    source: Any = layer.args[layer.target is aten.addmm.default]
    while isinstance(source, torch.fx.Node) and source.op == "call_function" and source.args and _only_moves(source):
        source = source.args[0]
    if kind == "embedding" or not calls(source, _ops.dequantize, _ops.dequantize_blocks):
        return "none" if kind == "embedding" else "float"
    return "static, 8 bits" if source.target is _ops.dequantize else "dynamic, 8 bits"


def _only_moves(node: torch.fx.Node) -> bool:
    return str(node.target).removeprefix("aten.").partition(".")[0] in _KEEP_THE_GRID
