"""Makes the graph functional, and made of operators that have translations, without tracing all of it again."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._fx_passes._expansion import Expander, is_idle
from torch_onnx_q._graph._fx_nodes import arguments, same_sizes, storage_of, writes_in_place
from torch_onnx_q._graph._program import Program

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_tensor_metadata.default,)


def decompose(exported: torch.export.ExportedProgram, expander: Expander) -> Program:
    """PyTorch's own decomposition, which traces the whole graph again, is the way out for whatever is left."""
    program = Program(exported)
    for node in program.nodes(*_ASSERTIONS):
        program.graph.erase_node(node)
    if not _remove_mutation(program):
        program = Program(program.finish().run_decompositions({}))
    failure = expander.expand_all(program)
    if failure is None and not _has_subgraphs(program) and _remove_mutation(program):
        _upstream.remove_assertions(program.exported.graph_module)
        return program
    try:
        exported = program.finish().run_decompositions(expander.table)
    except Exception as error:
        raise failure or error from error
    _upstream.remove_assertions(exported.graph_module)
    program = Program(exported)
    expander.repair_all(program)
    expander.refuse_faults_in_subgraphs(program)
    return program


def _has_subgraphs(program: Program) -> bool:
    return any(isinstance(node.target, _upstream.HigherOrderOperator) for node in program.nodes())


def _remove_mutation(program: Program) -> bool:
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
    twins = {}
    for node in writes:
        target = node.args[0] if node.args else None
        if not isinstance(target, fx.Node) or not isinstance(target.meta.get("val"), Tensor):
            return False
        twins[node] = _functional_twin(node)
        if is_idle(node):
            continue
        earlier = [other for other in aliases[storage_of(target.meta["val"])] if order[other] < order[node]]
        readers = (user for other in earlier for user in other.users if user.target is not aten.sym_size.int)
        if (
            twins[node] is None
            or any(n.op == "placeholder" for n in earlier)
            or any(order[n] > order[node] for n in readers)
        ):
            return False
    for node, twin in twins.items():
        if is_idle(node):
            result: Any = node.args[0]
        elif twin is aten.copy.default and _same_type(node.args[1], node):
            result = node.args[1]
        else:
            # The twin may lack a default that this call relies on.
            required = sum(not (p.has_default_value() or p.kwarg_only) for p in twin._schema.arguments)
            args = arguments(node)[: max(required, len(node.args))]
            kwargs = {p.name: node.kwargs[p.name] for p in twin._schema.arguments[len(args) :] if p.name in node.kwargs}
            result = program.cast(node, program.call(node, twin, *args, **kwargs), node.meta["val"].dtype)
        program.replace(node, result)
    return True


def _same_type(a: Any, b: fx.Node) -> bool:
    left, right = a.meta["val"], b.meta["val"]
    return left.dtype == right.dtype and same_sizes(left.shape, right.shape)


def _functional_twin(node: fx.Node) -> Any:
    schema = node.target._schema  # type: ignore[union-attr]
    written = [argument.alias_info is not None and argument.alias_info.is_write for argument in schema.arguments]
    packet = getattr(aten, schema.name.removeprefix("aten::").removesuffix("_"), None)
    if not schema.name.endswith("_") or written != [True] + [False] * (len(written) - 1) or packet is None:
        return None
    kinds = [(str(argument.type), argument.name) for argument in schema.arguments]
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((o for o in overloads if [(str(a.type), a.name) for a in o._schema.arguments] == kinds), None)


def promote_types(program: Program) -> None:
    """PyTorch's pass, run only on the calls whose operands differ in type. Running the rest again costs a trace."""
    module = program.exported.graph_module
    if _has_subgraphs(program):
        program.finish()
        _upstream.insert_type_promotion(module)
        return
    rules = _upstream.TypePromotionTable()
    interpreter = _upstream.TypePromotionInterpreter(module, rules)
    interpreter.env = {node: node.meta.get("val") for node in program.graph.nodes}
    with program.fake_mode, _upstream.python_dispatcher(), fx.traceback.preserve_node_meta():
        for node in program.nodes():
            if _mixes_types(node) and _upstream.type_promotion_rule(node, rules):
                interpreter.run_node(node)


def _mixes_types(node: fx.Node) -> bool:
    result = node.meta.get("val")
    if not isinstance(result, Tensor) or not isinstance(node.target, _upstream.OpOverload):
        return False
    operands = [
        value.meta.get("val") if isinstance(value, fx.Node) else value for value in (*node.args, *node.kwargs.values())
    ]
    numbers = {float: torch.float32, int: torch.int64, bool: torch.bool}
    types = {getattr(value, "dtype", None) or numbers.get(type(value), type(value)) for value in operands}
    return types != {result.dtype} or result.dtype != torch.float32
