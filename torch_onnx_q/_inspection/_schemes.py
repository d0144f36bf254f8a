"""Reads from a captured program which layers it has, and how each is quantized."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._graph._fx_nodes import ancestry, calls, example_size, holds_codes, module_path
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import CONVOLUTIONS, narrowest_bits

aten = torch.ops.aten
_KEEP_THE_GRID = ("to", "view", "reshape", "flatten", "permute", "transpose", "relu", "max_pool2d", "dropout")
_DEQUANTIZERS = (_ops.dequantize, _ops.dequantize_blocks, _ops.dequantize_channels)
_ROUNDINGS = {f"aten::{name}{end}" for name in ("round", "floor", "ceil", "trunc", "sign") for end in ("", "_")}
_ROUNDED_TO = (torch.int8, torch.uint8, torch.int16, torch.int32)
_LONGEST_QUANTIZER = 16  # Calls between a rounding and the layer.

_ADVICE = "docs/flows.md lists the ways to quantize that are recognised."
UNPACKED = (
    "A layer makes its weight from stored integers or 8-bit floats, in a way that is not recognised as quantization. "
    f"The file keeps them as they are, but unpacks them to float and runs no integer kernel. {_ADVICE}"
)
ROUNDED_WEIGHT = (
    "A layer rounds its weight, in a way that is not recognised as quantization. The file stores and multiplies "
    f"floats. {_ADVICE}"
)
ROUNDED_INPUT = (
    "A layer rounds its input, in a way that is not recognised as quantization. The file multiplies floats. " + _ADVICE
)


@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer with a weight, and how it is quantized."""

    module: str
    kind: str
    weights: str
    activations: str
    parameters: int
    is_quantized: bool = False
    suspicion: str = ""  # Why it looks quantized, if it is not.
    tensor: str = ""  # The name of the largest tensor that its weight is made from.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    is_buffer: bool
    dtype: str
    elements: int
    bytes: int
    float_bytes: int  # What it takes in the float model: nothing, if it is a scale or a zero point.
    name: str


def find_tensors(program: Program) -> list[StoredTensor]:
    buffers, found = set(program.exported.graph_signature.buffers), {}
    for node in program.graph.find_nodes(op="placeholder"):
        if (tensor := program.value(node)) is None:
            continue
        name, elements = program.name(node), tensor.numel()
        is_parameter_of_codes = any(word in name.rpartition(".")[2] for word in ("_scale", "zero_point", "_offset"))
        bits = narrowest_bits(tensor) if tensor.dim() > 1 and not tensor.is_meta else 8 * tensor.element_size()
        dtype = str(tensor.dtype).removeprefix("torch.").replace("int8", f"int{bits}")
        in_float = 0 if is_parameter_of_codes else elements * max(4, tensor.element_size())
        stored = StoredTensor(name in buffers, dtype, elements, -(-elements * bits // 8), in_float, name)
        found[tensor.data_ptr() or name, elements] = stored  # Tied weights count once.
    return list(found.values())


# By operator: the kind of layer, and where its input and its weight stand. A product may have them either way round.
_LAYERS: dict[object, tuple[str, int, int]] = {
    **dict.fromkeys((aten.linear.default, _ops.dynamic_linear, aten._int_mm.default), ("linear", 0, 1)),
    **dict.fromkeys(
        (aten.matmul.default, aten.mm.default, aten.bmm.default, aten._scaled_mm.default), ("linear", 0, 1)
    ),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), ("linear", 1, 2)),
    **dict.fromkeys(
        (*CONVOLUTIONS, aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding), ("convolution", 0, 1)
    ),
    **dict.fromkeys((aten.embedding.default, aten.embedding_bag.padding_idx), ("embedding", 1, 0)),
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), ("recurrent", 0, 2)),
    _ops.recurrence: ("recurrent", 1, 3),
}


def find_layers(program: Program, decomposed: Collection[str]) -> list[Layer]:
    """Of a captured program. A layer that is called twice is listed once.

    The modules in `decomposed` are known to be quantized, although they use no primitive.
    """
    constant = _constant_nodes(program)
    layers: dict[tuple[str, str], Layer] = {}
    for node in program.nodes():
        if node in constant or (operands := _operands(program, node, constant)) is None:
            continue
        kind, x, weight = operands
        steps = list(ancestry(weight))
        stored = {step: tensor for step in steps if (tensor := program.value(step)) is not None}
        if stored:
            largest = max(stored, key=lambda source: stored[source].numel())
            layer = _describe(program, node, kind, x, steps, stored, module_path(node) in decomposed)
            layer = dataclasses.replace(layer, tensor=program.name(largest))
            layers.setdefault((layer.module, layer.tensor), layer)
    return list(layers.values())


def _constant_nodes(program: Program) -> set[fx.Node]:
    constant: set[fx.Node] = set()
    for node in program.graph.nodes:
        is_computed = node.op == "call_function" and all(source in constant for source in node.all_input_nodes)
        if is_computed or program.value(node) is not None:
            constant.add(node)
    return constant


def _operands(program: Program, node: fx.Node, constant: set[fx.Node]) -> tuple[str, object, fx.Node] | None:
    """The kind of layer, its input and its weight, or its largest weight."""
    if node.target in _LAYERS:
        kind, *positions = _LAYERS[node.target]
        candidates = _upstream.pytree.tree_leaves([node.args[position] for position in positions])
    elif node.target is aten.einsum.default:
        kind, candidates = "linear", list(node.args[1])  # type: ignore[arg-type]
    elif _is_of_a_library(node):
        # A library's own operator is a layer if it is given a packed weight.
        kind = str(node.target)
        candidates = [source for source in node.all_input_nodes if source not in constant or _is_packed(source)]
    else:
        return None
    weights = [source for source in candidates if source in constant and isinstance(source.meta.get("val"), Tensor)]
    inputs = [source for source in candidates if source not in constant]
    if not weights or (kind == "embedding" and node.args[0] not in constant):
        return None
    return kind, inputs[0] if inputs else None, max(weights, key=_elements)


def _is_of_a_library(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "torch_onnx_q", "higher_order")


def _elements(node: fx.Node) -> int:
    return math.prod(map(example_size, node.meta["val"].shape))


def _is_packed(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and holds_codes(value) and value.dtype != torch.int64 and _elements(node) >= 64


def _describe(
    program: Program,
    node: fx.Node,
    kind: str,
    x: object,
    steps: list[fx.Node],
    stored: dict[fx.Node, Tensor],
    is_known: bool,
) -> Layer:
    codes = max(stored.values(), key=Tensor.numel)
    size, dtype = _elements(steps[-1]), str(codes.dtype).removeprefix("torch.")
    layer = functools.partial(Layer, module_path(node), kind, activations=_activations(node, kind))
    is_ours = is_known or node.target in (_ops.dynamic_linear, _ops.recurrence, aten._int_mm.default)
    if holds_codes(codes) and (is_ours or any(calls(step, *_DEQUANTIZERS) for step in steps)):
        scales = [tensor for tensor in stored.values() if tensor is not codes and tensor.is_floating_point()]
        if node.target in (_ops.dynamic_linear, _ops.recurrence):
            scales = [program.tensor(node.args[_LAYERS[node.target][2] + 1])]  # type: ignore[arg-type]
        scheme = _scheme(codes, max((scale.numel() for scale in scales), default=1))
        return layer(scheme, parameters=codes.numel(), is_quantized=True)
    has_floats = any(not holds_codes(tensor) and tensor.numel() >= size for tensor in stored.values())
    packed = [tensor for tensor in stored.values() if holds_codes(tensor) and tensor.nbytes * 8 >= size > 1]
    if packed and not has_floats:  # A pruning mask or a permutation has the floats beside it.
        dtype = str(max(packed, key=Tensor.numel).dtype).removeprefix("torch.")
        return layer(f"{dtype}, not recognised", parameters=size, suspicion=UNPACKED)
    if any(_rounds(step) and _elements(step) >= size for step in steps):
        return layer(dtype, parameters=size, suspicion=ROUNDED_WEIGHT)
    if kind != "embedding" and _is_rounded(x):
        return layer(dtype, parameters=size, suspicion=ROUNDED_INPUT)
    result = _upstream.pytree.tree_leaves(node.meta["val"])[0]
    is_stored_narrower = codes.dtype == torch.float16 and result.dtype == torch.float32
    return layer(dtype, parameters=codes.numel(), is_quantized=is_stored_narrower)


def _rounds(node: fx.Node) -> bool:
    schema, value = getattr(node.target, "_schema", None), node.meta.get("val")
    source = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], fx.Node) else None
    if schema is None or not isinstance(value, Tensor) or not isinstance(source, Tensor) or holds_codes(source):
        return False
    if _is_of_a_library(node):  # Its kernel may be compiled, so only its name can tell.
        return "quant" in schema.name.lower()
    is_narrow = value.dtype in _ROUNDED_TO or (value.is_floating_point() and holds_codes(value))
    return schema.name in _ROUNDINGS or (schema.name in ("aten::to", "aten::_to_copy") and is_narrow)


def _is_rounded(x: object) -> bool:
    """Whether a value is a rounding, scaled and moved about."""
    level = [x] if isinstance(x, fx.Node) else []
    for _ in range(_LONGEST_QUANTIZER):
        if any(map(_rounds, level)):
            return True
        level = list({source for node in level if _scales_or_moves(node) for source in node.all_input_nodes})
    return False


def _scales_or_moves(node: fx.Node) -> bool:
    name = str(node.target).removeprefix("aten.").partition(".")[0].rstrip("_")
    return name in (
        *_KEEP_THE_GRID,
        "add",
        "sub",
        "mul",
        "div",
        "clamp",
        "clip",
        "where",
        "detach",
        "_to_copy",
        "clone",
    )


def _scheme(codes: Tensor, scales: int) -> str:
    name = str(codes.dtype).removeprefix("torch.")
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


def float_bytes(tensors: list[StoredTensor], layers: list[Layer]) -> int:
    """What the model would take in float32. Tensors alone do not tell how many weights are packed in them."""
    unpacked = {layer.tensor: 4 * layer.parameters for layer in layers if layer.suspicion == UNPACKED}
    return sum(unpacked.get(tensor.name, tensor.float_bytes) for tensor in tensors)
