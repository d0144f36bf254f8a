"""This module brings a matrix into even runs of columns, which is what block kernels take."""

import functools
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from torch_onnx_q._graph._fx_nodes import aten, rank_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._weight import Weight

BLOCK_SIZES = (256, 128, 64, 32, 16)  # Those that ONNX Runtime's block kernels take.


class Runs(NamedTuple):
    weight: Weight
    columns: Tensor | None = None  # Of the given weight, in their new order.
    padding: int = 0

    def input(self, program: Program, anchor: fx.Node, x: fx.Node) -> fx.Node:
        """Return `x` with its columns moved and padded like the weight's."""
        if self.columns is not None:
            columns = program.constant(self.columns, self.weight.part("columns"))
            x = program.call(anchor, aten.index_select.default, x, -1, columns)
        return program.call(anchor, aten.constant_pad_nd.default, x, [0, self.padding]) if self.padding else x


def in_runs(weight: Weight) -> Runs | None:
    """Return the weight with the columns of each group side by side, and a short last group padded."""
    if len(weight.sizes) != 2 or len(weight.shape) != 2:
        return None
    if weight.reshaped_to is not None:
        return _by_rows(weight)
    (rows, width), (height, group) = weight.sizes, weight.block
    if not weight.stored.numel() or (weight.order is None and rows % height == width % group == 0):
        return Runs(weight)
    if rows % height or weight.code_type.is_floating_point or weight.element.levels is not None:
        return None
    columns, groups = None, torch.arange(math.ceil(width / group))
    if weight.order is not None:
        sizes, groups = weight.order.bincount().sort(descending=True, stable=True)
        if not (sizes[:-1] == group).all():
            return None
        columns = groups.argsort()[weight.order].argsort(stable=True).int()

    def ordered(parameter: Tensor | None) -> Tensor | None:
        return parameter if parameter is None or parameter.shape[1] == 1 else parameter[:, groups]

    codes = torch.nn.functional.pad(weight.codes if columns is None else weight.codes[:, columns], (0, -width % group))
    scale, zero_point, offset = map(ordered, weight.parameters)
    return Runs(Weight.affine(weight.name, codes, cast(Tensor, scale), zero_point, offset), columns, -width % group)


def _by_rows(weight: Weight) -> Runs | None:
    """Return the runs of a matrix that is stored with one group in each row."""
    (rows, width), (count, group) = weight.shape, weight.sizes
    if weight.block != (1, group) or width % group or weight.order is not None or isinstance(weight.scale, Weight):
        return None

    def regrouped(parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else parameter.expand(count, 1).reshape(rows, -1)

    scale, zero_point, offset = map(regrouped, weight.parameters)
    codes = weight.codes.reshape(rows, width)
    return Runs(Weight(weight.name, codes, weight.element, weight.block, cast(Tensor, scale), zero_point, offset))


def sums_of_runs(program: Program, anchor: fx.Node, x: fx.Node, weight: Weight) -> fx.Node:
    """Return the sum of each run of columns of `x` that shares a scale in the weight. An offset multiplies that."""
    add, width, group = functools.partial(program.call, anchor), weight.sizes[1], weight.block[1]
    leading = [program.size(anchor, x, axis) for axis in range(rank_of(x) - 1)]
    return add(aten.sum.dim_IntList, add(aten.reshape.default, x, [*leading, width // group, group]), [-1])
