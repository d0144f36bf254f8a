"""Markers of control flow and of checks pass through as nodes of our own domain, for an IR pass to replace."""

import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import MARKER_DOMAIN, Builder
from torch_onnx_q._torchlib._registry import translates


def _marker(op: Builder, name: str, inputs: list[ir.Value], outputs: int, **attributes: int) -> list[ir.Value]:
    results = getattr(op, name)(*inputs, domain=MARKER_DOMAIN, outputs=outputs, **attributes)
    return [results] if outputs == 1 else list(results)


@translates(_ops.branch)
def branch(
    op: Builder, condition: ir.Value, if_true: list[ir.Value], if_false: list[ir.Value], free: list[int]
) -> list[ir.Value]:
    return _marker(op, "Branch", [condition, *if_true, *if_false], len(if_true))


@translates(_ops.stop_if)
def stop_if(op: Builder, x: ir.Value, is_violated: ir.Value, message: str) -> ir.Value:
    return op.StopIf(x, is_violated, message=message, domain=MARKER_DOMAIN)


@translates(_ops.loop_enter)
def loop_enter(op: Builder, key: int, initial: list[ir.Value], free: list[int]) -> list[ir.Value]:
    return _marker(op, "LoopEnter", initial, len(initial) + 1, key=key)


@translates(_ops.loop_exit)
def loop_exit(
    op: Builder,
    key: int,
    trips: ir.Value,
    start: ir.Value,
    again: ir.Value,
    initial: list[ir.Value],
    carried: list[ir.Value],
    collected: list[ir.Value],
    free: list[int],
    length: object,
) -> list[ir.Value]:
    inputs = [trips, start, *initial, again, *carried, *collected]
    return _marker(op, "LoopExit", inputs, len(carried) + len(collected), key=key, carried=len(carried))
