"""These passes apply the rule to each weight that a graph computes from stored codes, or by rounding."""

import functools

import torch
from torch import Tensor, fx

from torch_onnx_q._custom_quantizers._rule import follow
from torch_onnx_q._graph._aten_views import AddMM, MatMul
from torch_onnx_q._graph._fx_nodes import ancestry, aten, calls, dtype_of, module_path, rank_of
from torch_onnx_q._graph._layer_calls import (
    LayerCall,
    constant_nodes,
    elements_of,
    layer_calls,
    packed_source,
    rounds_its_weight,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._graph._weights import DEQUANTIZERS, name_after_module, store_weight
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._process._memory import trim_after
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import qualified


def looks_quantized(program: Program, call: LayerCall) -> bool:
    """Tell whether a layer's weight is made from codes or rounded, and not by our primitives."""
    is_read = any(calls(step, *DEQUANTIZERS) for step in call.steps)
    return not is_read and (packed_source(call) is not None or rounds_its_weight(program, call))


def recognise_weights(program: Program) -> int:
    """Store weights as codes, and count those layers: layer(x, arithmetic)  ->  layer(x, dequantize(codes))"""
    read = functools.cache(functools.partial(_read, program))
    count = 0
    for call in list(layer_calls(program)):
        if not dtype_of(call.weight).is_floating_point or not looks_quantized(program, call):
            continue
        matmul = _as_matmul(call)
        weight = read(call.weight, matmul is not None, name_after_module(program.name(call.largest), call.node))
        if weight is None:
            continue
        node = call.node
        trim_after(elements_of(call.weight))
        values = program.cast(node, store_weight(program, node, weight), dtype_of(call.weight))
        if matmul is None:
            node.replace_input_with(call.weight, values)
            program.prune(call.weight)
        else:  # Blocks and column orders run along a row, which for a matmul is the weight's other axis.
            bias = matmul.bias if isinstance(matmul, AddMM) else None
            program.replace(node, program.call(node, aten.linear.default, matmul.left, values, bias))
        count += 1
    return count


def _as_matmul(call: LayerCall) -> MatMul | AddMM | None:
    """Return the call's view if it is `x @ weight`, perhaps plus a bias."""
    matmul = AddMM.match(call.node) or MatMul.match(call.node)
    if matmul is None or matmul.right is not call.weight or rank_of(call.weight) != 2:
        return None
    is_plain = not isinstance(matmul, AddMM) or (rank_of(matmul.bias) == 1 and matmul.alpha == matmul.beta == 1)
    return matmul if is_plain else None


def _read(program: Program, node: fx.Node, transposed: bool, name: str) -> Weight | None:
    def compute() -> Tensor:
        values = program.computed(node)
        return values.t() if transposed else values

    with tolerated(f"'{name}' cannot be computed for the rule", Exception):
        weight = follow(compute, name)
        return weight if weight is not None and _is_worthwhile(weight) else None
    return None


def _is_worthwhile(weight: Weight) -> bool:
    """Tell whether a weight is no mask or adjacency matrix, and no tensor with a scale for nearly every code."""
    parameters = [parameter for parameter in weight.parameters if parameter is not None]
    if weight.element.bits == 1 and len(parameters) == 1 and (weight.scales == 1).all():
        return False
    count = max(parameter.numel() for parameter in parameters)
    return count <= weight.shape[0] or 2 * count <= torch.Size(weight.shape).numel()


def fold_rounded_biases(program: Program) -> None:
    """Fold each bias that is rounded to its weight's scale, which would keep the float weight in the file."""
    constant = constant_nodes(program)
    for call in list(layer_calls(program)):
        for operand in call.node.all_input_nodes:
            is_vector = isinstance(operand.meta.get("val"), Tensor) and rank_of(operand) == 1
            is_quantized_statically = (
                is_vector and operand in constant and any(rounds(program, step) for step in ancestry(operand))
            )
            if is_quantized_statically and (values := program.computed(operand)) is not None:
                program.replace(operand, program.constant(values, qualified(module_path(call.node), "bias")))
