"""This module finds what ONNX Runtime folds as it loads a file. It holds all those results until it is done."""

import functools
import math
import pathlib

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import values_read


def folded_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the initializers, and the values that follow from them alone."""
    constants = set(graph.initializers.values())
    for node in graph:
        is_foldable = node.op_type != "DequantizeLinear"  # It is left for the kernels that fuse it.
        if is_foldable and all(value in constants for value in values_read(node)):
            constants.update(node.outputs)
    return constants


def bytes_to_fold(path: pathlib.Path) -> int:
    return _bytes_to_fold(path, path.stat().st_mtime_ns, path.stat().st_size)


@functools.lru_cache(maxsize=4)
def _bytes_to_fold(path: pathlib.Path, *version: int) -> int:
    computed = (value for value in folded_values(ir.load(path).graph) if not value.is_initializer())
    return int(sum(map(_size, computed)))


def _size(value: ir.Value) -> float:
    if value.shape is None or value.dtype is None or not value.shape.is_static():
        return 0
    return math.prod(value.shape.numpy()) * value.dtype.itemsize
