"""A decomposition, a Python body or a constant stands in for a missing translation."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._dispatching._missing import MissingTranslation, missing_for_opaque, missing_translation_of
from torch_onnx_q._dispatching._python_kernels import check_traceable, python_kernels
from torch_onnx_q._dispatching._registry import decompositions
from torch_onnx_q._errors import summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import ancestry, example_size, holds_codes, index_of, is_of_a_library, is_random
from torch_onnx_q._graph._inlining import inline, trace_call
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._opaque_call import OpaqueCall
from torch_onnx_q._ops._views import Opaque
from torch_onnx_q._text._log import log_fallback

_DEEPEST_BODY = 8  # Custom operators that call custom operators.
_SMALLEST_WEIGHT = 64
_BOOKKEEPING = {
    "aten::to",
    *(f"aten::_assert_{what}" for what in ("async", "scalar", "tensor_metadata")),
    *(f"aten::sym_{what}" for what in ("size", "numel", "stride", "storage_offset", "is_contiguous")),
    *("aten::sym_constrain_range", "aten::sym_constrain_range_for_size"),
}


def note_decompositions(
    before: Iterable[object], program: Program, registry: _upstream.ONNXRegistry, findings: Findings
) -> None:
    """Note which of the operators `before`, those that the captured program called, PyTorch has decomposed."""
    after = {node.target for node in program.nodes()}
    for target in before:
        if not isinstance(target, _upstream.OpOverload) or target.namespace != "aten" or target in after:
            continue
        if _upstream.schema_of(target).name not in _BOOKKEEPING and not registry.is_registered(target):
            findings.fallbacks.setdefault(str(target), "PyTorch's decomposition")


def fall_back(
    program: Program, registry: _upstream.ONNXRegistry, opaque_calls: Sequence[OpaqueCall], findings: Findings
) -> tuple[bool, list[MissingTranslation]]:
    """Try a custom operator's Python body, then folding. Return whether the graph changed, and what is left."""
    missing = []
    pending, changed = [(node, 0) for node in reversed(list(program.nodes()))], False
    while pending:
        node, depth = pending.pop()
        if (
            _upstream.is_erased(node)
            or _upstream.dispatch(node, registry)[0] is not None
            or getattr(node.target, "namespace", "") == "onnx"
        ):
            if (opaque := Opaque.match(node)) and (call := opaque_calls[opaque.key]).reason:
                missing.append(missing_for_opaque(node, call))
            continue
        name, reason = str(node.target), "No translation or decomposition exists for it."
        if registry.is_registered(node.target):
            reason = "Its translation does not take inputs of this type, such as complex numbers."
        elif depth < _DEEPEST_BODY and is_of_a_library(node):
            try:
                added = _inline_python_body(program, node, registry)
            except Exception as error:
                log_fallback(f"{name} has no Python body to trace")
                reason = f"It has no Python body that can be traced ({summarize(error)})."
            else:
                findings.fallbacks[name], changed = "its Python body, traced", True
                pending += [(inner, depth + 1) for inner in reversed(added)]
                continue
        if _unpacks_a_weight(program, node):
            reason += " Its value would store a packed tensor as a larger one."
            missing.append(missing_translation_of(node, reason))
        elif _fold(program, node):
            findings.fallbacks[name], changed = "its value, computed at export from constant inputs", True
        else:
            missing.append(missing_translation_of(node, reason))
    for node in program.nodes_in_subgraphs():
        if node.op == "call_function" and _upstream.dispatch(node, registry)[0] is None:
            missing.append(missing_translation_of(node, "No translation exists for it, and it is inside control flow."))
    return changed, missing


def _inline_python_body(program: Program, node: fx.Node, registry: _upstream.ONNXRegistry) -> list[fx.Node]:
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
            log_fallback(f"a candidate for the body of {node.target} fails")
            failure = error
        else:
            return inline(program, node, graph, inputs)
    raise failure


def _sample(program: Program, source: fx.Node) -> Any:
    fake, known = source.meta["val"], program.value(source)
    if known is not None or not isinstance(fake, Tensor):
        return example_size(fake) if known is None else known
    shape = [example_size(size) for size in fake.shape]
    if not fake.is_floating_point():
        return torch.zeros(shape, dtype=fake.dtype)
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5).to(fake.dtype)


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
        log_fallback(f"{node.target} cannot be computed at export")
        return False
    if value is None:
        return False
    results = {node: value} if isinstance(value, Tensor) else {item: value[index_of(item)] for item in node.users}
    if not all(isinstance(result, Tensor) for result in results.values()):
        return False
    for old, result in results.items():
        program.replace(old, program.constant(result, old.name))
    return True
