"""These passes choose forms that take less time or memory in ONNX Runtime, and change no value."""

import functools
import math

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    is_packed_matmul,
    operands,
    producer,
    rewrite,
    sizes_of,
)


def avoid_slow_fusions(model: ir.Model) -> None:
    """Replace Add with Sum before a LayerNormalization, and after a packed MatMul.

    ONNX Runtime would fuse the first pair into SkipLayerNormalization, whose CPU kernel is several times slower.
    Of DequantizeLinear -> MatMul -> Add, which can stay packed, it would make a float Gemm.
    """
    for node in all_nodes(model):
        if node.op_type == "Add" and any(is_packed_matmul(value.producer()) for value in operands(node)):
            node.op_type = "Sum"
        add = producer(node.inputs[0], "Add") if node.op_type == "LayerNormalization" else None
        if add and add.outputs[0].dtype == ir.DataType.FLOAT and not any(map(_needs_add, add.inputs)):
            add.op_type = "Sum"


def _needs_add(operand: ir.Value) -> bool:
    """Tell whether Add must stay. A bias fuses through Add only. A Gemm without one absorbs a Sum and stays float."""
    gemm = producer(operand, "Gemm")
    return operand.is_initializer() or (gemm is not None and len(gemm.inputs) < 3)


def reshape_codes_before_casting(model: ir.Model) -> None:
    """Drop a Reshape from a weight that is unpacked at load: Reshape -> Cast -> Reshape  ->  Reshape -> Cast

    ONNX Runtime holds the result of each such node, of every layer, until it has folded them all.
    """
    for node in [node for node in model.graph if node.op_type == "Reshape"]:
        cast_node, shape = producer(node.inputs[0], "Cast"), constant_array(node.inputs[1])
        rows = cast_node and producer(cast_node.inputs[0], "Reshape")
        lookup = rows and producer(rows.inputs[0], "Gather")
        indices = lookup and producer(lookup.inputs[1], "Cast")
        if not indices or not indices.inputs[0].is_initializer() or shape is None or 0 in shape[1:]:
            continue
        if constant_array(rows.inputs[1]) is not None and constant_array(rows.inputs[1])[0] == 0:
            rewrite(node, functools.partial(_shaped, lookup.outputs[0], shape, cast_node.attributes.get_int("to")))


def _shaped(codes: ir.Value, shape: np.ndarray, to: int, op: Builder) -> ir.Value:
    return op.Cast(op.Reshape(codes, shape), to=to)


def pool_in_place_of_means(model: ir.Model) -> None:
    """Replace a ReduceMean over an image with GlobalAveragePool, in a network on codes.

    That has an integer kernel. In float it is still faster there, because those networks have their channels last.
    """
    for node in [node for node in model.graph if node.op_type == "ReduceMean" and len(node.inputs) > 1]:
        x, axes = operands(node)[0], constant_array(node.inputs[1])
        if x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4 or axes is None:
            continue
        is_pool = sorted(axes % 4) == [2, 3] and node.attributes.get_int("keepdims") != 0
        if is_pool and _follows_codes(x) and _fits_the_integer_pool(node):
            rewrite(node, functools.partial(_pooled, x))


def _pooled(x: ir.Value, op: Builder) -> ir.Value:
    return op.GlobalAveragePool(x)


def _follows_codes(value: ir.Value | None) -> bool:
    """Tell whether a value comes from DequantizeLinear, directly or through an activation."""
    while (node := producer(value, "HardSwish", "Mul", "Sigmoid", "Relu", "Clip")) is not None:
        value = node.inputs[0]
    return producer(value, "DequantizeLinear") is not None


def _fits_the_integer_pool(mean: ir.Node) -> bool:
    """Tell whether the kernel works. It fails where an input step is 256 of the output's, and on 2**24 pixels."""
    source = producer(mean.inputs[0], "DequantizeLinear")
    after = [user for user in mean.successors() if user.op_type == "QuantizeLinear"]
    if source is None or not after:
        return True
    scales = [constant_array(node.inputs[1]) for node in (source, *after)]
    pixels = math.prod(size for size in sizes_of(operands(mean)[0])[2:] if isinstance(size, int))
    if pixels >= 2**23 or any(scale is None or scale.size != 1 for scale in scales):
        return False
    return all(2**-8 < scales[0] / scale < 2**8 for scale in scales)
