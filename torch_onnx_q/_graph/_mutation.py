"""These passes take in-place writes out of a graph."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._graph._aten_views import Copy, Dropout
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, same_sizes, shape_of, source_of, storage_of, writes_in_place
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._text._log import log

_COPIES = (aten.contiguous.default, aten.detach.default, aten.detach_.default, aten.lift_fresh_copy.default)


def is_no_op(node: fx.Node) -> bool:
    if dropout := Dropout.match(node):
        return not (dropout.probability and dropout.training)
    return node.target in _COPIES


def made_functional(program: Program) -> Program:
    """Return the program without writes: the same one edited in place, or else a new one."""
    if remove_mutation(_without_assertions(program)):
        return program
    log.debug("Fallback: a write can be observed, so PyTorch makes the whole graph functional")
    for node in program.nodes(aten.item.default):  # Its decomposition fails there, and this is all that it calls.
        node.target = aten._local_scalar_dense.default
    return _without_assertions(Program(program.finish().run_decompositions({})))


def _without_assertions(program: Program) -> Program:
    for node in program.nodes(aten._assert_tensor_metadata.default):
        program.graph.erase_node(node)
    return program


def remove_mutation(program: Program) -> bool:
    """Replace each in-place call by its functional twin, if nothing could tell the difference."""
    writes = [node for node in program.nodes() if writes_in_place(node)]
    if not writes:
        return True
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    aliases = collections.defaultdict(list)
    for node in order:
        for value in _upstream.pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                aliases[storage_of(value)].append(node)

    def is_observable(write: fx.Node) -> bool:
        """Tell whether the caller, or a later call, can read the written tensor under an earlier name."""
        earlier = [node for node in aliases[storage_of(source_of(write).meta["val"])] if order[node] < order[write]]
        readers = (user for node in earlier for user in node.users if user.target is not aten.sym_size.int)
        return any(node.op == "placeholder" for node in earlier) or any(order[user] > order[write] for user in readers)

    twins = {}
    for node in writes:
        target = source_of(node) if node.args else None
        if not isinstance(target, fx.Node) or not isinstance(target.meta.get("val"), Tensor):
            return False
        twins[node] = _functional_twin(node)
        if not is_no_op(node) and (twins[node] is None or is_observable(node)):
            return False
    for node, twin in twins.items():
        program.replace(node, _without_writing(program, node, twin))
    return True


def _without_writing(program: Program, node: fx.Node, twin: _upstream.OpOverload) -> fx.Node:
    if is_no_op(node):
        return source_of(node)
    if (
        (copy := Copy.match(node))
        and dtype_of(copy.source) == dtype_of(node)
        and same_sizes(shape_of(copy.source), shape_of(node))
    ):
        return copy.source
    # The twin may lack a default that this call relies on.
    parameters = _upstream.schema_of(twin).arguments
    required = sum(not (parameter.has_default_value() or parameter.kwarg_only) for parameter in parameters)
    args = list(named_arguments(node).values())[: max(required, len(node.args))]
    kwargs = {each.name: node.kwargs[each.name] for each in parameters[len(args) :] if each.name in node.kwargs}
    return program.cast(node, program.call(node, twin, *args, **kwargs), dtype_of(node))


def _functional_twin(node: fx.Node) -> Any:
    schema = _upstream.schema_of(node.target)  # type: ignore[union-attr]
    written = [argument.alias_info is not None and argument.alias_info.is_write for argument in schema.arguments]
    packet = getattr(aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
    if not schema.name.endswith("_") or written != [True] + [False] * (len(written) - 1) or packet is None:
        return None
    kinds = [(str(argument.type), argument.name) for argument in schema.arguments]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next(
        (o for o in overloads if [(str(a.type), a.name) for a in _upstream.schema_of(o).arguments] == kinds), None
    )
