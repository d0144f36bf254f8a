"""What stands in for a missing translation: a decomposition, a Python body or a constant."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._dispatching._gaps import gap_of, opaque_gap
from torch_onnx_q._dispatching._python_kernels import check_traceable, python_kernels
from torch_onnx_q._dispatching._registry import decompositions
from torch_onnx_q._errors import summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import ancestry, example_size, holds_codes, is_random
from torch_onnx_q._graph._program import Program, inline, trace_call

_DEEPEST_BODY = 8  # Custom operators that call custom operators.
_SMALLEST_WEIGHT = 64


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
                findings.gaps.append(opaque_gap(node, call))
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
        if _unpacks_a_weight(program, node):
            findings.gaps.append(gap_of(node, f"{reason} Its value would store a packed tensor as a larger one."))
        elif _fold(program, node):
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
            check_traceable(body, args, kwargs)
            graph, inputs = trace_call(program, node, torch.func.functionalize(body), decompositions(registry))
            if not any(map(is_random, graph.graph.nodes)):  # It may compute outside torch, unseen by tracing.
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


def _unpacks_a_weight(program: Program, node: fx.Node) -> bool:
    stored = [tensor for step in ancestry(node) if (tensor := program.value(step)) is not None]
    results = [value for value in _upstream.pytree.tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    size = sum(math.prod(map(example_size, result.shape)) * result.element_size() for result in results)
    is_packed = any(holds_codes(tensor) and tensor.numel() >= _SMALLEST_WEIGHT for tensor in stored)
    is_constant = all(step.op != "placeholder" or program.value(step) is not None for step in ancestry(node))
    return is_constant and is_packed and size > sum(tensor.nbytes for tensor in stored)


def _fold(program: Program, node: fx.Node) -> bool:
    try:
        value, again = program.computed(node), program.computed(node)
        torch.testing.assert_close(value, again, rtol=0, atol=0, equal_nan=True)  # A custom operator may be random.
    except Exception:
        return False
    if value is None:
        return False
    results = {node: value} if isinstance(value, Tensor) else {item: value[item.args[1]] for item in node.users}
    if not all(isinstance(result, Tensor) for result in results.values()):
        return False
    for old, result in results.items():
        program.replace(old, program.constant(result, old.name))
    return True
