"""Rewrites the calls that PyTorch's translations would get wrong, or that runtimes could not load."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q._fx_nodes import arguments, fake_values
from torch_onnx_q._fx_passes._context import Context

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


def floor_negative_quotients(context: Context) -> None:
    """a // b  ->  (a - a % b) // b, for sizes that may be negative. PyTorch's translation would round towards zero."""
    program = context.program
    for node in context.nodes(operator.floordiv):
        a, b = fake_values(node.args)
        are_whole = all(isinstance(value, (int, torch.SymInt)) for value in (a, b))
        if are_whole and not (statically_known_true(a >= 0) and statically_known_true(b >= 0)):
            remainder = program.call(node, operator.mod, *node.args)
            node.update_arg(0, program.call(node, operator.sub, node.args[0], remainder))


def average_scattered_values(context: Context) -> None:
    """scatter_reduce(mean)  ->  scatter_reduce(sum) / count. PyTorch's translation would keep the last value."""
    for node in context.nodes(aten.scatter_reduce.two):
        x, axis, index, source, reduction, include_self = arguments(node)
        if reduction == "mean":
            call: Any = functools.partial(context.program.call, node)
            total = call(aten.scatter_reduce.two, x, axis, index, source, "sum", include_self=include_self)
            own = call(aten.full_like.default, x, int(include_self))
            count = call(aten.scatter_add.default, own, axis, index, call(aten.ones_like.default, source))
            divide = aten.div.Tensor if node.meta["val"].is_floating_point() else aten.floor_divide.default
            context.program.replace(node, call(divide, total, call(aten.clamp_min.default, count, 1)))


def join_in_one_type(context: Context) -> None:
    """cat([bool, int])  ->  cat([int, int]). PyTorch's type promotion leaves lists alone."""
    for node in context.nodes(aten.cat.default, aten.stack.default):
        node.update_arg(0, [context.program.cast(node, part, node.meta["val"].dtype) for part in arguments(node)[0]])
