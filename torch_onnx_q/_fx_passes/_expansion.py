"""Replaces single calls by a repair or a decomposition, and checks that the result holds at any size."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError, Unsupported, summarize
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import arguments, is_random, module_path
from torch_onnx_q._graph._program import Program, inline, trace_call
from torch_onnx_q._graph._sizes import Axes, Trial
from torch_onnx_q._repairs import Repair, find_repair

aten = torch.ops.aten
_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
_DROPOUTS = (aten.dropout.default, aten.dropout_.default, aten.feature_dropout.default, aten.alpha_dropout.default)
_COPIES = (aten.contiguous.default, aten.detach.default, aten.detach_.default, aten.lift_fresh_copy.default)
_FLATTENS = (aten.flatten.using_ints, aten.unflatten.int, aten.reshape_as.default, aten.view_as.default)
# Capture has warned if their number of pieces depends on a size.
_SPLITS = (aten.split.Tensor, aten.chunk.default)


def is_idle(node: fx.Node) -> bool:
    return node.target in _COPIES or (node.target in _DROPOUTS and not (node.args[1] and node.args[2]))


@dataclasses.dataclass(frozen=True)
class Expander:
    registry: _upstream.ONNXRegistry
    table: dict[object, object]
    user_operators: Collection[object]
    axes: Axes
    findings: Findings

    def expand_all(self, program: Program) -> ExportError | None:
        """Gives the failure of a call that it had to leave, such as a guard on a size known only at run time."""
        return self._expand_each(program, list(program.nodes()))

    def repair_all(self, program: Program) -> bool:
        """True if the graph changed."""
        faulty = list(filter(self.repair_for, program.nodes()))
        if (failure := self._expand_each(program, faulty)) is not None:
            raise failure
        return bool(faulty)

    def _expand_each(self, program: Program, nodes: list[fx.Node]) -> ExportError | None:
        failure, pending = None, nodes[::-1]
        while pending:
            node = pending.pop()
            try:
                pending += [] if node._erased else reversed(self._expand(program, node))
            except ExportError:
                raise
            except Exception as error:
                reason = f"PyTorch cannot decompose it. Replace it through custom_translation_table. {summarize(error)}"
                failure = failure or ExportError(reason, operator=str(node.target), module=module_path(node))
        return failure

    def repair_for(self, node: fx.Node) -> Repair | None:
        return None if node.target in self.user_operators or not node.users else find_repair(node)

    def refuse_faults_in_subgraphs(self, program: Program) -> None:
        for module in list(program.exported.graph_module.modules())[1:]:
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                if (repair := self.repair_for(node)) is not None:
                    raise ExportError(
                        f"Its translation is wrong here, and cannot be repaired inside control flow. {repair.fault}. "
                        "Move it out, or script that part.",
                        operator=str(node.target),
                        module=module_path(node),
                    )

    def _expand(self, program: Program, node: fx.Node) -> list[fx.Node]:
        """Gives the calls that took its place, which may need the same."""
        target: Any = node.target
        if not isinstance(target, _upstream.OpOverload) or target in self.user_operators:
            return []
        if (repair := self.repair_for(node)) is not None:
            self.findings.fallbacks[str(target)] = f"a repair of PyTorch's translation. {repair.fault}"
            return self._inline(program, node, repair.for_tracing(target))
        if any(meta.is_custom for meta in self.registry.get_decomps(target)):
            return []
        source: Any = node.args[0] if node.args else None
        if is_idle(node):
            program.replace(node, source)
        elif target in _CASTS:
            program.replace(node, program.cast(node, source, node.meta["val"].dtype))
        elif target is aten.rsub.Scalar and source.meta["val"].dtype != node.meta["val"].dtype:
            node.update_arg(
                0, program.cast(node, source, node.meta["val"].dtype)
            )  # Type promotion fails on `1.0 - mask`.
            return [node]
        elif target is aten.batch_norm.default and not arguments(node)[5] and arguments(node)[3] is not None:
            x, weight, bias, mean, variance, _, momentum, eps, _ = arguments(node)
            norm = aten._native_batch_norm_legit_no_training.default
            results = program.call(node, norm, x, weight, bias, mean, variance, momentum, eps)
            program.replace(node, program.call(node, operator.getitem, results, 0))
        elif target in _FLATTENS and (shape := _mostly_static(node.meta["val"].shape)) is not None:
            program.replace(node, reshaped := program.call(node, aten.reshape.default, source, shape))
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
