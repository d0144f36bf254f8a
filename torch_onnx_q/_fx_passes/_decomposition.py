"""Makes the graph functional, and made of operators that have translations, without tracing all of it again."""

from __future__ import annotations

import collections
import operator
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._fx_nodes import arguments, same_sizes, storage_of, writes_in_place
from torch_onnx_q._program import Program, inline, trace_call

aten = torch.ops.aten
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
_DROPOUTS = (aten.dropout.default, aten.dropout_.default, aten.feature_dropout.default, aten.alpha_dropout.default)
_COPIES = (aten.contiguous.default, aten.detach.default, aten.detach_.default, aten.lift_fresh_copy.default)
_FLATTENS = (aten.flatten.using_ints, aten.unflatten.int, aten.reshape_as.default, aten.view_as.default)
_ASSERTIONS = (aten._assert_tensor_metadata.default,)


def decompose(exported: torch.export.ExportedProgram, registry: Any, table: dict[Any, Any]) -> Program:
    """PyTorch's own decomposition, which traces the whole graph again, is the way out for whatever is left."""
    program = Program(exported)
    for node in program.nodes(*_ASSERTIONS):
        program.graph.erase_node(node)
    if not _has_subgraphs(program) and _remove_mutation(program):
        try:
            for node in program.nodes():
                _expand(program, node, registry, table)
        except Exception:  # Such as a guard on a size known only at run time.
            pass
        else:
            if _remove_mutation(program):
                _upstream.remove_assertions(exported.graph_module)
                return program
    exported = program.finish().run_decompositions(table)
    _upstream.remove_assertions(exported.graph_module)
    return Program(exported)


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
        if _is_idle(node):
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
        if _is_idle(node):
            result: Any = node.args[0]
        elif twin is aten.copy.default and _same_type(node.args[1], node):
            result = node.args[1]
        else:
            result = program.cast(node, program.call(node, twin, *node.args, **node.kwargs), node.meta["val"].dtype)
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


def _is_idle(node: fx.Node) -> bool:
    return node.target in _COPIES or (node.target in _DROPOUTS and not (node.args[1] and node.args[2]))


def _expand(program: Program, node: fx.Node, registry: Any, table: dict[Any, Any]) -> None:
    target: Any = node.target
    if not isinstance(target, _upstream.OpOverload) or any(meta.is_custom for meta in registry.get_decomps(target)):
        return
    source: Any = node.args[0] if node.args else None
    if _is_idle(node):
        program.replace(node, source)
    elif target in _CASTS:
        program.replace(node, program.cast(node, source, node.meta["val"].dtype))
    elif target is aten.rsub.Scalar and source.meta["val"].dtype != node.meta["val"].dtype:
        node.update_arg(0, program.cast(node, source, node.meta["val"].dtype))  # Type promotion fails on `1.0 - mask`.
        _expand(program, node, registry, table)
    elif target is aten.batch_norm.default and not arguments(node)[5] and arguments(node)[3] is not None:
        x, weight, bias, mean, variance, _, momentum, eps, _ = arguments(node)
        norm = aten._native_batch_norm_legit_no_training.default
        results = program.call(node, norm, x, weight, bias, mean, variance, momentum, eps)
        program.replace(node, program.call(node, operator.getitem, results, 0))
    elif target in _FLATTENS and (shape := _mostly_static(node.meta["val"].shape)) is not None:
        program.replace(node, program.call(node, aten.reshape.default, source, shape))
    elif target is not aten.reshape.default and _needs_decomposition(target, registry, table):
        inline(program, node, *trace_call(program, node, target, table))


def _mostly_static(shape: Any) -> list[int] | None:
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _needs_decomposition(target: Any, registry: Any, table: dict[Any, Any]) -> bool:
    is_composite = _upstream.has_kernel(target.name(), "CompositeImplicitAutograd")
    if not registry.is_registered(target):
        return is_composite or target in table
    # PyTorch always expands a composite that may return its input, so its translation is rarely exercised.
    aliases = any(argument.alias_info is not None for argument in target._schema.arguments)
    return is_composite and (aliases or torch.Tag.maybe_aliasing_or_mutating in target.tags)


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
