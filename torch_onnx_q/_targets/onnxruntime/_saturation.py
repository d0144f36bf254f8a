"""This pass lets a file choose at load between int8 weights and the uint8 ones that x86 CPUs without VNNI need.

ONNX Runtime computes the probe once, keeps one side of each If, and folds the casts. So a call costs nothing more,
and each weight is stored once.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    CHOOSES_WEIGHTS,
    MAY_SATURATE,
    MODULE,
    Builder,
    constant_array,
    described,
    insert_before,
    producer,
    rewrite,
    settings_of,
    subgraphs,
)
from torch_onnx_q._ops._affine import can_saturate
from torch_onnx_q._targets.onnxruntime._folding import folded_values

# By operator: the position of each weight among its inputs, and that of its zero point.
_WEIGHTS = {
    "DequantizeLinear": {0: 2},
    "MatMulInteger": {1: 3},
    "QLinearConv": {3: 5},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
}
_RESULTS = dict.fromkeys(_WEIGHTS, ir.DataType.FLOAT) | {
    "MatMulInteger": ir.DataType.INT32,
    "QLinearConv": ir.DataType.UINT8,
}


def choose_weights_at_load(model: ir.Model) -> None:
    """Branch each layer that an FX pass marked: kernel(x, w)  ->  If(exact sums, kernel(x, w), kernel(x, w + 128))"""
    marked, constants = list(_marked(model.graph, False)), folded_values(model.graph)
    probe = functools.cache(functools.partial(_sums_are_exact, model.graph))
    for node in marked:
        node.metadata_props.pop(MAY_SATURATE, None)
        if node.op_type in ("Conv", "Gemm") and (dequantizer := _dequantizer_of(node.inputs[1])) is not None:
            if _is_exposed(dequantizer):  # Each layer gets its own, or the runtime would fuse only one of them.
                op = Builder()
                node.replace_input_with(1, *_either_way(op, dequantizer, probe()))
                insert_before(node, op)
        elif node.op_type != "DequantizeLinear" and _is_exposed(node):
            if all(value is None or value in constants for value in node.inputs):  # It runs once, at load.
                rewrite(node, functools.partial(_on_unsigned_weights, node=node))
            else:
                rewrite(node, functools.partial(_either_way, node=node, is_exact=probe()))


def _marked(nodes: Iterable[ir.Node], is_inside: bool) -> Iterator[ir.Node]:
    for node in nodes:
        is_marked = is_inside or MAY_SATURATE in node.metadata_props
        yield from [node] * is_marked
        for graph in subgraphs(node):
            yield from _marked(graph, is_marked and node.op_type == "Scan")


def _dequantizer_of(value: ir.Value | None) -> ir.Node | None:
    copy = producer(value, "Identity")
    return producer(value if copy is None else copy.inputs[0], "DequantizeLinear")


def _stored(value: ir.Value | None) -> np.ndarray | None:
    """Return a weight's codes. Those of an expert are gathered from a stack, and any of that may be meant."""
    while (view := producer(value, "Unsqueeze", "Squeeze", "Reshape", "Gather")) is not None:
        value = view.inputs[0]
    return constant_array(value)


def _is_exposed(node: ir.Node) -> bool:
    weights = (_stored(node.inputs[position]) for position in _WEIGHTS.get(node.op_type, ()))
    signed = (codes for codes in weights if codes is not None and codes.dtype == np.int8 and codes.size)
    return any(can_saturate(int(codes.min()), int(codes.max()), 255) for codes in signed)


def _sums_are_exact(graph: ir.Graph) -> ir.Value:
    op = Builder()
    sums = op.MatMulInteger(np.full((2, 4), 255, np.uint8), np.full((4, 2), 127, np.int8))
    is_exact = op.Equal(op.ReduceMin(sums, keepdims=0), np.int32(4 * 255 * 127))
    graph.insert_before(graph[0], op.nodes)
    return described(is_exact, ir.DataType.BOOL, [])


def _unsigned_inputs(op: Builder, node: ir.Node) -> list[object]:
    shifted: list[object] = list(node.inputs)
    for weight, zero_point in _WEIGHTS[node.op_type].items():
        shifted += [None] * (zero_point + 1 - len(shifted))
        shifted[weight] = _moved_up(op, shifted[weight])
        shifted[zero_point] = np.uint8(128) if shifted[zero_point] is None else _moved_up(op, shifted[zero_point])
    return shifted


def _on_unsigned_weights(op: Builder, node: ir.Node) -> list[ir.Value]:
    return _repeated(op, node, _unsigned_inputs(op, node))


def _repeated(op: Builder, node: ir.Node, inputs: Iterable[object]) -> list[ir.Value]:
    """Write the node again on other inputs, and return its outputs."""
    getattr(op, node.op_type)(*inputs, domain=node.domain, outputs=len(node.outputs), **settings_of(node))
    return list(op.nodes[-1].outputs)


def _either_way(op: Builder, node: ir.Node, is_exact: ir.Value) -> list[ir.Value]:
    """Write the If. Nothing in it may be constant, since release 1.27 loses what it has folded within a side."""
    shifted = _unsigned_inputs(op, node)
    sides = {"then_branch": _side(node, node.inputs), "else_branch": _side(node, shifted)}
    choice = op.If(is_exact, **sides, outputs=len(node.outputs))
    op.nodes[-1].metadata_props[CHOOSES_WEIGHTS] = "1"
    results = [choice] if isinstance(choice, ir.Value) else list(choice)
    for result, like in zip(results, node.outputs):
        result.type, result.shape = like.type, like.shape
    return results


def _moved_up(op: Builder, codes: object) -> ir.Value:
    """Turn int8 codes into uint8 by adding 128. Both steps wrap around, and so need no wider copy."""
    assert isinstance(codes, ir.Value)
    moved = op.Add(op.cast(codes, ir.DataType.UINT8), np.uint8(128))
    return described(moved, ir.DataType.UINT8, None if codes.shape is None else list(codes.shape))


def _side(node: ir.Node, inputs: Iterable[object]) -> ir.Graph:
    op = Builder()
    for result, like in zip(_repeated(op, node, inputs), node.outputs):
        result.dtype = like.dtype or _RESULTS[node.op_type]
    if MODULE in node.metadata_props:
        op.nodes[-1].metadata_props[MODULE] = node.metadata_props[MODULE]
    return ir.Graph([], op.nodes[-1].outputs, nodes=op.nodes, name="weights")
