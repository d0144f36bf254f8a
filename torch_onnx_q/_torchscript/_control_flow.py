"""Branches and loops share these helpers when they cannot be decided during capture.

Both sides of a branch, and a loop's body, are traced straight into the one flat graph, between markers.
An IR pass later moves them into ONNX subgraphs. Every other stage is thus spared from knowing about nesting.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._position import Position
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._torchscript._attributes import Attributes

_LIST_GROWTH = ("aten::append", "aten::add_")


class Runner(Protocol):
    values: dict[torch.Value | None, Any]
    unrolled: int
    attributes: Attributes
    position: Position

    def run_block(self, block: torch.Block, inputs: Sequence[Any] = ()) -> list[Any]: ...


def all_nodes_of(block: torch.Block | torch.Graph) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from all_nodes_of(inner)
        if node.kind() == "prim::fork":
            yield from all_nodes_of(node.g("Subgraph"))


def _aliases_first_input(node: torch.Node) -> Any:
    if node.schema() == "(no schema)" or not node.inputsSize():
        return None
    return _upstream.parse_schema(node.schema()).arguments[0].alias_info


def written_from_outside(runner: Runner, blocks: Sequence[torch.Block]) -> list[Tensor]:
    """Return the tensors made before these blocks that they change in place, directly or through views."""
    nodes = [node for block in blocks for node in all_nodes_of(block)]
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


def writes_through_an_alias(branch: torch.Node) -> bool:
    """Tell whether a result is written to, and on one side is an outer tensor that is read again by its own name."""
    for result, *sides in zip(branch.outputs(), *(block.outputs() for block in branch.blocks())):
        aliases = (_aliases_first_input(use.user) for use in result.uses() if use.offset == 0)
        if isinstance(result.type(), torch.TensorType) and any(alias and alias.is_write for alias in aliases):
            inside = {node for block in branch.blocks() for node in (*all_nodes_of(block), block.returnNode())}
            users = (use.user for side in sides if side.node() not in inside for use in side.uses())
            if any(user not in inside and user.isAfter(branch) for user in users):
                return True
    return False


@contextlib.contextmanager
def rebound(runner: Runner, old: Sequence[Tensor], new: Sequence[Tensor]) -> Iterator[None]:
    replacement = dict(zip(map(id, old), new))
    before = {key: value for key, value in runner.values.items() if id(value) in replacement}
    runner.values.update({key: replacement[id(value)] for key, value in before.items()})
    yield
    runner.values.update(before)


def _containers(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the lists, dicts and the attributes of objects, at any depth."""
    seen, pending = set(), list(values)
    while pending:
        value = pending.pop()
        value = vars(value) if isinstance(value, types.SimpleNamespace) else value
        if isinstance(value, (list, tuple, dict)) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            yield value


def _contents(container: list[object] | tuple[object, ...] | dict[object, object]) -> list[tuple[Any, Any, int]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    with untraced():
        return [
            (key, x, _upstream.version_of(x) if isinstance(x, Tensor) and not x.is_inference() else 0)
            for key, x in items
        ]


@contextlib.contextmanager
def growing_lists(runner: Runner, block: torch.Block, may_grow: bool) -> Iterator[list[tuple[list[Any], Tensor]]]:
    """Take back the one tensor that a loop's body appended to each outer list. Refuse any other change."""
    nodes = list(all_nodes_of(block))
    read = {value for node in nodes for value in node.inputs()} - {value for node in nodes for value in node.outputs()}
    outer = [(key, runner.values[key]) for key in runner.values if key in read]
    before = [(container, _contents(container)) for container in _containers(value for _, value in outer)]
    grown: list[tuple[list[Any], Tensor]] = []
    yield grown
    for container, old in before:
        now = _contents(container)
        kept = len(now) >= len(old) and all(a[1] is b[1] and a[2] == b[2] for a, b in zip(old, now))
        if kept and len(now) == len(old):
            continue
        keys = {key for key, value in outer if value is container}
        uses = [node.kind() for node in nodes if keys & set(node.inputs())]
        appended = kept and len(now) == len(old) + 1 and isinstance(container, list) and isinstance(now[-1][1], Tensor)
        if not (may_grow and appended and uses and all(use in _LIST_GROWTH for use in uses)):
            raise Unsupported(
                "A data-dependent branch or loop changes a list, a dict or an object. "
                "Only appending one tensor to a list per iteration works."
            )
        grown.append((container, container.pop()))
