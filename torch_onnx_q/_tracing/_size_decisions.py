"""Notices where the user's Python reads a dynamic size, of which a trace keeps only the example's answer."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_q._graph._sizes import fixed_axis
from torch_onnx_q._graph._source_lines import is_users
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._tracing._trace import Trace, decided, is_traced

SIZE_BRANCH = "A branch depends on the size of a dynamic axis. The file holds the side that the example takes."
SIZE_AS_NUMBER = (
    "The model computes with the size of a dynamic axis, through int(), float() or math, and the file holds the "
    "example's result. Use tensor operators, torch.sym_int or torch.sym_float."
)
ONLY_0_OR_1 = "A branch asks whether a dynamic axis has size 0 or 1. The file holds the side for larger sizes."
Reading = Callable[[SymNode, types.FrameType], bool | None]
_READERS = ("__bool__", "__int__", "__index__", "__float__")


@contextlib.contextmanager
def watched(trace: Trace, inputs: Sequence[Any], on_read: Reading) -> Iterator[None]:
    """Listens on this trace's own ShapeEnv, through which every such read passes. `on_read` may answer one."""
    environment: Any = next((tensor.fake_mode.shape_env for tensor in inputs if is_traced(tensor)), None) or ShapeEnv()
    evaluate = environment.evaluate_sym_node

    def listen(node: SymNode, *args: object, **kwargs: object) -> object:
        if (frame := _reading_frame()) is not None:
            if (answer := on_read(node, frame)) is not None:
                return answer
            _report(trace, node, frame)
        return evaluate(node, *args, **kwargs)

    environment.evaluate_sym_node = listen
    try:
        yield
    finally:
        del environment.evaluate_sym_node


def _reading_frame() -> types.FrameType | None:
    """The user's frame, if it is what turns a symbol into a Python value. Kernels do that all the time."""
    frame: Any = inspect.currentframe()
    for _ in range(8):
        frame, callee = frame.f_back, frame.f_code.co_name
        if frame is None or is_users(frame.f_code.co_filename):
            return frame if callee in _READERS else None
    return None


def _report(trace: Trace, node: SymNode, frame: types.FrameType) -> None:
    if node.hint is None or node.expr.is_number or (node.pytype is bool and decided(torch.SymBool(node)) is not None):
        return
    if frame.f_lineno in _argument_checks("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))):
        return
    if node.pytype is not bool:
        if not node.expr.is_Symbol:  # That fixes the axis, which is reported as such.
            trace.warn_of_size(SIZE_AS_NUMBER, [node])
        elif node.hint == 1:  # PyTorch overlooks it at this size.
            raise fixed_axis(trace.axes.label([node.expr]))
    elif _only_tells_0_and_1_apart(node.expr):
        tell_of_size_1(trace, ONLY_0_OR_1, node)
    else:
        trace.warn_of_size(SIZE_BRANCH, [node])


def tell_of_size_1(trace: Trace, message: str, node: SymNode) -> None:
    """It matters more to a user whose own example has that size."""
    if trace.axes.example_has_size_1(node.expr) or (node.pytype is int and node.hint == 1):
        trace.warn_of_size(f"{message} Check it at size 1 with verify=True.", [node])
    else:
        trace.findings.note(message, trace.position.module)


def _only_tells_0_and_1_apart(condition: sympy.Basic) -> bool:
    """Libraries ask this to pick a shortcut, so that a warning would come with nearly every transformer."""
    sides = getattr(condition, "args", ())
    return condition.is_Relational and any(side in (0, 1) for side in sides) and not any(map(_is_compound, sides))


def _is_compound(side: sympy.Expr) -> bool:
    return not side.is_polynomial() or (side.is_Add and any(term.is_negative for term in side.args))


@functools.lru_cache(maxsize=16)
def _argument_checks(source: str) -> set[int]:
    """The lines of each `assert`, and of each `if` with a side that raises. The other side of those is no result."""
    lines: set[int] = set()
    with tolerated("a source file cannot be parsed for its argument checks", SyntaxError):
        for statement in ast.walk(ast.parse(source)):
            if isinstance(statement, ast.Assert) or (isinstance(statement, ast.If) and _has_raising_side(statement)):
                lines.update(range(statement.lineno, (statement.test.end_lineno or 0) + 1))
    return lines


def _has_raising_side(statement: ast.If) -> bool:
    return any(side and isinstance(side[-1], ast.Raise) for side in (statement.body, statement.orelse))
