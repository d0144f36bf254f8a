"""These functions translate searches along an axis, each as a Loop with one step for each bit of its length."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch

from torch_onnx_q._graph._onnx_graph import Builder, described, new_value, sizes_of, type_of
from torch_onnx_q._torchlib._registry import translates

_INDEX = ir.DataType.INT64
Step = Callable[[Builder, ir.Value, ir.Value], ir.Value]  # From the indices so far and a power of two, to better ones.


def _for_each_bit(op: Builder, length: ir.Value, indices: ir.Value, step: Step) -> ir.Value:
    """Improve indices by each power of two up to `length`, from the highest down to 1."""
    powers = op.value(2 ** np.arange(63, dtype=np.int64))
    count = op.ReduceSum(op.Cast(op.LessOrEqual(powers, length), to=int(_INDEX)), keepdims=0)
    body, last = Builder(), op.Sub(count, 1)
    number, goes_on = new_value(_INDEX, ir.Shape([])), new_value(ir.DataType.BOOL, ir.Shape([]))
    before = new_value(_INDEX)
    after = step(body, before, body.Gather(powers, body.Sub(last, number)))
    results = described(body.Identity(goes_on), ir.DataType.BOOL, []), described(after, _INDEX)
    graph = ir.Graph([number, goes_on, before], results, nodes=body.nodes, name="one_bit")
    return op.Loop(count, None, indices, body=graph)


def _comparable(op: Builder, x: ir.Value) -> ir.Value:
    """Widen the types that ONNX Runtime does not compare."""
    if type_of(x) in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return x
    return op.cast(x, ir.DataType.FLOAT if type_of(x).is_floating_point() else _INDEX)


@translates(torch.ops.aten.searchsorted.Tensor)
def searchsorted(
    op: Builder,
    rows: ir.Value,
    values: ir.Value,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: ir.Value | None = None,
) -> ir.Value:
    rows, wanted = _comparable(op, rows), _comparable(op, values)
    if rows.dtype != wanted.dtype:
        rows, wanted = op.cast(rows, ir.DataType.DOUBLE), op.cast(wanted, ir.DataType.DOUBLE)
    wanted = op.Reshape(wanted, [-1]) if len(sizes_of(rows)) == 1 else wanted
    rows = rows if sorter is None else op.GatherElements(rows, sorter, axis=-1)
    length = op.Shape(rows, start=-1)

    def step(body: Builder, counts: ir.Value, power: ir.Value) -> ir.Value:
        more = body.Min(body.Add(counts, power), length)
        reached = body.GatherElements(rows, body.Sub(more, 1), axis=-1)
        is_beyond = body.Greater if right or side == "right" else body.GreaterOrEqual
        return body.Where(is_beyond(reached, wanted), counts, more)

    counts = _for_each_bit(op, length, op.Expand(0, op.Shape(wanted)), step)
    return op.Cast(
        op.Reshape(counts, op.Shape(values), allowzero=1), to=int(ir.DataType.INT32 if out_int32 else _INDEX)
    )


def _running_best(op: Builder, x: ir.Value, dim: int, is_better: str) -> tuple[ir.Value, ir.Value]:
    """Return the best element so far and its index. As in PyTorch, NaN wins, and of equal ones the last."""
    if not (rank := len(sizes_of(x))):
        return op.Identity(x), op.value(0)
    axis, wide = dim % rank, _comparable(op, x)
    length = op.Squeeze(op.Shape(x, start=axis, end=axis + 1))
    places = op.Range(0, length, 1)

    def step(body: Builder, best: ir.Value, power: ir.Value) -> ir.Value:
        earlier = body.Gather(best, body.Max(body.Sub(places, power), 0), axis=axis)
        first, last = body.Min(earlier, best), body.Max(earlier, best)
        old, new = (body.GatherElements(wide, index, axis=axis) for index in (first, last))
        is_nan = body.Not(body.Equal(new, new))
        return body.Where(body.Or(getattr(body, is_better)(new, old), is_nan), last, first)

    own = op.Expand(op.Reshape(places, [-1, *[1] * (rank - axis - 1)]), op.Shape(x))
    indices = _for_each_bit(op, length, own, step)
    return op.GatherElements(x, indices, axis=axis), indices


@translates(torch.ops.aten.cummax.default)
def cummax(op: Builder, x: ir.Value, dim: int) -> tuple[ir.Value, ir.Value]:
    return _running_best(op, x, dim, "GreaterOrEqual")


@translates(torch.ops.aten.cummin.default)
def cummin(op: Builder, x: ir.Value, dim: int) -> tuple[ir.Value, ir.Value]:
    return _running_best(op, x, dim, "LessOrEqual")
