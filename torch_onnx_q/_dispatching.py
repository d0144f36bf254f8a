"""Finds a translation for each node, or a fallback, or says which nodes have neither."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._errors import ExportError, module_label, summarize
from torch_onnx_q._findings import Findings, Gap, by_operator
from torch_onnx_q._program import (
    Program,
    example_size,
    fake_values,
    inline,
    module_path,
    source_line,
    trace_call,
    without_values,
)
from torch_onnx_q._python_kernels import python_kernels

_BUILT_IN = ("aten", "prims", "quantized")
_DEEPEST_BODY = 8  # Custom operators that call custom operators.
Table = Mapping[Any, Callable[..., Any]]


@functools.cache
def _torchlib(opset: int) -> Any:
    return _upstream.ONNXRegistry.from_torchlib(opset_version=opset)


def build_registry(opset: int, ours: Table, users: Table) -> Any:
    """The user's entries win over ours, and ours over torchlib's. torchlib's part is built once."""
    registry = copy.copy(_torchlib(max(opset, _upstream.TORCHLIB_OPSET)))
    registry.functions = {target: list(entries) for target, entries in registry.functions.items()}
    for target, function in (*ours.items(), *users.items()):
        registry.register_op(target, function)
    return registry


def decompositions(registry: Any) -> dict[Any, Any]:
    """PyTorch's decompositions of the operators that have no translation."""
    translated = frozenset(_upstream.implemented_overloads(registry))
    registered = _upstream.registered_decompositions.items()
    others = {op: rule for op, rule in registered if op.namespace not in _BUILT_IN and op not in translated}
    return {**_decompositions(translated), **{op: rule for op, rule in others.items() if hasattr(op, "_schema")}}


@functools.lru_cache(maxsize=4)
def _decompositions(translated: frozenset[Any]) -> dict[Any, Any]:
    table = _upstream.decomposition_table(set(translated))
    # An operator of the user's may be defined again later, so only PyTorch's own are remembered.
    return {target: rule for target, rule in table.items() if target.namespace in _BUILT_IN}


def translate_opaque(calls: Sequence[Any], users: Table) -> Callable[..., Any]:
    """The translation of `torch_onnx_q::opaque`, which calls the user's function for the operator it stands for."""

    def translate(operator: str, key: int, tensors: list[Any], shape: Any, dtype: Any) -> Any:
        remaining = iter(tensors)
        ordered = _upstream.pytree.tree_map(lambda leaf: next(remaining) if leaf is ... else leaf, calls[key].arguments)
        return users[calls[key].overload](*ordered)

    return translate


def note_decompositions(before: Mapping[str, int], program: Program, registry: Any, findings: Findings) -> None:
    after = {str(node.target) for node in program.nodes()}
    after |= {name for name in before if name.startswith(("aten._assert", "aten.to.", "aten.sym_"))}  # Bookkeeping.
    for name in before.keys() - after:
        if name.startswith("aten.") and not registry.is_registered(
            functools.reduce(getattr, name.split("."), torch.ops)
        ):
            findings.fallbacks.setdefault(name, "PyTorch's decomposition")


def fall_back(program: Program, registry: Any, opaque_calls: Sequence[Any], findings: Findings) -> bool:
    """Try a custom operator's Python body, then folding. Record what is left. True if the graph changed."""
    pending, changed = [(node, 0) for node in reversed(list(program.nodes()))], False
    while pending:
        node, depth = pending.pop()
        if node._erased or _upstream.dispatch(node, registry)[0] is not None or str(node.target).startswith("onnx."):
            if node.target is _ops.opaque and (call := opaque_calls[node.args[1]]).reason:  # type: ignore[index]
                findings.gaps.append(_opaque_gap(node, call))
            continue
        name, reason = str(node.target), "No translation or decomposition exists for it."
        if registry.is_registered(node.target):
            reason = "Its translation does not take inputs of this type, such as complex numbers."
        elif depth < _DEEPEST_BODY and getattr(node.target, "namespace", "aten") not in (
            "aten",
            "prims",
            "higher_order",
        ):
            try:
                added = _inline_python_body(program, node, registry)
            except Exception as error:
                reason = f"It has no Python body that can be traced ({summarize(error)})."
            else:
                findings.fallbacks[name], changed = "its Python body, traced", True
                pending += [(inner, depth + 1) for inner in reversed(added)]
                continue
        if _fold(program, node):
            findings.fallbacks[name], changed = "its value, computed at export from constant inputs", True
        else:
            findings.gaps.append(gap_of(node, reason))
    for module in list(program.exported.graph_module.modules())[1:]:  # The bodies of torch.cond and the like.
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if node.op == "call_function" and _upstream.dispatch(node, registry)[0] is None:
                findings.gaps.append(gap_of(node, "No translation exists for it, and it is inside control flow."))
    return changed


def _inline_python_body(program: Program, node: fx.Node, registry: Any) -> list[fx.Node]:
    samples = {source: _sample(program, source) for source in node.all_input_nodes}
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), samples.__getitem__)
    run = functools.partial(node.target, *args, **kwargs)  # type: ignore[arg-type, misc, operator]
    failure: Exception = LookupError("its kernel is not Python")
    for body in python_kernels(node.target, run):
        try:
            graph, inputs = trace_call(program, node, torch.func.functionalize(body), decompositions(registry))
            tags = {tag for inner in graph.graph.nodes for tag in getattr(inner.target, "tags", ())}
            if torch.Tag.nondeterministic_seeded not in tags:  # It may compute outside torch, unseen by tracing.
                torch.testing.assert_close(graph(*samples.values()), run(), equal_nan=True)
        except Exception as error:
            failure = error
        else:
            return inline(program, node, graph, inputs)
    raise failure


def _sample(program: Program, source: fx.Node) -> Any:
    fake, known = source.meta["val"], program.value(source)
    if known is not None or not isinstance(fake, Tensor):
        return example_size(fake) if known is None else known
    shape = [example_size(size) for size in fake.shape]
    return (torch.rand(shape) + 0.5 if fake.is_floating_point() else torch.zeros(shape)).to(fake.dtype)


def _value(program: Program, node: fx.Node, done: dict[fx.Node, Any]) -> Any:
    """Raises LookupError if the value depends on the inputs or on chance."""
    if node not in done:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op != "call_function" or random or node.is_impure():
            if (value := program.value(node)) is None:
                raise LookupError(node.name)
            return value
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _value(program, source, done))
        done[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return done[node]


def _fold(program: Program, node: fx.Node) -> bool:
    try:
        value, again = _value(program, node, {}), _value(program, node, {})
        torch.testing.assert_close(value, again, rtol=0, atol=0, equal_nan=True)  # A custom operator may be random.
    except Exception:
        return False
    results = {node: value} if isinstance(value, Tensor) else {item: value[item.args[1]] for item in node.users}
    if not all(isinstance(result, Tensor) for result in results.values()):
        return False
    for old, result in results.items():
        program.replace(old, program.constant(result, old.name))
    return True


def gap_of(node: fx.Node, reason: str) -> Gap:
    args, kwargs = without_values(fake_values(node.args)), without_values(dict(fake_values(node.kwargs)))
    schema = str(getattr(node.target, "_schema", ""))
    text, result = node.format_node() or node.name, without_values(node.meta.get("val"))
    return Gap(
        str(node.target), reason, module_path(node), source_line(node), text, tuple(args), kwargs, schema, result
    )


def _opaque_gap(node: fx.Node, call: Any) -> Gap:
    name = call.operator.replace("::", ".") if call.overload is None else str(call.overload)
    parameters = call.overload._schema.arguments if call.overload is not None else []
    kwargs = {p.name: value for p, value in zip(parameters, call.arguments) if p.kwarg_only}
    args = tuple(call.arguments[: len(call.arguments) - len(kwargs)])
    schema = "" if call.overload is None else str(call.overload._schema)
    return Gap(
        name,
        call.reason,
        module_path(node),
        source_line(node),
        f"%{node.name} = {name}{args}",
        args,
        kwargs,
        schema,
        without_values(node.meta["val"]),
    )


def unsupported_error(gaps: list[Gap]) -> ExportError:
    """One error for all of them, with the table entry to write."""
    groups = by_operator(gaps)
    lines = [f"{len(groups)} operator{'s' * (len(groups) > 1)} cannot be exported."]
    for name, nodes in groups.items():
        lines += ["", f"{name}: {nodes[0].reason}"]
        lines += dict.fromkeys(
            f"  in {module_label(gap.module)}{', ' if gap.source else ''}{gap.source}" for gap in nodes
        )
    lines += ["", "To translate an operator yourself:", "", "    from onnxscript import opset18 as op", ""]
    functions = {name: re.sub(r"\W", "_", name.removesuffix(".default")) for name in groups}
    for name, nodes in groups.items():
        names = (
            [argument.name for argument in _upstream.parse_schema(nodes[0].schema).arguments]
            if nodes[0].schema
            else ["*args"]
        )
        lines += [
            f"    def {functions[name]}({', '.join(names)}):",
            "        return op.Identity(...)  # Its ONNX operators.",
            "",
        ]
    entries = ", ".join(f"torch.ops.{name}: {function}" for name, function in functions.items())
    lines.append(f"    torch_onnx_q.export(..., custom_translation_table={{{entries}}})")
    return ExportError("\n".join(lines), operator=", ".join(groups), module=gaps[0].module if len(gaps) == 1 else None)
