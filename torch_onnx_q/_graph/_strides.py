"""A trace has the example's memory layouts. This module finds where a result depends on them, and for which sizes."""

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


def layout_conditions(tensor: Tensor) -> list[sympy.Basic]:
    """Return conditions on sizes under which a tensor is contiguous, or is not, as for the example."""
    with torch.DisableTorchFunction():
        axes = list(zip(tensor.shape, tensor.stride())) if tensor.layout == torch.strided else []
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
    return size.node.expr if isinstance(size, SYMBOLS) else sympy.Integer(size)


def observable_copies(graph: fx.Graph) -> Iterator[fx.Node]:
    """Yield each call that copies only some layouts, if a later write to one of its two tensors shows in the other."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    storages = {node: storage_of(node.meta["val"]) for node in order if _is_strided(node.meta.get("val"))}
    writes = [node for node in order if writes_in_place(node) and node.args and isinstance(node.args[0], fx.Node)]

    def is_read_after(write: fx.Node, nodes: list[fx.Node]) -> bool:
        readers = (user for node in nodes for user in node.users if user.target is not aten.sym_size.int)
        return any(order[user] >= order[write] for user in readers)

    for copy in (node for node in storages if writes and schema_name(node) in _COPY_IF_NEEDED):
        pair = {storages[copy], storages.get(source_of(copy))}
        aliases = [node for node, storage in storages.items() if storage in pair]
        sides = [node for node in aliases if order[node] < order[copy]], [n for n in aliases if order[n] >= order[copy]]
        later = (write for write in writes if order[write] > order[copy] and source_of(write) in aliases)
        if any(is_read_after(write, sides[source_of(write) in sides[0]]) for write in later):
            yield copy


def _is_strided(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided
