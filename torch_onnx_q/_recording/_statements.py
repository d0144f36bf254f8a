"""This module reads the user's source, to tell whether its use of a size can change a result."""

import ast
import functools
import itertools
import linecache
import re
import traceback
import types
from typing import TypeGuard

from torch import nn

from torch_onnx_q._graph._source_lines import is_users
from torch_onnx_q._text._log import tolerated

_EXITS = (ast.Return, ast.Break, ast.Continue, ast.Yield)
_TAKES_A_MESSAGE = re.compile(r"(^|[._])(print|log|debug|info|warn|warning|warning_once|error|check|assert)$")
_COLLECTIONS = (dict, list, tuple, set, frozenset, nn.ModuleDict, nn.ParameterDict)
_LONGEST_KEY = 40  # A longer text is prose.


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
    """Return the lines that print, log or raise."""
    return {line for node in _nodes(source) if _is_a_message(node) for line in _lines(node, node)}


def _is_a_message(node: ast.AST) -> TypeGuard[ast.stmt]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(_TAKES_A_MESSAGE.search(ast.unparse(node.value.func)))
    return isinstance(node, (ast.Raise, ast.Assert))


def numbers_in_texts(frame: types.FrameType) -> tuple[int, ...]:
    """Return the numbers in the texts that running code has at hand, and one of each length.

    A traced size reads "s7" or the like. So a trace is wrong only at sizes whose text matches one of those.
    """
    values: list[object] = []
    for outer, _ in itertools.takewhile(lambda pair: is_users(pair[0].f_code.co_filename), traceback.walk_stack(frame)):
        named = (outer.f_globals.get(name) for name in outer.f_code.co_names)
        values += [*outer.f_code.co_consts, *outer.f_locals.values(), *named]
    for module in [value for value in values if isinstance(value, nn.Module)]:
        values += [*vars(module).values(), *module.children()]
    items = (item for value in values for item in (value if isinstance(value, _COLLECTIONS) else [value]))
    texts = (item for item in items if isinstance(item, str) and len(item) <= _LONGEST_KEY)
    return (1, 10, 100, *(int(number) for text in texts for number in re.findall(r"\d+", text)))
