"""Makes the graph functional, and made of operators that have translations, without tracing all of it again."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._fx_passes._expansion import Expander, is_idle
from torch_onnx_q._graph._aten_views import Copy
from torch_onnx_q._graph._fx_nodes import dtype_of, same_sizes, shape_of, source_of, storage_of, writes_in_place
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._text._log import log, logged_pass

aten = torch.ops.aten
_ASSERTIONS = (aten._assert_tensor_metadata.default,)


def decompose(exported: torch.export.ExportedProgram, expander: Expander) -> Program:
    """PyTorch's own decomposition, which traces the whole graph again, is the way out for whatever is left."""
    program = Program(exported)
    for node in program.nodes(*_ASSERTIONS):
        program.graph.erase_node(node)
    if not _remove_mutation(program):
        log.debug("Fallback: a write can be observed, so PyTorch makes the whole graph functional")
        program = Program(program.finish().run_decompositions({}))
    with logged_pass("expand_all", program.operators):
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

    def is_observable(write: fx.Node) -> bool:
        """Whether the caller, or a later call, can read the written tensor under an earlier name."""
        earlier = [node for node in aliases[storage_of(source_of(write).meta["val"])] if order[node] < order[write]]
        readers = (user for node in earlier for user in node.users if user.target is not aten.sym_size.int)
        return any(node.op == "placeholder" for node in earlier) or any(order[user] > order[write] for user in readers)

    twins = {}
    for node in writes:
        target = source_of(node) if node.args else None
        if not isinstance(target, fx.Node) or not isinstance(target.meta.get("val"), Tensor):
            return False
        twins[node] = _functional_twin(node)
        if not is_idle(node) and (twins[node] is None or is_observable(node)):
            return False
    for node, twin in twins.items():
        program.replace(node, _without_writing(program, node, twin))
    return True


def _without_writing(program: Program, node: fx.Node, twin: _upstream.OpOverload) -> fx.Node:
    if is_idle(node):
        return source_of(node)
    if (
        (copy := Copy.match(node))
        and dtype_of(copy.source) == dtype_of(node)
        and same_sizes(shape_of(copy.source), shape_of(node))
    ):
        return copy.source
    # The twin may lack a default that this call relies on.
    parameters = twin._schema.arguments
    required = sum(not (parameter.has_default_value() or parameter.kwarg_only) for parameter in parameters)
    args = list(named_arguments(node).values())[: max(required, len(node.args))]
    kwargs = {each.name: node.kwargs[each.name] for each in parameters[len(args) :] if each.name in node.kwargs}
    return program.cast(node, program.call(node, twin, *args, **kwargs), dtype_of(node))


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
