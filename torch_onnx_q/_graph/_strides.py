"""A trace has the example's memory layouts. This module finds where a result depends on them, and for which sizes."""

import collections
from collections.abc import Iterator

import sympy
import torch
from torch import Tensor, fx

from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    aten,
    example_size,
    schema_name,
    source_of,
    storage_of,
    writes_in_place,
)

_COPY_IF_NEEDED = ("aten::contiguous", "aten::reshape", "aten::reshape_as", "aten::flatten", "aten::ravel")


def layout_conditions(tensor: Tensor, memory_format: object = None) -> list[sympy.Basic]:
    """Return conditions on sizes under which a tensor is contiguous, or is not, as for the example."""
    with torch.DisableTorchFunction():
        axes = list(zip(tensor.shape, tensor.stride())) if tensor.layout == torch.strided else []
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        axes = [*axes[:1], *axes[2:], *axes[1:2]]
    conditions: list[sympy.Basic] = []
    dense, example_dense = sympy.S.One, 1  # The stride that the next axis has in a contiguous tensor.
    for size, stride in reversed(axes):
        ratio = sympy.fraction(sympy.cancel(_formula(stride) / dense))
        if example_size(size) == 1:
            conditions.append(sympy.true if ratio == (1, 1) else sympy.Eq(_formula(size), 1))
        elif example_size(stride) == example_dense:
            conditions.append(sympy.Eq(*ratio))
        else:
            conditions = [sympy.Ne(_formula(size), 1), sympy.Ne(*ratio)]
            break
        dense, example_dense = dense * _formula(size), example_dense * example_size(size)
    return [condition for condition in conditions if condition.free_symbols]


def _formula(size: int | torch.SymInt) -> sympy.Expr:
    """Return a size's expression, without the `max(1, size)` that strides have for the sake of empty tensors."""
    if not isinstance(size, SYMBOLS):
        return sympy.Integer(size)
    return size.node.expr.replace(_is_max_of_1, lambda part: sympy.Mul(*part.args))


def _is_max_of_1(part: sympy.Basic) -> bool:
    return type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args


def is_a_copy(node: fx.Node) -> bool:
    """Tell whether a call that copies only some layouts has copied the example's."""
    return _copies_if_needed(node) and storage_of(node.meta["val"]) != storage_of(source_of(node).meta["val"])


def _copies_if_needed(node: fx.Node) -> bool:
    return schema_name(node) in _COPY_IF_NEEDED and _is_strided(node.meta.get("val"))


def observable_copies(graph: fx.Graph) -> Iterator[tuple[fx.Node, list[sympy.Basic]]]:
    """Yield each such call and its conditions, if a later write to one of its two tensors may show in the other."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    writes = [node for node in order if writes_in_place(node) and node.args and isinstance(node.args[0], fx.Node)]
    aliases = collections.defaultdict(list)
    for node in (node for node in order if writes and _is_strided(node.meta.get("val"))):
        aliases[storage_of(node.meta["val"])].append(node)

    def is_read_after(write: fx.Node, nodes: set[fx.Node]) -> bool:
        readers = (user for node in nodes for user in node.users if user.target is not aten.sym_size.int)
        return any(order[user] >= order[write] for user in readers)

    for copy in filter(_copies_if_needed, order if writes else ()):
        after = {copy}
        for node in aliases[storage_of(copy.meta["val"])]:
            after |= {node} if after.intersection(node.all_input_nodes[:1]) else set()
        before = set(aliases[storage_of(source_of(copy).meta["val"])]) - after
        later = (write for write in writes if order[write] > order[copy] and source_of(write) in before | after)
        if any(is_read_after(write, before if source_of(write) in after else after) for write in later):
            conditions = layout_conditions(source_of(copy).meta["val"])
            # A reshape that is a view of a tensor with gaps is one at each size.
            yield copy, [each for each in conditions if is_a_copy(copy) or each.is_Equality]


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided
