"""What branches and loops share when they cannot be decided during capture.

Both sides of a branch, and a loop's body, are traced straight into the one flat graph, between markers.
An IR pass later moves them into ONNX subgraphs. Every other stage is thus spared from knowing about nesting.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies._script._scalars import scalar_tensor
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._fx_nodes import SYMBOLS

_LIST_GROWTH = ("aten::append", "aten::add_")


class Runner(Protocol):
    values: dict[Any, Any]
    unrolled: int

    def run_block(self, block: Any, inputs: Sequence[Any] = ()) -> list[Any]: ...


def known(condition: Any) -> bool | None:
    """The condition's value, if it is the same for all inputs."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    return (
        True if statically_known_true(condition) else False if statically_known_true(torch.sym_not(condition)) else None
    )


def is_carriable(value: Any) -> bool:
    return isinstance(value, (Tensor, int, float, *SYMBOLS))


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else scalar_tensor(value)


def like(example: Any, tensor: Tensor) -> Any:
    return tensor if isinstance(example, Tensor) else tensor.item()


def differing_axes(a: Tensor, b: Tensor) -> int:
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


def written_from_outside(runner: Runner, blocks: Sequence[Any]) -> list[Tensor]:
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
def rebound(runner: Runner, old: Sequence[Tensor], new: Sequence[Tensor]) -> Iterator[None]:
    replacement = dict(zip(map(id, old), new))
    before = {key: value for key, value in runner.values.items() if id(value) in replacement}
    runner.values.update({key: replacement[id(value)] for key, value in before.items()})
    yield
    runner.values.update(before)


@contextlib.contextmanager
def growing_lists(runner: Runner, body: Any) -> Iterator[list[tuple[list[Any], Tensor]]]:
    """Take back the one tensor that a loop's body appended to each outer list. Refuse any other change."""
    local = set() if body is None else {v for node in _all_nodes(body) for v in node.outputs()}
    outer: dict[Any, Any] = {
        key: value for key, value in runner.values.items() if isinstance(value, (list, dict)) and key not in local
    }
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
        grown.append((container, container.pop()))
