"""This module replaces single calls by a repair or a decomposition, and checks that the result holds at any size."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError, Unsupported, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._aten_views import BatchNorm
from torch_onnx_q._graph._fx_nodes import CASTS, aten, dtype_of, is_random, module_path, shape_of, source_of
from torch_onnx_q._graph._inlining import inline, trace_call
from torch_onnx_q._graph._mutation import is_no_op
from torch_onnx_q._graph._program import Decompositions, Program
from torch_onnx_q._graph._sizes import Axes, Trial
from torch_onnx_q._repairs import Repair, find_repair
from torch_onnx_q._text._log import log_fallback

_FLATTENS = (aten.flatten.using_ints, aten.unflatten.int, aten.reshape_as.default, aten.view_as.default)
# Capture has added a guard if their number of pieces depends on a size.
_SPLITS = (aten.split.Tensor, aten.chunk.default)


@dataclasses.dataclass(frozen=True)
class Expander:
    registry: _upstream.ONNXRegistry
    table: dict[_upstream.OpOverload, Callable[..., object]]
    user_operators: Collection[object]
    axes: Axes
    findings: Findings

    def expand_all(self, program: Program) -> ExportError | None:
        """Expand every call. Return the failure of one that had to stay, such as a guard on a data-dependent size."""
        return self._expand_each(program, list(program.nodes()))

    def repair_all(self, program: Program) -> bool:
        """Apply every repair, and tell whether the graph changed."""
        faulty = list(filter(self.repair_for, program.nodes()))
        if (failure := self._expand_each(program, faulty)) is not None:
            raise failure
        return bool(faulty)

    def _expand_each(self, program: Program, nodes: list[fx.Node]) -> ExportError | None:
        failure, pending = None, nodes[::-1]
        while pending:
            node = pending.pop()
            try:
                if not _upstream.is_erased(node):
                    pending += reversed(self._expand(program, node))
            except ExportError:
                raise
            except Exception as error:
                log_fallback(f"{node.target} cannot be expanded alone")
                reason = f"PyTorch cannot decompose it. Replace it through custom_translation_table. {summarize(error)}"
                failure = failure or ExportError(reason, operator=str(node.target), module=module_path(node))
        return failure

    def repair_for(self, node: fx.Node) -> Repair | None:
        return None if node.target in self.user_operators or not node.users else find_repair(node)

    def refuse_faults_in_subgraphs(self, program: Program) -> None:
        for node in program.nodes_in_subgraphs():
            if (repair := self.repair_for(node)) is not None:
                raise ExportError(
                    f"Its translation is wrong here, and cannot be repaired inside control flow. {repair.fault}. "
                    "Move it out, or script that part.",
                    operator=str(node.target),
                    module=module_path(node),
                )

    def _expand(self, program: Program, node: fx.Node) -> list[fx.Node]:
        """Expand one call. Return the calls that took its place, which may need expanding too."""
        target: Any = node.target
        if not isinstance(target, _upstream.OpOverload) or target in self.user_operators:
            return []
        if (repair := self.repair_for(node)) is not None:
            self.findings.fallbacks[str(target)] = f"a repair of PyTorch's translation. {repair.fault}"
            return self._inline(program, node, repair.for_tracing(target))
        if any(meta.is_custom for meta in self.registry.get_decomps(target)):
            return []
        norm = BatchNorm.match(node)
        if is_no_op(node):
            program.replace(node, source_of(node))
        elif target in CASTS:
            program.replace(node, program.cast(node, source_of(node), dtype_of(node)))
        elif target is aten.rsub.Scalar and dtype_of(source_of(node)) != dtype_of(node):
            # Type promotion fails on `1.0 - mask`.
            node.update_arg(0, program.cast(node, source_of(node), dtype_of(node)))
            return [node]
        elif norm is not None and not norm.training and norm.mean is not None:
            operands = (norm.x, norm.gain, norm.shift, norm.mean, norm.variance, norm.momentum, norm.eps)
            results = program.call(node, aten._native_batch_norm_legit_no_training.default, *operands)
            program.replace(node, program.call(node, operator.getitem, results, 0))
        elif target in _FLATTENS and (shape := _mostly_static(shape_of(node))) is not None:
            program.replace(node, reshaped := program.call(node, aten.reshape.default, source_of(node), shape))
            return [reshaped]
        elif target is not aten.reshape.default and _needs_decomposition(target, self.registry, self.table):
            return [added for added in self._inline(program, node, target) if find_repair(added)]
        return []

    def _inline(self, program: Program, node: fx.Node, function: Callable[..., object]) -> list[fx.Node]:
        self.axes.new_conditions()
        try:
            graph, inputs = trace_call(program, node, function, self.table)
        except Unsupported as reason:
            raise ExportError(str(reason), operator=str(node.target), module=module_path(node)) from reason
        for trial in self.axes.trials(self.axes.new_conditions()) if node.target not in _SPLITS else ():
            if _differs(trial, program, node, graph):
                raise self.axes.refusal(trial, str(node.target), module_path(node))
        return inline(program, node, graph, inputs)


def _differs(trial: Trial, program: Program, node: fx.Node, graph: fx.GraphModule) -> bool:
    def sample(source: fx.Node) -> fx.node.Argument:
        fake, stored = source.meta["val"], program.value(source)
        if stored is not None:
            return stored.clone()
        return trial.tensor(fake, source) if isinstance(fake, Tensor) else trial.number(fake)

    def original() -> object:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), sample)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def recorded() -> object:
        return graph(*map(sample, node.all_input_nodes))

    return trial.finds_fault(original, node.meta["val"], None if is_random(node) else recorded)


def _mostly_static(shape: Sequence[int]) -> list[int] | None:
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return sizes if sizes.count(-1) <= 1 and 0 not in sizes else None


def _needs_decomposition(target: _upstream.OpOverload, registry: _upstream.ONNXRegistry, table: Decompositions) -> bool:
    is_composite = _upstream.has_kernel(target.name(), "CompositeImplicitAutograd")
    if not registry.is_registered(target):
        return is_composite or target in table
    # PyTorch always expands a composite that may return its input, so its translation is rarely exercised.
    aliases = any(argument.alias_info is not None for argument in _upstream.schema_of(target).arguments)
    return is_composite and (aliases or torch.Tag.maybe_aliasing_or_mutating in target.tags)
