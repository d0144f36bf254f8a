"""This module estimates the memory in which ONNX Runtime folds constants. It holds all results until it is done."""

import math
import pathlib

import onnx_ir as ir


def bytes_to_fold(path: pathlib.Path) -> int:
    """Return the size of all values that follow from the file's initializers alone."""
    graph = ir.load(path).graph
    constants, total = set(graph.initializers.values()), 0.0
    for node in graph:
        is_foldable = node.op_type != "DequantizeLinear"  # It is left for the kernels that fuse it.
        if is_foldable and all(value is None or value in constants for value in node.inputs):
            constants.update(node.outputs)
            total += sum(map(_size, node.outputs))
    return int(total)


def _size(value: ir.Value) -> float:
    if value.shape is None or value.dtype is None or not value.shape.is_static():
        return 0
    return math.prod(value.shape.numpy()) * value.dtype.itemsize
