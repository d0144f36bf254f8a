"""This module runs TorchScript's `if`."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._source_lines import file_of
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._joining import join
from torch_onnx_q._recording._trace import current, decided, without_capture_mode
from torch_onnx_q._recording._values import scalar_tensor
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._torchscript._control_flow import (
    Runner,
    growing_lists,
    rebound,
    writes_through_an_alias,
    written_from_outside,
)
from torch_onnx_q._torchscript._scalars import UNINITIALIZED, as_tensors


def _raises(block: torch.Block) -> bool:
    return any(
        node.kind() == "prim::RaiseException" or (node.kind() == "prim::If" and all(map(_raises, node.blocks())))
        for node in block.nodes()
    )


def run_if(runner: Runner, node: torch.Node, condition: object) -> list[Any]:
    blocks, decision = list(node.blocks()), decided(condition)
    is_on_sizes = isinstance(condition, torch.SymBool) and not has_free_unbacked_symbols(condition)
    if any(map(_raises, blocks)):  # An argument check.
        if decision is None:
            decision = bool(condition) if is_on_sizes else _raises(blocks[1])
    elif is_on_sizes and current().wants_both_sides(condition.node):  # type: ignore[attr-defined]
        decision = None
    elif is_on_sizes:
        with current().size_decisions.made_for_the_model():
            decision = bool(condition)
    elif decision is None:
        decision = current().general_side(file_of(runner.position.source))
    if decision is not None:
        return runner.run_block(blocks[0] if decision else blocks[1])

    if writes_through_an_alias(node):
        raise Unsupported("A branch may return a tensor as it is, which is then changed in place. Use clone().")
    written, sides, assignments = written_from_outside(runner, blocks), [], []
    for block in blocks:
        copies = [tensor.clone() for tensor in written]
        with rebound(runner, written, copies), growing_lists(runner, block, may_grow=False):
            with runner.attributes.tentatively() as assigned, runner.position.in_control_flow():
                sides.append([runner.run_block(block), copies])
            assignments.append(assigned)
    before = {path: runner.attributes.assigned[path] for assigned in assignments for path in assigned}
    if_true, if_false = ([*side, before | assigned] for side, assigned in zip(sides, assignments))
    outputs, finals, assigned = _merge(scalar_tensor(condition), if_true, if_false)
    runner.attributes.assigned.update(assigned)
    for tensor, final in zip(written, finals):
        tensor.copy_(final)
    return outputs


def _merge(condition: Tensor, if_true: object, if_false: object) -> Any:
    pairs = _pair(if_true, if_false)
    results = iter(join(condition, [(pair.a, pair.b) for pair in leaves([pairs]) if isinstance(pair, _Pair)]))
    return map_leaves(lambda pair: next(results) if isinstance(pair, _Pair) else pair, pairs)


@dataclasses.dataclass
class _Pair:
    a: object
    b: object


def _pair(a: object, b: object) -> Any:
    # A placeholder keeps the other side's work inside that side.
    if a is UNINITIALIZED:
        return map_leaves(lambda x: _Pair(_placeholder(x), x) if isinstance(x, Tensor) else x, b)
    if b is UNINITIALIZED:
        return map_leaves(lambda x: _Pair(x, _placeholder(x)) if isinstance(x, Tensor) else x, a)
    if a is b or (isinstance(a, (int, float, str)) and isinstance(b, type(a)) and a == b):
        return a
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
        return (list if isinstance(a, list) else tuple)(map(_pair, a, b))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {key: _pair(a[key], b[key]) for key in a}
    return _Pair(as_tensors(a), as_tensors(b))


def _placeholder(like: Tensor) -> Tensor:
    with without_capture_mode() as enter:
        traced = enter(like)
        zeros, parameters = torch.zeros(traced.shape, dtype=traced.dtype), _values.params_of(traced)
    return zeros if parameters is None else _values.tag(zeros, parameters)
