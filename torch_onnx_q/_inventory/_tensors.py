"""This module lists the tensors of a captured program, and what they would take in the float model."""

import dataclasses
import math

from torch import Tensor, fx

from torch_onnx_q._graph._aten_views import MatMul
from torch_onnx_q._graph._fx_nodes import ancestry, holds_codes, source_of
from torch_onnx_q._graph._layer_calls import layer_calls
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import keeps_qparams
from torch_onnx_q._inventory._layers import Layer, Suspicion
from torch_onnx_q._ops._affine import narrowest_bits
from torch_onnx_q._ops._elements import Int
from torch_onnx_q._ops._views import DecodeWeight, named_arguments

_PARAMETERS_OF_CODES = ("scale", "zero_point", "offset", "levels", "order")  # As the primitives name them.


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    is_buffer: bool
    dtype: str
    elements: int
    bytes: int
    float_bytes: int  # What it takes in the float model: nothing, if it is a scale or a zero point.
    name: str


def find_tensors(program: Program) -> list[StoredTensor]:
    buffers, parameters, found = set(program.exported.graph_signature.buffers), _parameters_of_codes(program), {}
    for node in program.graph.find_nodes(op="placeholder"):
        if (tensor := program.value(node)) is None:
            continue
        name, (dtype, elements, bits) = program.name(node), _contents(node, tensor)
        in_float = 0 if node in parameters else elements * max(4, tensor.element_size())
        stored = StoredTensor(name in buffers, dtype, elements, math.ceil(elements * bits / 8), in_float, name)
        found[tensor.data_ptr() or name, elements] = stored  # Tied weights count once.
    return list(found.values())


def _contents(node: fx.Node, tensor: Tensor) -> tuple[str, int, int]:
    """Return the type of a tensor's elements, their number, and the bits that each needs."""
    for weight in filter(None, map(DecodeWeight.match, node.users)):
        if weight.codes is node and (elements := math.prod(weight.shape)):
            return weight.element, elements, round(8 * tensor.nbytes / elements)
    bits = narrowest_bits(tensor) if tensor.dim() > 1 and not tensor.is_meta else 8 * tensor.element_size()
    dtype = Int(bits, tensor.dtype.is_signed).name if bits < 8 else str(tensor.dtype).removeprefix("torch.")
    return dtype, tensor.numel(), bits


def _parameters_of_codes(program: Program) -> set[fx.Node]:
    """Return the scales, zero points and the like, which the float model does not have."""
    found: set[fx.Node] = set()
    for node in program.nodes():
        arguments = named_arguments(node) if getattr(node.target, "namespace", "") == "torch_onnx_q" else {}
        for operand in (arguments.get(name) for name in _PARAMETERS_OF_CODES):
            while isinstance(operand, fx.Node) and keeps_qparams(operand):
                operand = source_of(operand)
            if isinstance(operand, fx.Node):
                found.add(operand)
    for layer in layer_calls(program):  # A library's own arithmetic has no such names.
        if holds_codes(layer.stored[layer.largest]):
            factors = {source for step in layer.steps if MatMul.match(step) for source in ancestry(step)}  # LoRA's.
            found |= layer.stored.keys() - {layer.largest} - factors
    return found


def float_bytes(tensors: list[StoredTensor], layers: list[Layer]) -> int:
    """Return what the model would take in float32. Tensors alone do not tell how many weights are packed in them."""
    unpacked = {layer.tensor: 4 * layer.parameters for layer in layers if layer.suspicion is Suspicion.UNPACKED}
    return sum(unpacked.get(tensor.name, tensor.float_bytes) for tensor in tensors)
