"""Rewrites of arithmetic on sizes, which is no aten operator and so has no row in the table of repairs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import arguments, fake_values

aten = torch.ops.aten


def split_by_slicing(context: Context) -> None:
    """split(x, n)[i]  ->  slice(x, i * n, (i + 1) * n), since runtimes have no sequences of integer tensors"""
    program = context.program
    for node in context.nodes(aten.split.Tensor, aten.unsafe_split.Tensor, aten.split_with_sizes.default):
        x, sizes, axis = arguments(node)
        sizes = sizes if isinstance(sizes, list) else [sizes] * len(node.meta["val"])
        bounds: list[Any] = [0]
        for size in sizes:
            is_static = isinstance(bounds[-1], int) and isinstance(size, int)
            bounds.append(bounds[-1] + size if is_static else program.call(node, operator.add, bounds[-1], size))
        for item in list(node.users):
            index: Any = item.args[1]
            program.replace(item, program.call(node, aten.slice.Tensor, x, axis, *bounds[index : index + 2]))


def count_by_sizes(context: Context) -> None:
    """numel(x)  ->  size(x, 0) * size(x, 1) * ..., since it has no translation"""
    program = context.program
    for node in context.nodes(aten.sym_numel.default):
        (x,) = arguments(node)
        sizes = [program.size(node, x, axis) for axis in range(x.meta["val"].dim())]
        count, *factors = sorted(sizes, key=lambda size: isinstance(size, int))  # A dynamic one first.
        for factor in factors:
            count = program.call(node, operator.mul, count, factor)
        program.replace(node, count)


def floor_negative_quotients(context: Context) -> None:
    """a // b  ->  (a - a % b) // b, for sizes that may be negative. PyTorch's translation would round towards zero."""
    program = context.program
    for node in context.nodes(operator.floordiv):
        a, b = fake_values(node.args)
        are_whole = all(isinstance(value, (int, torch.SymInt)) for value in (a, b))
        if are_whole and not (statically_known_true(a >= 0) and statically_known_true(b >= 0)):
            remainder = program.call(node, operator.mod, *node.args)
            node.update_arg(0, program.call(node, operator.sub, node.args[0], remainder))
