"""These passes rewrite arithmetic on sizes, which is no aten operator and so has no row in the table of repairs."""

import operator
from typing import cast

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Split
from torch_onnx_q._graph._fx_nodes import aten, fake_values, index_of, rank_of, source_of


def split_by_slicing(context: Context) -> None:
    """Replace split(x, n)[i] by slice(x, i * n, (i + 1) * n), since runtimes have no sequences of integer tensors."""
    program = context.program
    for split in context.views(Split):
        sizes = split.sizes if isinstance(split.sizes, list) else [split.sizes] * len(split.node.meta["val"])
        bounds: list[fx.Node | int] = [0]
        for size in sizes:
            start = bounds[-1]
            if isinstance(start, int) and isinstance(size, int):
                bounds.append(start + size)
            else:
                bounds.append(program.call(split.node, operator.add, start, size))
        for item in list(split.node.users):
            start, end = bounds[index_of(item)], bounds[index_of(item) + 1]
            program.replace(item, program.call(split.node, aten.slice.Tensor, split.x, split.axis, start, end))


def count_by_sizes(context: Context) -> None:
    """Replace numel(x), which PyTorch does not translate, by size(x, 0) * size(x, 1) * ..."""
    program = context.program
    for node in context.nodes(aten.sym_numel.default):
        x = source_of(node)
        sizes = [program.size(node, x, axis) for axis in range(rank_of(x))]
        count, *factors = sorted(sizes, key=lambda size: isinstance(size, int))  # A dynamic one first.
        for factor in factors:
            count = program.call(node, operator.mul, count, factor)
        program.replace(node, cast(fx.Node, count))


def floor_negative_quotients(context: Context) -> None:
    """Replace a // b by (a - a % b) // b for sizes that may be negative. PyTorch's translation rounds towards zero."""
    program = context.program
    for node in context.nodes(operator.floordiv):
        dividend, divisor = node.args
        a, b = fake_values(node.args)
        are_whole = all(isinstance(value, (int, torch.SymInt)) for value in (a, b))
        if are_whole and not (statically_known_true(a >= 0) and statically_known_true(b >= 0)):
            remainder = program.call(node, operator.mod, dividend, divisor)
            node.args = program.call(node, operator.sub, dividend, remainder), divisor
