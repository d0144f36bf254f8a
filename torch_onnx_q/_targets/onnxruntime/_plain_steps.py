"""This pass lets the usual call of a decoder, one token of one text, skip the nodes that deal with padding.

Each costs about two microseconds, and a hybrid has seventy.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Slice
from torch_onnx_q._graph._fx_nodes import (
    SYMBOLS,
    ancestry,
    aten,
    call_on_values,
    calls,
    dtype_of,
    index_of,
    same_sizes,
    shape_of,
    size_with,
    source_of,
    symbol_of,
)
from torch_onnx_q._graph._program import Program
from torch_onnx_q._targets.onnxruntime._probing import Inputs

_TOKENS, _MASK, _ORDER, _ENDS, _TOTAL = range(5)  # The results of `move_padding_last`.
_ONE = torch.ones(1, dtype=torch.int32)


def shorten_plain_steps(context: Context) -> None:
    """Branch on the call: f(new mask)  ->  If(one token and no padding, the constant f([[1]]), f(new mask))"""
    program = context.program
    if context.spec is None or (move := next(program.nodes(_ops.move_padding_last), None)) is None:
        return
    inputs, results = Inputs.of(program, context.spec), {index_of(item): item for item in move.users}
    known = _values_in_a_plain_step(program, inputs, move, results)
    needed = [node for node in known if any(user not in known for user in node.users)]
    needed += [results[index] for index in (_TOKENS, _ENDS, _TOTAL) if index in results]
    early = {step for node in needed for step in ancestry(node)}
    readers = {node: [user for user in node.users if user not in early] for node in needed}
    anchor = _after_moving_first(program, early)
    add, mask, ids = functools.partial(program.call, anchor), inputs.mask, source_of(move)
    count = add(aten.sym_numel.default, ids)
    is_plain = add(aten.eq.Scalar, add(aten.min.default, mask), count)  # The least of a mask is 0 or 1.
    total = program.cast(anchor, add(aten.sum.default, mask), torch.int32)
    given = {_TOKENS: ids, _ENDS: add(aten.sub.Tensor, total, program.constant(_ONE, "one")), _TOTAL: total}
    plain = [program.constant(known[node], "plain_step") if node in known else given[index_of(node)] for node in needed]
    either = program.insert(anchor, _ops.branch, (is_plain, plain, needed, [0] * len(needed)), {})
    either.meta["val"] = [node.meta["val"] for node in needed]
    for number, node in enumerate(needed):
        result = add(operator.getitem, either, number)
        for reader in readers[node]:
            reader.replace_input_with(node, result)


def _values_in_a_plain_step(
    program: Program, inputs: Inputs, move: fx.Node, results: dict[int, fx.Node]
) -> dict[fx.Node, Tensor]:
    """Compute the tensors that follow from the new tokens' mask, and from nothing but the batch and the length."""
    new_sizes = shape_of(inputs.tokens)[:2]
    batches = (shape_of(node)[0] for node in program.inputs() if node is not inputs.positions)
    symbols = dict.fromkeys(filter(None, map(symbol_of, (*new_sizes, *batches))), 1)
    masks = {results.get(_MASK), move.all_input_nodes[1]}
    values: dict[fx.Node, Any] = {}
    from_the_mask: list[fx.Node] = []
    for node in program.nodes():
        value, piece = node.meta.get("val"), Slice.match(node)
        if node is results.get(_ORDER):
            values[node] = torch.zeros(1, 1, dtype=torch.int64)
        elif piece is not None and piece.x in masks and same_sizes(shape_of(node), new_sizes):
            values[node] = torch.ones(1, 1, dtype=dtype_of(node))
        elif isinstance(value, SYMBOLS):
            if value.node.expr.free_symbols <= symbols.keys():
                values[node] = size_with(value, symbols)
            continue
        elif all(source in values for source in node.all_input_nodes) and not calls(node, _ops.stop_if):
            values[node] = call_on_values(node, values)
            if not any(source in from_the_mask for source in node.all_input_nodes):
                continue
        else:
            continue
        from_the_mask.append(node)
    return {node: values[node] for node in from_the_mask}


def _after_moving_first(program: Program, early: set[fx.Node]) -> fx.Node:
    """Move these nodes to the start of the graph, and return the first one after them."""
    anchor = next(node for node in program.nodes() if node not in early)
    for node in [node for node in program.nodes() if node in early]:
        anchor.prepend(node)
    return anchor
