"""This pass writes a mixture's experts once, in a loop over those that the tokens chose."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import aten, calls, is_float8, module_path, source_of
from torch_onnx_q._graph._mixtures import Expert, mixtures_in
from torch_onnx_q._graph._program import Program, same_tensor
from torch_onnx_q._text._log import log_fallback

Column = tuple[fx.Node, ...]  # What stands at one place in each expert.
Edit = tuple[fx.Node, int, Column]  # A call of the first expert, and which of its arguments differs between experts.
_DIFFERENT = "These experts differ in more than their stored tensors, as static scales do, so each has its own nodes."


class _Different(Exception):
    """The experts are not one function of different tensors."""


def loop_over_experts(context: Context) -> None:
    """Gather each chosen expert's tensors: f(x, w0) + f(x, w1) + ...  ->  for e in unique(choices): f(x, stack[e])"""
    program = context.program
    program.drop_unused()
    for key, experts in enumerate(mixtures_in(program), 1):
        try:
            edits = _differences(program, experts)
        except _Different:
            log_fallback("a mixture's experts are written one by one")
            context.findings.note(_DIFFERENT, module_path(experts[0].node))
            continue
        _loop(program, experts, edits, -key)  # The loops of a trace have the keys from 0 up.
        program.drop_unused()


def _arguments(node: fx.Node) -> list[object]:
    return _upstream.pytree.tree_leaves((node.args, dict(node.kwargs)))


def _differences(program: Program, experts: Sequence[Expert]) -> list[Edit]:
    """Walk all experts back in step, and return the places where they read different tensors."""
    edits: list[Edit] = []
    numbers = tuple(expert.number for expert in experts)
    pending, seen = [tuple(expert.result for expert in experts)], dict[fx.Node, Column]()
    while pending:
        column = pending.pop()
        first = column[0]
        if seen.setdefault(first, column) != column or any(node.target != first.target for node in column):
            raise _Different
        arguments = list(map(_arguments, column))
        if len(set(map(len, arguments))) > 1:
            raise _Different
        for place, values in enumerate(() if calls(first, _ops.expert_input) else zip(*arguments)):
            if all(value == values[0] for value in values):
                continue
            if not all(isinstance(value, fx.Node) for value in values):
                raise _Different
            if _is_stored(program, values) or _is_a_stack(values) or values == numbers:
                edits.append((first, place, values))
            elif seen.get(values[0]) != values:
                pending.append(values)
    if any(user not in seen and user is not experts[0].node for node in seen for user in node.users):
        raise _Different
    return edits


def _is_stored(program: Program, column: Column) -> bool:
    tensors = [tensor for node in column if (tensor := program.value(node)) is not None]
    return len(tensors) == len(column) and len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1


def _is_a_stack(column: Column) -> bool:
    """Tell whether each expert selects its own part of one tensor."""
    return all(
        calls(node, aten.select.int) and node.args == (source_of(column[0]), 0, number)
        for number, node in enumerate(column)
    )


def _loop(program: Program, experts: Sequence[Expert], edits: Sequence[Edit], key: int) -> None:
    """Make the first expert the body of the loop."""
    first, last = experts[0], experts[-1].node
    anchor, start = first.input, first.total
    add = functools.partial(program.call, anchor)
    chosen = add(_ops.chosen_experts, first.choices)
    entry = add(_ops.loop_enter, key, [start], [0])
    turn, so_far = (add(operator.getitem, entry, index) for index in (0, 1))
    numbers = add(aten.index_select.default, chosen, 0, add(aten.reshape.default, turn, [1]))
    number = add(aten.reshape.default, numbers, [])
    gathered = {tuple(expert.number for expert in experts): number}
    for node, place, column in edits:
        leaves, layout = _upstream.pytree.tree_flatten((node.args, dict(node.kwargs)))
        if column not in gathered:
            gathered[column] = _gathered(program, anchor, column, numbers)
        leaves[place] = gathered[column]
        node.args, node.kwargs = _upstream.pytree.tree_unflatten(leaves, layout)
    anchor.update_arg(2, number)
    first.update(total=so_far, number=number)

    add = functools.partial(program.call, last)
    trips = add(aten.scalar_tensor.default, program.size(last, chosen, 0), dtype=torch.int64)
    goes_on = add(aten.scalar_tensor.default, True, dtype=torch.bool)
    results = add(_ops.loop_exit, key, trips, goes_on, goes_on, [start], [first.node], [], [0], None)
    program.replace(last, add(operator.getitem, results, 0))


def _gathered(program: Program, anchor: fx.Node, column: Column, numbers: fx.Node) -> fx.Node:
    """Return the tensor of the expert whose number is the one in `numbers`."""
    add = functools.partial(program.call, anchor)
    if _is_a_stack(column):
        return add(aten.squeeze.dim, add(aten.index_select.default, source_of(column[0]), 0, numbers), 0)
    first, *others = tensors = list(map(program.tensor, column))
    if all(same_tensor(first, other) for other in others):
        return column[0]
    name = name_of_stack(program.name(column[0]), program.name(column[-1]))
    as_bytes = is_float8(first.dtype)  # Gather takes no float8.
    stack = program.constant(torch.stack([each.view(torch.uint8) if as_bytes else each for each in tensors]), name)
    own = add(aten.index_select.default, stack, 0, numbers)
    if as_bytes:
        levels = program.constant(torch.arange(256, dtype=torch.uint8).view(first.dtype).float(), "float8_levels")
        own = add(
            aten.gather.default, levels, 0, program.cast(anchor, add(aten.reshape.default, own, [-1]), torch.int32)
        )
    return add(aten.reshape.default, own, list(first.shape))


def name_of_stack(first: str, last: str) -> str:
    """Name a stack after its tensors, without their numbers."""
    return ".".join(part for part, other in zip(first.split("."), last.split(".")) if part == other) or first
