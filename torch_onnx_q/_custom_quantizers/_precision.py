"""These passes widen what runtimes have no kernels for in a narrow float type."""

import functools

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._aten_views import AddMM, Einsum, MatMul, WeightedLayer, axis_order, behind_moves
from torch_onnx_q._graph._fx_nodes import (
    RESHAPES,
    aten,
    behind_casts,
    calls,
    dtype_of,
    is_float8,
    is_float_cast,
    source_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import keeps_qparams
from torch_onnx_q._graph._weights import DEQUANTIZERS
from torch_onnx_q._ops._views import Dequantize, dequantizer_of

_MOVES = (
    *(*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.expand.default, aten.slice.Tensor),
    *(aten.permute.default, aten.transpose.int, aten.t.default, aten.flatten.using_ints, aten.unflatten.int),
)


def compute_in_float32(program: Program) -> None:
    """Widen layers: layer(cast(dequantize(q)), cast(dequantize(w)))  ->  cast(layer(dequantize(q), dequantize(w)))"""
    for layer in program.views(WeightedLayer):
        node, weight = layer.node, behind_casts(layer.weight)
        if not calls(weight, *DEQUANTIZERS) or (x := _dequantized_input(program, layer)) is None:
            continue
        if x is not layer.x or weight is not layer.weight:
            bias = layer.bias and program.cast(node, layer.bias, torch.float32)
            wide = program.call(node, node.target, x, weight, bias, *layer.settings)
            program.replace(node, program.cast(node, wide, dtype_of(node)))


def multiply_in_float32(program: Program) -> None:
    """Compute quantized matmuls and einsums in float32. Their operands may be transposed after their casts."""
    for node in program.nodes(*MatMul.operators, *AddMM.operators, *Einsum.operators):
        factors = node.all_input_nodes[-2:]
        if dtype_of(node) != torch.float32 and all(calls(behind_moves(each), *DEQUANTIZERS) for each in factors):
            args = fx.node.map_arg(node.args, functools.partial(_in_float32, program, node))
            wide = program.call(node, node.target, *args, **node.kwargs)
            program.replace(node, program.cast(node, wide, dtype_of(node)))


def _in_float32(program: Program, anchor: fx.Node, operand: fx.Node) -> fx.Node:
    operand = behind_casts(operand)
    if axis_order(operand) is None:
        return program.cast(anchor, operand, torch.float32)
    return program.call_on(anchor, operand, _in_float32(program, anchor, source_of(operand)))


def _dequantized_input(program: Program, layer: WeightedLayer) -> fx.Node | None:
    x = behind_casts(layer.x)
    if dequantizer_of(x) is not None:
        return x
    source = x
    while keeps_qparams(source) or is_float_cast(source):
        source = source_of(source)
    static = Dequantize.match(source)
    if static is None or dtype_of(x) == torch.float32 or dtype_of(static.codes).itemsize > 1:
        return None
    # The values are still those of its codes, so quantizing them again changes nothing.
    dtype, node = dtype_of(static.codes), layer.node
    limits, wide = torch.iinfo(dtype), program.cast(node, x, torch.float32)
    codes = program.call(node, _ops.quantize, wide, static.scale, static.zero_point, limits.min, limits.max, dtype)
    return program.call(node, _ops.dequantize, codes, static.scale, static.zero_point)


def move_float8_as_float32(program: Program) -> None:
    """Widen 8-bit floats, which ONNX Runtime can cast and little else: move(x)  ->  cast(move(cast(x)))"""
    for node in program.nodes(*_MOVES):
        if is_float8(dtype_of(node)):
            moved = program.call_on(node, node, program.cast(node, source_of(node), torch.float32))
            program.replace(node, program.cast(node, moved, dtype_of(node)))
