"""This module unrolls TorchScript's loops if their length is fixed, and records them if not."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._calls._position import MAX_UNROLLED, too_long
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._joining import as_kind_of, differing_axes, is_carriable, to_tensor
from torch_onnx_q._recording._trace import current, decided, without_capture_mode
from torch_onnx_q._recording._values import scalar_tensor
from torch_onnx_q._tensor_tools._nesting import leaves, map_leaves
from torch_onnx_q._torchscript._control_flow import (
    Runner,
    growing_lists,
    rebound,
    written_from_outside,
)
from torch_onnx_q._torchscript._scalars import as_tensors

_ENDLESS = 2**62  # A `while` loop is a `for` loop with at least this many trips.


@dataclasses.dataclass(frozen=True)
class Collected:
    """In a list, a `Collected` stands for one item for each iteration of a recorded loop."""

    stacked: Tensor


def whole(items: Sequence[Any]) -> Sequence[Any]:
    if any(isinstance(item, Collected) for item in items):
        raise Unsupported("A list filled in a run-time loop can only be stacked or concatenated.")
    return items


def use_collected(kind: str, inputs: list[Any]) -> Any:
    if kind == "aten::append":
        inputs[0].append(inputs[1])
        return inputs[0]
    if kind == "aten::len":
        return sum(item.stacked.shape[0] if isinstance(item, Collected) else 1 for item in inputs[0])
    if kind not in ("aten::stack", "aten::cat"):
        whole(list(leaves(inputs)))
    parts = [item.stacked if isinstance(item, Collected) else item.unsqueeze(0) for item in inputs[0]]
    if kind == "aten::stack":
        return torch.cat(parts).movedim(0, inputs[1])
    axis = inputs[1] % (parts[0].dim() - 1)
    return torch.cat([part.movedim(0, axis).flatten(axis, axis + 1) for part in parts], axis)


def run_loop(runner: Runner, node: torch.Node, trips: int, condition: object, carried: list[Any]) -> list[Any]:
    (body,), done = node.blocks(), 0
    never_breaks = next(body.outputs()).node().kind() == "prim::Constant"
    if isinstance(trips, int) and MAX_UNROLLED < trips < _ENDLESS and never_breaks:
        raise too_long()
    while isinstance(trips, int) and decided(condition) and done < trips:
        runner.unrolled += 1
        if runner.unrolled > MAX_UNROLLED:
            raise too_long()
        condition, *carried = runner.run_block(body, [done, *carried])
        done += 1
    if decided(condition) is False or decided(done >= trips):
        return carried
    return _record_loop(runner, body, done, trips, condition, carried)


def _record_loop(
    runner: Runner, body: torch.Block, done: int, trips: int, condition: object, carried: list[Any]
) -> list[Any]:
    written = written_from_outside(runner, [body])
    state = map_leaves(as_tensors, [carried, written])
    if not all(map(is_carriable, leaves(state))):
        raise Unsupported("A run-time loop carries something other than tensors and numbers.")
    with without_capture_mode() as enter:
        initial = [enter(to_tensor(value)) for value in leaves(state)]
    free = [0] * len(initial)
    while True:  # Trace again, with more axes free, until the shapes that come out are the ones that went in.
        key = next(current().loop_keys)
        with without_capture_mode():
            index, *entered = _ops.loop_enter(key, initial, free)
        step = index.item()
        _upstream.assume(step >= 0)
        if not isinstance(trips, int):
            _upstream.assume(step + done < trips)
        variables, copies = _rebuild(state, entered, initial)
        with (
            rebound(runner, written, copies),
            growing_lists(runner, body, may_grow=True) as grown,
            runner.attributes.tentatively() as assigned,
            runner.position.in_control_flow(),
        ):
            again, *results = runner.run_block(body, [step + done, *variables])
        if assigned:
            raise Unsupported(f"A run-time loop sets '{min(assigned)}'. Use a variable, and set it after the loop.")
        with without_capture_mode() as enter:
            following = [enter(to_tensor(as_tensors(value))) for value in leaves([results, copies])]
            if len(following) != len(initial):
                raise Unsupported("A run-time loop changes the length of a list that it carries.")
            changed = [bits | differing_axes(a, b) for bits, a, b in zip(free, entered, following)]
        if changed == free:
            break
        free = changed
    if any(_qparams_key(a) != _qparams_key(b) for a, b in zip(initial, following)):
        raise Unsupported("A run-time loop changes the scale of a quantized tensor that it carries. Dequantize it.")
    items = [item for _, item in grown]
    if any(free_unbacked_symbols(item.shape) & free_unbacked_symbols(step) for item in items):
        current().warn(
            "A loop collects tensors whose shape may differ between iterations, such as a short last chunk. "
            "The file fails on such an input. Pad the input to whole chunks."
        )
    length = trips - done if decided(condition) and decided(again) else None
    with without_capture_mode():
        remaining, starts, goes_on = map(scalar_tensor, (trips - done, condition, again))
        finals = _ops.loop_exit(key, remaining, starts, goes_on, initial, following, items, free, length)
    for (container, item), stacked in zip(grown, finals[len(initial) :]):
        container.append(Collected(_values.tag_like(stacked, item)))
    outputs, last = _rebuild(state, finals, initial)
    for tensor, value in zip(written, last):
        tensor.copy_(value)
    return outputs


def _qparams_key(tensor: Tensor) -> Any:
    parameters = _values.params_of(tensor)
    return parameters and ((parameters.scale, parameters.zero_point) if parameters.is_static else id(parameters.scale))


def _rebuild(state: object, tensors: Sequence[Tensor], initial: Sequence[Tensor]) -> Any:
    remaining = map(_values.tag_like, tensors, initial)
    return map_leaves(lambda example: as_kind_of(example, next(remaining)), state)
