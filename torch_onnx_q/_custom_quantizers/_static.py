"""This pass finds activations that plain arithmetic quantizes with one fixed scale and zero point."""

from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._custom_quantizers._labels import noted_call, on_codes
from torch_onnx_q._custom_quantizers._qparams import QParams, find_qparams
from torch_onnx_q._custom_quantizers._regions import Region
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import (
    CASTS,
    ancestry,
    aten,
    calls,
    dtype_of,
    holds_codes,
    is_of_a_library,
    is_random,
    same_sizes,
    schema_name,
    shape_of,
)
from torch_onnx_q._graph._layer_calls import constant_nodes
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._ops._views import Quantize

_LONGEST = 24  # Calls on either side of a rounding.
_ALSO_ELEMENTWISE = (
    *(*CASTS, aten._to_copy.default, aten.detach.default, aten.alias.default, aten.contiguous.default),
    *(aten.ones_like.default, aten.zeros_like.default, aten.full_like.default, aten.min.other, aten.max.other),
    *(aten.where.ScalarSelf, aten.where.ScalarOther, aten.clip.default, aten.clip.Tensor, aten.hardtanh.default),
)


def recognise_static_activations(program: Program) -> None:
    """Make static quantizers explicit: arithmetic around a rounding  ->  dequantize(quantize(x))"""
    constant = constant_nodes(program)
    roundings = [node for node in program.nodes() if node not in constant and rounds(program, node)]
    search = _Search(program, constant, set(roundings))
    for rounding in filter(_may_round_as_onnx_does, roundings):
        for region in search.regions(rounding) if not _upstream.is_erased(rounding) else ():
            qparams = find_qparams(region.result)
            if qparams is not None and qparams.is_per_tensor_integer and not _is_only_the_rounding(region, qparams):
                _replace(program, region, rounding, qparams)
                break


def _may_round_as_onnx_does(node: fx.Node) -> bool:
    """Tell whether ties may round to even, unlike in `floor(x + 0.5)`. They are common where `x` is quantized."""
    return schema_name(node) == "aten::round" or is_of_a_library(node)


class _Search:
    def __init__(self, program: Program, constant: Collection[fx.Node], roundings: Collection[fx.Node]) -> None:
        self._program, self._constant, self._roundings = program, constant, roundings

    def regions(self, rounding: fx.Node) -> Iterator[Region]:
        """Yield subgraphs around a rounding: late ends first, for a straight-through estimator, then near starts."""

        def is_passed(node: fx.Node) -> bool:
            is_other_rounding = (
                node is not rounding and node in self._roundings and not self._only_casts(node, rounding)
            )
            return is_elementwise(node, self._constant, self._roundings) and not is_other_rounding

        if not is_passed(rounding):
            return
        after = _reached(rounding, lambda node: filter(is_passed, node.users))
        before = _reached(rounding, lambda node: self._sources(node) if is_passed(node) else ())
        for end in sorted(after, reverse=True):
            if holds_codes(end.meta["val"]):
                continue
            for root in sorted(before - {rounding}, reverse=True):
                found = ancestry(end, lambda node, root=root: node is root or not is_passed(node))  # type: ignore[misc]
                steps = [node for node in found if node is not root and node not in self._constant]
                if all(map(is_passed, steps)) and _has_one_way_out(steps, after) and not holds_codes(root.meta["val"]):
                    yield Region(self._program, self._constant, root, steps)

    def _only_casts(self, node: fx.Node, rounding: fx.Node) -> bool:
        """Tell whether a node is a cast after the rounding, and so a part of the same quantizer."""
        return node > rounding and calls(node, *CASTS, aten._to_copy.default)

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        return [source for source in node.all_input_nodes if source not in self._constant]


def is_elementwise(node: fx.Node, constant: Collection[fx.Node], roundings: Collection[fx.Node] = ()) -> bool:
    """Tell whether a call is elementwise, and the same for each element."""
    if node in constant or is_random(node) or not isinstance(node.meta.get("val"), Tensor):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or calls(node, *_ALSO_ELEMENTWISE)
    values = {source: source.meta.get("val") for source in node.all_input_nodes}
    operands = [value for source, value in values.items() if source in constant]
    are_numbers = all(not isinstance(value, Tensor) or value.numel() <= 1 for value in operands)
    takes_sizes = any(not isinstance(value, Tensor) for source, value in values.items() if source not in constant)
    return (is_pointwise or node in roundings) and are_numbers and not takes_sizes


def _is_only_the_rounding(region: Region, qparams: QParams) -> bool:
    """Tell whether it is only the core of a larger quantizer: its steps are 1, and no layer takes them as they are."""
    return float(qparams.scale) == 1 and not any(map(WeightedLayer.match, region.steps[-1].users))


def _reached(start: fx.Node, neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, pending = {start}, [start]
    while pending and len(found) < _LONGEST:
        new = [node for node in neighbours(pending.pop(0)) if node not in found]
        found.update(new)
        pending += new
    return found


def _has_one_way_out(steps: list[fx.Node], rounded: Collection[fx.Node]) -> bool:
    inner = (step for step in steps[:-1] if step in rounded)
    return all(user in steps or user.target is aten.sym_size.int for step in inner for user in step.users)


def _replace(program: Program, region: Region, rounding: fx.Node, qparams: QParams) -> None:
    end, scale, zero_point = region.steps[-1], float(qparams.scale), int(qparams.zero_point)
    x = program.cast(end, region.root, torch.float32)
    codes = program.call(end, _ops.quantize, x, scale, zero_point, qparams.low, qparams.high, qparams.dtype)
    if (call := noted_call(rounding)) is not None:
        side = 1 if qparams.high > zero_point else -1
        at_zero, a_step_on = region.run(torch.tensor([[0.0, side * scale]]))[rounding].flatten().tolist()
        if a_step_on - at_zero == side:
            point = on_codes(call, "out0", 1.0, zero_point - int(at_zero), Quantize.of(codes))
            codes = program.call(end, _ops.checkpoint, codes, point.label())
    for step in region.steps:  # A size that was read from one of them would keep it alive.
        for reader in [user for user in step.users if user.target is aten.sym_size.int]:
            if same_sizes(shape_of(step), shape_of(region.root)):
                reader.replace_input_with(step, region.root)
    values = program.call(end, _ops.dequantize, codes, scale, zero_point)
    program.replace(end, program.cast(end, values, dtype_of(end)))
