"""The fusions share these helpers, which read patterns and say why one does not hold."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx

from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Arithmetic, Slice
from torch_onnx_q._graph._fx_nodes import aten, calls, module_path, rank_of, shape_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._text._log import log_fallback


class Mismatch(Exception):
    """A subgraph began like a pattern, and does not match it. The message says why."""


@contextlib.contextmanager
def noting_mismatch(context: Context, what: str, node: fx.Node) -> Iterator[None]:
    try:
        yield
    except Mismatch as reason:
        log_fallback(f"{what} is not fused")
        context.findings.note(f"Not fused: {what}, because {reason}.", module_path(node))


def operands_of(node: object, *targets: object) -> list[tuple[Any, Any]]:
    """Return the two operands of a call to one of `targets`, in both orders. Return nothing for another call."""
    call = Arithmetic.of(node) if calls(node, *targets) and not node.kwargs and len(node.args) == 2 else None
    return [] if call is None else [(call.left, call.right), (call.right, call.left)]


def joined_along(node: object, axis: int) -> list[fx.Node]:
    """Return the parts of a concatenation along that axis, or nothing for another call."""
    if not calls(node, aten.cat.default):
        return []
    given = named_arguments(node)
    return list(given["tensors"]) if (given["dim"] - axis) % rank_of(node) == 0 else []


def columns_of(node: fx.Node) -> tuple[fx.Node, range] | None:
    """Return `x` and the range, if `node` is `x[..., range]`."""
    piece = Slice.match(node)
    if piece is None or (piece.axis + 1) % rank_of(node):
        return None
    bounds: tuple[Any, ...] = (piece.start, piece.end, piece.step)
    width = shape_of(piece.x)[-1]
    if not all(bound is None or isinstance(bound, int) for bound in (*bounds, width)):
        return None
    return piece.x, range(width)[slice(*bounds)]


def results_of(program: Program, call: fx.Node) -> list[fx.Node]:
    anchor = call.next
    results = [program.call(anchor, operator.getitem, call, index) for index in range(len(call.meta["val"]))]
    for result in results:
        result.meta["nn_module_stack"] = call.meta.get("nn_module_stack")
    return results
