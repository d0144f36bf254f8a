"""Control-flow markers pass through as nodes of our own domain, for an IR pass to replace."""

from __future__ import annotations

from typing import Any

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import MARKER_DOMAIN, Builder
from torch_onnx_q._torchlib._registry import translates


def _marker(op: Builder, name: str, inputs: list[Any], outputs: int, **attributes: int) -> list[Any]:
    results = getattr(op, name)(*inputs, domain=MARKER_DOMAIN, outputs=outputs, **attributes)
    return [results] if outputs == 1 else list(results)


@translates(_ops.branch)
def branch(op: Builder, condition: Any, if_true: list[Any], if_false: list[Any], free: list[int]) -> list[Any]:
    return _marker(op, "Branch", [condition, *if_true, *if_false], len(if_true))


@translates(_ops.loop_enter)
def loop_enter(op: Builder, key: int, initial: list[Any], free: list[int]) -> list[Any]:
    return _marker(op, "LoopEnter", initial, len(initial) + 1, key=key)


@translates(_ops.loop_exit)
def loop_exit(op: Builder, key: int, trips: Any, start: Any, again: Any, *rest: Any) -> list[Any]:
    initial, carried, collected = rest[:3]
    inputs = [trips, start, *initial, again, *carried, *collected]
    return _marker(op, "LoopExit", inputs, len(carried) + len(collected), key=key, carried=len(carried))
