"""This pass avoids `ceil_mode`: before opset 22, ONNX counts a window that starts in the padding, unlike PyTorch."""

import functools
from typing import Any

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, operands, rewrite, settings_of, sizes_of


def pad_instead_of_ceil_mode(model: ir.Model) -> None:
    """Replace `ceil_mode` with just enough padding at the end, where sizes are known."""
    for node in list(all_nodes(model)):
        if node.op_type in ("MaxPool", "AveragePool") and node.attributes.get_int("ceil_mode"):
            rewrite(node, functools.partial(_padded, node))


def _padded(node: ir.Node, op: Builder) -> Any:
    settings: dict[str, Any] = settings_of(node) | {"ceil_mode": 0}
    x, window = operands(node)[0], settings["kernel_shape"]
    rank = len(window)
    sizes = [] if x.shape is None else sizes_of(x)[-rank:]
    if not sizes or not all(isinstance(size, int) for size in sizes):
        return None
    pads, extra = list(settings.get("pads", [0] * 2 * rank)), []
    steps = zip(settings.get("strides", [1] * rank), settings.get("dilations", [1] * rank))
    for size, length, pad, (stride, dilation) in zip(sizes, window, pads, steps):
        room = size + 2 * pad - (length - 1) * dilation - 1
        last_start = -(-room // stride) * stride
        extra.append(last_start - room if last_start < size + pad else 0)
    if any(extra) and settings.get("count_include_pad"):  # The given padding counts, and the extra does not.
        x = op.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]) if any(pads) else x
        settings["count_include_pad"], pads = 0, [0] * 2 * rank
    settings["pads"] = [*pads[:rank], *(pad + more for pad, more in zip(pads[rank:], extra))]
    if any(pad >= length for pad, length in zip(settings["pads"][rank:], window)):  # ONNX Runtime would refuse.
        return None
    return getattr(op, node.op_type)(x, outputs=len(node.outputs), **settings)
