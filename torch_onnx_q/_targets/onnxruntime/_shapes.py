"""This pass spares a fused decoder most nodes that compute shapes. Each costs a token about two microseconds."""

import collections
import functools

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import CHECKPOINTS, Builder, forward, operands, producer, rewrite, settings_of
from torch_onnx_q._ir_passes import simplify
from torch_onnx_q._targets.onnxruntime._translations import LENGTH_OF_A_WINDOW

_DECODER_OPERATORS = ("GroupQueryAttention", "LinearAttention")
_KEEPING_THE_ORDER = ("Reshape", "Unsqueeze", "Squeeze")


def compute_fewer_shapes(model: ir.Model) -> None:
    if any(node.op_type in _DECODER_OPERATORS for node in model.graph.all_nodes()):
        _reshape_by_constants(model.graph)
        _read_each_size_once(model.graph)
        simplify(model, thorough=True)


def _reshape_by_constants(graph: ir.Graph) -> None:
    """Let 0 copy a size: Reshape(Unsqueeze(x), Concat(batch, length, heads, width))  ->  Reshape(x, [0, 0, 8, 64])"""
    for node in [node for node in graph if node.op_type == "Reshape"]:
        sources = [operands(node)[0]]
        while CHECKPOINTS not in sources[0].metadata_props and (earlier := producer(sources[0], *_KEEPING_THE_ORDER)):
            sources.insert(0, operands(earlier)[0])
        for source in sources:
            if (sizes := _as_constants(source.shape, node.outputs[0].shape)) is not None:
                rewrite(node, functools.partial(_reshaped, source, sizes))
                break


def _as_constants(source: ir.Shape | None, result: ir.Shape | None) -> list[int] | None:
    """Return the sizes for Reshape. A -1 has no one meaning beside a size that may be 0."""
    if source is None or result is None or result.has_unknown_dim() or 0 in result:
        return None
    copied = {axis for axis, (before, after) in enumerate(zip(source, result)) if before == after}
    sizes = [size if isinstance(size, int) else 0 if axis in copied else -1 for axis, size in enumerate(result)]
    return sizes if sizes.count(-1) <= (0 if 0 in sizes else 1) else None


def _reshaped(x: ir.Value, sizes: list[int], op: Builder) -> ir.Value:
    return op.Reshape(x, np.array(sizes, np.int64))


def _read_each_size_once(graph: ir.Graph) -> None:
    """Share the batch, the length and a window's length. A cache or a mask may be longer than its shape declares."""
    of_tokens, readings = list(graph.inputs[0].shape or ()), collections.defaultdict[str, list[ir.Value]](list)
    for node in [node for node in graph if node.op_type == "Shape"]:
        settings = settings_of(node)
        sizes = list(operands(node)[0].shape or ())[settings.get("start", 0) : settings.get("end")]
        if len(sizes) == 1 and (sizes[0] in of_tokens or str(sizes[0]).startswith(LENGTH_OF_A_WINDOW)):
            readings[str(sizes[0])].append(node.outputs[0])
    for first, *others in readings.values():
        for other in others:
            forward(other, first)
