"""TorchScript's branches and loops: decided during capture where they can be, and recorded where they cannot.

Both sides of a branch, and a loop's body, are traced straight into the one flat graph, between markers.
An IR pass later moves them into ONNX subgraphs. Every other stage is thus spared from knowing about nesting.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._capture_strategies import _values
from torch_onnx_q._capture_strategies._calls import leaves, map_leaves
from torch_onnx_q._capture_strategies._position import MAX_UNROLLED, too_long
from torch_onnx_q._capture_strategies._script._scalars import SYMBOLS, UNINITIALIZED, as_tensors, scalar_tensor
from torch_onnx_q._capture_strategies._trace import current, without_capture_mode
from torch_onnx_q._errors import Unsupported

_ENDLESS = 2**62  # A `while` loop is a `for` loop with at least this many trips.
_LIST_GROWTH = ("aten::append", "aten::add_")


class Runner(Protocol):
    values: dict[Any, Any]
    unrolled: int

    def run_block(self, block: Any, inputs: Sequence[Any] = ()) -> list[Any]: ...


@dataclasses.dataclass(frozen=True)
class Collected:
    """In a list: one item for each iteration of a recorded loop."""

    stacked: Tensor


def whole(items: Sequence[Any]) -> Sequence[Any]:
    if any(isinstance(item, Collected) for item in items):
        raise Unsupported("A list filled in a run-time loop can only be stacked or concatenated.")
    return items


def use_collected(kind: str, inputs: list[Any]) -> Any:
    if kind == "aten::append":
        inputs[0].append(inputs[1])
        return inputs[0]
    if kind not in ("aten::stack", "aten::cat"):
        whole(list(leaves(inputs)))
    parts = [item.stacked if isinstance(item, Collected) else item.unsqueeze(0) for item in inputs[0]]
    if kind == "aten::stack":
        return torch.cat(parts).movedim(0, inputs[1])
    axis = inputs[1] % (parts[0].dim() - 1)
    return torch.cat([part.movedim(0, axis).flatten(axis, axis + 1) for part in parts], axis)


def _known(condition: Any) -> bool | None:
    """The condition's value, if it is the same for all inputs."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    return (
        True if statically_known_true(condition) else False if statically_known_true(torch.sym_not(condition)) else None
    )


def _raises(block: Any) -> bool:
    return any(
        node.kind() == "prim::RaiseException" or (node.kind() == "prim::If" and all(map(_raises, node.blocks())))
        for node in block.nodes()
    )


def run_if(runner: Runner, node: Any, condition: Any) -> list[Any]:
    blocks, decision = list(node.blocks()), _known(condition)
    if decision is None and any(map(_raises, blocks)):  # An argument check.
        decision = _raises(blocks[1]) if has_free_unbacked_symbols(condition) else bool(condition)
    elif decision is None and not has_free_unbacked_symbols(condition):
        decision = bool(condition)
        if node.outputsSize():
            current().warn(
                "A branch depends on the size of a dynamic axis. The file holds the side that the example takes."
            )
    if decision is not None:
        return runner.run_block(blocks[not decision])

    written, sides = _written_from_outside(runner, blocks), []
    for block in blocks:
        copies = [tensor.clone() for tensor in written]
        with _rebound(runner, written, copies), _growing_lists(runner, None):
            sides.append([runner.run_block(block), copies])
    outputs, finals = _merge(scalar_tensor(condition), sides[0], sides[1])
    for tensor, final in zip(written, finals):
        tensor.copy_(final)
    return outputs


def _merge(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    pairs = _pair(if_true, if_false)
    flat = [pair for pair in leaves([pairs]) if isinstance(pair, _Pair)]
    with without_capture_mode() as enter:
        sides = [[enter(_as_tensor(value)) for value in values] for values in zip(*((p.a, p.b) for p in flat))]
        if not flat:
            return pairs
        free = [_differing_axes(a, b) for a, b in zip(*sides)]
        merged = _ops.branch(condition, sides[0], sides[1], free)
        for result, a, b in zip(merged, *sides):
            _merge_params(condition, result, _values.params_of(a), _values.params_of(b))
    results = iter(merged)
    return map_leaves(lambda p: _like(p.a, next(results)) if isinstance(p, _Pair) else p, pairs)


@dataclasses.dataclass
class _Pair:
    a: Any
    b: Any


def _pair(a: Any, b: Any) -> Any:
    if a is UNINITIALIZED or b is UNINITIALIZED:
        kept = b if a is UNINITIALIZED else a
        # The placeholder keeps the other side's work inside that side.
        return map_leaves(
            lambda x: _Pair(*[x, _placeholder(x)][:: 1 if kept is a else -1]) if isinstance(x, Tensor) else x, kept
        )
    if a is b or (isinstance(a, (int, float, str)) and isinstance(b, type(a)) and a == b):
        return a
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)) and len(a) == len(b):
        return (list if isinstance(a, list) else tuple)(map(_pair, a, b))
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return {key: _pair(a[key], b[key]) for key in a}
    if not all(map(_is_carriable, (as_tensors(a), as_tensors(b)))):
        raise Unsupported("The two sides of a data-dependent branch give values of different kinds or lengths.")
    return _Pair(as_tensors(a), as_tensors(b))


def _placeholder(like: Tensor) -> Tensor:
    with without_capture_mode() as enter:
        traced = enter(like)
        zeros, parameters = torch.zeros(traced.shape, dtype=traced.dtype), _values.params_of(traced)
    return zeros if parameters is None else _values.tag(zeros, parameters)


def _merge_params(condition: Tensor, result: Tensor, a: _values.Params | None, b: _values.Params | None) -> None:
    if (a is None) != (b is None):
        raise Unsupported("One side of a data-dependent branch gives a quantized tensor, and the other a float one.")
    if a is None or b is None:
        return
    if not (a.is_static and b.is_static and (a.scale, a.zero_point) == (b.scale, b.zero_point)):
        scales = (_values.as_tensor(p.scale, torch.float32) for p in (a, b))
        zero_points = (_values.as_tensor(p.zero_point, torch.int64) for p in (a, b))
        a = a.but(scale=torch.where(condition, *scales), zero_point=torch.where(condition, *zero_points))
    _values.tag(result, a.but())


def _is_carriable(value: Any) -> bool:
    return isinstance(value, (Tensor, int, float, *SYMBOLS))


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else scalar_tensor(value)


def _like(example: Any, tensor: Tensor) -> Any:
    return tensor if isinstance(example, Tensor) else tensor.item()


def _differing_axes(a: Tensor, b: Tensor) -> int:
    if a.dim() != b.dim() or a.dtype != b.dtype:
        raise Unsupported("A value's rank or type depends on a data-dependent branch or loop.")
    return sum(1 << axis for axis, (m, n) in enumerate(zip(a.shape, b.shape)) if not statically_known_true(m == n))


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _aliases_first_input(node: Any) -> Any:
    if node.schema() == "(no schema)" or not node.inputsSize():
        return None
    return _upstream.parse_schema(node.schema()).arguments[0].alias_info


def _written_from_outside(runner: Runner, blocks: Sequence[Any]) -> list[Tensor]:
    """Tensors made before these blocks that they change in place, directly or through views."""
    nodes = [node for block in blocks for node in _all_nodes(block)]
    inside = {value for node in nodes for value in node.outputs()} | {v for block in blocks for v in block.inputs()}
    written: dict[int, Tensor] = {}
    for node in nodes:
        alias = _aliases_first_input(node)
        value = node.inputsAt(0) if alias is not None and alias.is_write else None
        while value in inside:
            value = value.node().inputsAt(0) if _aliases_first_input(value.node()) else None  # type: ignore[union-attr]
        if isinstance(tensor := runner.values.get(value), Tensor):
            written[id(tensor)] = tensor
    return list(written.values())


@contextlib.contextmanager
def _rebound(runner: Runner, old: Sequence[Tensor], new: Sequence[Tensor]) -> Iterator[None]:
    replacement = dict(zip(map(id, old), new))
    before = {key: value for key, value in runner.values.items() if id(value) in replacement}
    runner.values.update({key: replacement[id(value)] for key, value in before.items()})
    yield
    runner.values.update(before)


@contextlib.contextmanager
def _growing_lists(runner: Runner, body: Any) -> Iterator[list[tuple[list[Any], Tensor]]]:
    """Take back the one tensor that a loop's body appended to each outer list. Refuse any other change."""
    local = set() if body is None else {v for node in _all_nodes(body) for v in node.outputs()}
    outer = {key: value for key, value in runner.values.items() if isinstance(value, (list, dict)) and key not in local}
    before = {
        key: list(value.items() if isinstance(value, dict) else zip(itertools.count(), value))
        for key, value in outer.items()
    }
    grown: list[tuple[list[Any], Tensor]] = []
    yield grown
    for key, container in outer.items():
        now = list(container.items() if isinstance(container, dict) else enumerate(container))
        kept = len(now) >= len(before[key]) and all(a[1] is b[1] for a, b in zip(before[key], now))
        if kept and len(now) == len(before[key]):
            continue
        uses = [] if body is None else [node.kind() for node in _all_nodes(body) if key in list(node.inputs())]
        appended = (
            kept and len(now) == len(before[key]) + 1 and isinstance(container, list) and isinstance(now[-1][1], Tensor)
        )
        if body is None or not appended or any(use not in _LIST_GROWTH for use in uses):
            raise Unsupported(
                "A data-dependent branch or loop changes a list or dict. Only appending one tensor per iteration works."
            )
        grown.append((container, container.pop()))  # type: ignore[arg-type, call-arg]


def run_loop(runner: Runner, node: Any, trips: Any, condition: Any, carried: list[Any]) -> list[Any]:
    body, done = next(node.blocks()), 0
    if (
        isinstance(trips, int)
        and MAX_UNROLLED < trips < _ENDLESS
        and body.outputs().__next__().node().kind() == "prim::Constant"
    ):
        raise too_long()
    while isinstance(trips, int) and _known(condition) and done < trips:
        runner.unrolled += 1
        if runner.unrolled > MAX_UNROLLED:
            raise too_long()
        condition, *carried = runner.run_block(body, [done, *carried])
        done += 1
    if _known(condition) is False or _known(done >= trips):
        return carried
    return _record_loop(runner, body, done, trips, condition, carried)


def _record_loop(runner: Runner, body: Any, done: int, trips: Any, condition: Any, carried: list[Any]) -> list[Any]:
    written = _written_from_outside(runner, [body])
    state = map_leaves(as_tensors, [carried, written])
    if not all(map(_is_carriable, leaves(state))):
        raise Unsupported("A run-time loop carries something other than tensors and numbers.")
    with without_capture_mode() as enter:
        initial = [enter(_as_tensor(value)) for value in leaves(state)]
    free = [0] * len(initial)
    while True:  # Trace again, with more axes free, until the shapes that come out are the ones that went in.
        key = len(current().memo)
        current().memo["loop", key] = None
        with without_capture_mode():
            index, *entered = _ops.loop_enter(key, initial, free)
        step = index.item()
        _upstream.assume(step >= 0)
        if not isinstance(trips, int):
            _upstream.assume(step + done < trips)
        variables, copies = _rebuild(state, entered, initial)
        with _rebound(runner, written, copies), _growing_lists(runner, body) as grown:
            again, *results = runner.run_block(body, [step + done, *variables])
        with without_capture_mode() as enter:
            following = [enter(_as_tensor(as_tensors(value))) for value in leaves([results, copies])]
            if len(following) != len(initial):
                raise Unsupported("A run-time loop changes the length of a list that it carries.")
            changed = [bits | _differing_axes(a, b) for bits, a, b in zip(free, entered, following)]
        if changed == free:
            break
        free = changed
    if any(_grid(a) != _grid(b) for a, b in zip(initial, following)):
        raise Unsupported("A run-time loop changes the scale of a quantized tensor that it carries. Dequantize it.")
    items = [item for _, item in grown]
    length = trips - done if _known(condition) and _known(again) else None
    with without_capture_mode():
        bounds = [scalar_tensor(value) for value in (trips - done, condition, again)]
        finals = _ops.loop_exit(key, *bounds, initial, following, items, free, length)
    for (container, item), stacked in zip(grown, finals[len(initial) :]):
        container.append(Collected(_tagged_like(item, stacked)))
    outputs, last = _rebuild(state, finals, initial)
    for tensor, value in zip(written, last):
        tensor.copy_(value)
    return outputs


def _grid(tensor: Tensor) -> Any:
    parameters = _values.params_of(tensor)
    return parameters and ((parameters.scale, parameters.zero_point) if parameters.is_static else id(parameters.scale))


def _tagged_like(example: Tensor, tensor: Tensor) -> Tensor:
    parameters = _values.params_of(example)
    return tensor if parameters is None else _values.tag(tensor, parameters.but())


def _rebuild(state: Any, tensors: Sequence[Tensor], initial: Sequence[Tensor]) -> Any:
    remaining = map(_tagged_like, initial, tensors)
    return map_leaves(lambda example: _like(example, next(remaining)), state)
