"""This module reads the user's source, to tell the statements whose use of a size cannot change a result."""

import ast
import functools
import linecache
import re
import traceback
import types
from collections.abc import Iterator

from torch_onnx_q._graph._source_lines import is_users
from torch_onnx_q._text._log import tolerated

_EXITS = (ast.Return, ast.Break, ast.Continue, ast.Yield)
_TAKES_A_MESSAGE = re.compile(r"print|log|warn|debug|info|error|check|assert|write|record_function|range_push", re.I)


def checks_an_argument(frame: types.FrameType) -> bool:
    return frame.f_lineno in _argument_checks(_source_of(frame))


def writes_a_message(frame: types.FrameType) -> bool:
    """Tell whether the text that a frame makes goes into a message. A logger may make it for a frame further out."""
    for outer, line in traceback.walk_stack(frame):
        if not is_users(outer.f_code.co_filename):
            return False
        if line in _messages(_source_of(outer)):
            return True
    return False


def _source_of(frame: types.FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))


def _nodes(source: str) -> list[ast.AST]:
    with tolerated("a source file cannot be parsed", SyntaxError):
        return list(ast.walk(ast.parse(source)))
    return []


def _lines(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or 0) + 1)


@functools.lru_cache(maxsize=16)
def _argument_checks(source: str) -> set[int]:
    """Return the lines of each `assert`, and of each `if` with a side that raises. That side has no result."""
    nodes, lines = _nodes(source), set[int]()
    tried = (node for outer in nodes if isinstance(outer, ast.Try) and outer.handlers for node in outer.body)
    caught = {inner for node in tried for inner in ast.walk(node)}
    for statement in (node for node in nodes if node not in caught):
        if isinstance(statement, ast.Assert) or (isinstance(statement, ast.If) and _has_raising_side(statement)):
            lines.update(_lines(statement, statement.test))
    return lines


def _has_raising_side(statement: ast.If) -> bool:
    def always_raises(side: list[ast.stmt]) -> bool:
        exits = (node for each in side for node in ast.walk(each) if isinstance(node, _EXITS))
        return bool(side) and isinstance(side[-1], ast.Raise) and not any(exits)

    return always_raises(statement.body) or always_raises(statement.orelse)


@functools.lru_cache(maxsize=16)
def _messages(source: str) -> set[int]:
    """Return the lines that print, log or raise, and those that set a variable which only such lines read."""
    nodes = _nodes(source)
    lines = {line for node in nodes for message in _messages_of(node) for line in _lines(message, message)}
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        needed = {name.id for name in names if isinstance(name.ctx, ast.Load) and name.lineno not in lines}
        for node in (node for node in ast.walk(function) if isinstance(node, (ast.Assign, ast.AugAssign))):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if all(isinstance(target, ast.Name) and target.id not in needed for target in targets):
                lines.update(_lines(node, node))
    return lines


def _messages_of(node: ast.AST) -> Iterator[ast.stmt | ast.expr]:
    if isinstance(node, (ast.Raise, ast.Assert)):
        yield node
    elif isinstance(node, (ast.Expr, ast.withitem)):  # A call whose result is not used.
        call = node.value if isinstance(node, ast.Expr) else node.context_expr
        if isinstance(call, ast.Call) and _TAKES_A_MESSAGE.search(ast.unparse(call.func)):
            yield call
