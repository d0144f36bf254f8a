"""A vision tower reads the sizes of its pictures from an input's values. The example answers its tests on those."""

from collections.abc import Sequence
from typing import cast

import sympy
import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._recording._trace import Trace
from torch_onnx_q._recording._values import scalar_tensor

Source = tuple[fx.Node, int | None]  # A node that has a symbol as its value, or as the size of this axis.


class PictureSizes:
    """The sizes stay symbols, and each answer becomes a check in the file."""

    def __init__(self, trace: Trace, examples: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each pair is a traced input and its real value."""
        self._trace = trace
        self._examples = {trace.node_of(traced): example for traced, example in examples}
        self._values: dict[sympy.Symbol, int] = {}
        self._conditions: dict[sympy.Basic, None] = {}

    def answer(self, question: sympy.Basic) -> bool | int | None:
        """Return the example's answer to a test, or to a count of 1, such as that of frames. Others get None."""
        sources = self._sources()
        if not question.free_symbols <= sources.keys():
            return None
        for symbol in question.free_symbols - self._values.keys():
            node, axis = sources[symbol]
            self._values[symbol] = _size(self._trace.value_with(node, self._examples), axis)
        answer = question.subs(self._values)
        if isinstance(question, sympy.Expr):
            return 1 if answer == 1 and self.answer(sympy.Eq(question, 1)) else None
        self._conditions[question if answer else sympy.Not(question)] = None
        return bool(answer)

    def with_example_shape(self, x: Tensor, axis: int) -> Tensor:
        """Fix the length of a tensor that is about to become a list."""
        if isinstance(size := x.shape[axis], int) or size.node.hint is not None:
            return x
        example = cast(Tensor, self._trace.value_with(self._trace.node_of(x), self._examples))
        if example.shape[axis] > 1:  # One is the picture itself, and more would be parts of it.
            raise _refusal("loops over a number of parts that depends on a picture's size")
        count = (x == x).sum()  # A check on the size itself would soon be a constant.
        self._trace.violations.append(count.reshape(1) != example.shape.numel())
        return x.index_select(axis, torch.arange(example.shape[axis]))

    def add_checks(self) -> None:
        sizes = {symbol: _size(node.meta["val"], axis) for symbol, (node, axis) in self._sources().items()}
        for condition in self._conditions:
            holds = _upstream.interpret_sympy(_upstream.PythonArithmetic, sizes, condition)
            if isinstance(holds, sympy.Basic):
                raise _refusal("chooses a layout by a picture's proportions")
            self._trace.violations.append(~scalar_tensor(holds).reshape(1))

    def _sources(self) -> dict[sympy.Symbol, Source]:
        found: dict[sympy.Symbol, Source] = {}
        for node in self._trace.nodes():
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and (symbol := _upstream.original_symbol(size.node)).is_Symbol:
                    found.setdefault(symbol, (node, axis))
        return found


def _size(value: object, axis: int | None) -> int:
    return cast(int, value) if axis is None else cast(Tensor, value).shape[axis]


def _refusal(reason: str) -> ExportError:
    return ExportError(
        f"The vision tower {reason}. Export its language model alone, or one size of picture by export()."
    )
