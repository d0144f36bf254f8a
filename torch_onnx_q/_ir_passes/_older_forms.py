"""These rules express an operator at an opset that lacks its present form."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, constant_array, operands, rewrite, settings_of, sizes_of

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def _reduction(op: Builder, node: ir.Node) -> Any:
    given = node.inputs[1] if len(node.inputs) > 1 else None
    axes = constant_array(given)
    if given is not None and axes is None:
        return None
    if (axes is None or not axes.size) and node.attributes.get_int("noop_with_empty_axes"):
        return op.Identity(node.inputs[0])
    listed = axes.flatten().tolist() if axes is not None and axes.size else None
    return getattr(op, node.op_type)(
        node.inputs[0],
        axes=listed or node.attributes.get_ints("axes"),
        **settings_of(node, "noop_with_empty_axes", "axes"),
    )


def _split(op: Builder, node: ir.Node) -> Any:
    count, axis = node.attributes.get_int("num_outputs"), node.attributes.get_int("axis", 0)
    if count is None:
        return None
    total = op.Gather(op.Shape(node.inputs[0]), [axis])
    size = op.Div(op.Add(total, [count - 1]), [count])
    sizes = op.Concat(*[size] * (count - 1), op.Sub(total, op.Mul(size, [count - 1])), axis=0)
    return op.Split(node.inputs[0], sizes, axis=axis, outputs=count)


def _shape(op: Builder, node: ir.Node) -> Any:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**62)
    return op.Slice(op.Shape(node.inputs[0]), [start], [end])


def _layer_norm(op: Builder, node: ir.Node) -> Any:
    x, gain, *shift = operands(node)
    axis = node.attributes.get_int("axis", -1)
    if any(value.uses() for value in node.outputs[1:]) or x.dtype is None or (axis >= 0 and x.shape is None):
        return None
    axes = list(range(axis if axis < 0 else axis - len(sizes_of(x)), 0))
    number = x.dtype.numpy().type
    centred = op.Sub(x, op.ReduceMean(x, axes=axes))
    variance = op.ReduceMean(op.Pow(centred, number(2)), axes=axes)
    y = op.Mul(op.Div(centred, op.Sqrt(op.Add(variance, number(node.attributes.get_float("epsilon", 1e-5))))), gain)
    return op.Add(y, shift[0]) if shift else y


def _triangle(op: Builder, node: ir.Node) -> Any:
    x, *diagonal = operands(node)
    if x.dtype is None:
        return None
    rows, columns = (op.Range(0, op.Gather(op.Shape(x), axis), 1) for axis in (-2, -1))
    distance = op.Sub(columns, op.Unsqueeze(rows, [1]))
    compare = op.GreaterOrEqual if node.attributes.get_int("upper", 1) else op.LessOrEqual
    kept = compare(distance, diagonal[0] if diagonal else 0)
    return op.And(kept, x) if x.dtype == ir.DataType.BOOL else op.Where(kept, x, np.zeros((), x.dtype.numpy()))


def _circular_pad(op: Builder, node: ir.Node) -> Any:
    x, pads, *_ = operands(node)
    if node.attributes.get_string("mode") != "wrap" or len(node.inputs) > 3 or x.shape is None:
        return None
    rank, amounts = len(x.shape), constant_array(pads)
    for axis in (axis for axis in range(rank) if amounts is None or amounts[axis::rank].any()):
        size, before, after = op.Gather(op.Shape(x), axis), op.Gather(pads, axis), op.Gather(pads, rank + axis)
        x = op.Gather(x, op.Mod(op.Range(op.Neg(before), op.Add(size, after), 1), size), axis=axis)
    return x


def gather_circular_padding(model: ir.Model) -> None:
    """Replace a Pad in the mode "wrap" with Gather, at any opset, for a runtime that lacks that mode."""
    for node in [node for node in all_nodes(model) if node.op_type == "Pad"]:
        rewrite(node, functools.partial(_circular_pad, node=node))


def _cast_like(op: Builder, node: ir.Node) -> Any:
    x, like = operands(node)
    return None if like.dtype is None else op.Cast(x, to=int(like.dtype))


def _add_of_bytes(op: Builder, node: ir.Node) -> ir.Value | None:
    if node.outputs[0].dtype != ir.DataType.UINT8:
        return None
    return op.Cast(op.Add(*(op.cast(x, ir.DataType.INT32) for x in operands(node))), to=int(ir.DataType.UINT8))


# By operator: the opset that brought its present form, and how to say it before that. A rule may decline.
OLDER_FORMS: dict[str, tuple[int, Callable[..., Any]]] = {
    "Pad": (19, _circular_pad),
    **{f"Reduce{name}": (18, _reduction) for name in _REDUCTIONS},
    "Split": (18, _split),
    "Mish": (18, lambda op, node: op.Mul(node.inputs[0], op.Tanh(op.Softplus(node.inputs[0])))),
    "LayerNormalization": (17, _layer_norm),
    "Shape": (15, _shape),
    "CastLike": (15, _cast_like),
    "HardSwish": (14, lambda op, node: op.Mul(node.inputs[0], op.HardSigmoid(node.inputs[0], alpha=1 / 6, beta=0.5))),
    "Add": (14, _add_of_bytes),
    "Trilu": (14, _triangle),
}
