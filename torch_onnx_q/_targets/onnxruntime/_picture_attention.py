"""In some models, the tokens of one picture all see each other. GroupQueryAttention has no such mask.

So a prompt with pictures takes plain attention, beside the operator that fills the cache.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import aten, dtype_of
from torch_onnx_q._graph._program import Program

Value = TypeVar("Value")  # A tensor in a probe, and a node in the pass.
LATER_PICTURE = "a picture must come in the first call, so run the whole chat again with an empty cache"


def visible_with_pictures(call: Callable[..., Value], marks: Value, window: int | None) -> Value:
    """Return the mask of a prompt. `marks` is `[batch, length]`, and `call(operator, *arguments)` makes each step."""

    def in_pairs(compare: object, x: Value) -> Value:
        return call(compare, call(aten.unsqueeze.default, x, 2), call(aten.unsqueeze.default, x, 1))

    runs = call(aten.cumsum.default, call(aten.logical_not.default, marks), 1)
    in_one_picture = call(
        aten.logical_and.default, in_pairs(aten.logical_and.default, marks), in_pairs(aten.eq.Tensor, runs)
    )
    ages = in_pairs(aten.sub.Tensor, call(aten.cumsum.default, call(aten.ones_like.default, runs), 1))
    visible = call(aten.logical_or.default, call(aten.ge.Scalar, ages, 0), in_one_picture)
    visible = call(aten.logical_and.default, visible, call(aten.lt.Scalar, ages, window)) if window else visible
    return call(aten.unsqueeze.default, visible, 1)


class PictureAttention:
    """This writes the plain attention of each layer, and what they all share."""

    def __init__(self, program: Program, anchor: fx.Node, rows: fx.Node, column: int, has_past: fx.Node) -> None:
        self._program, add = program, functools.partial(program.call, anchor)
        marks = add(aten.ne.Scalar, add(aten.select.int, rows, 2, column), 0)
        has_pictures = add(aten.any.default, marks)
        is_late = add(aten.logical_and.default, has_pictures, has_past)
        self._has_pictures = add(_ops.stop_if, has_pictures, is_late, LATER_PICTURE)
        self._visible = functools.cache(functools.partial(visible_with_pictures, add, marks))

    def instead_of(
        self, anchor: fx.Node, fused: fx.Node, operands: Sequence[fx.Node], scale: float, window: int | None
    ) -> fx.Node:
        """Return the result for a call with or without pictures, as `[batch, length, heads * width]`."""
        program, add = self._program, functools.partial(self._program.call, anchor)
        wide = (program.cast(anchor, operand, torch.float32) for operand in operands)
        heads = add(aten.transpose.int, add(_ops.attention, *wide, self._visible(window), False, scale), 1, 2)
        sizes = [program.size(anchor, heads, axis) for axis in (0, 1)]
        plain = program.cast(anchor, add(aten.reshape.default, heads, [*sizes, -1]), dtype_of(fused))
        return add(operator.getitem, add(_ops.branch, self._has_pictures, [plain], [fused], [0]), 0)
