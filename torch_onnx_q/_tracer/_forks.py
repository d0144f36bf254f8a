"""This module traces both sides of a branch on a size, by calling the module that holds it once for each."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode

from torch_onnx_q import _upstream
from torch_onnx_q._calls._position import Position
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS, same_sizes, tensors_in
from torch_onnx_q._graph._guards import Cause, Guard
from torch_onnx_q._graph._input_sizes import InputSizes
from torch_onnx_q._recording._joining import join
from torch_onnx_q._recording._size_decisions import condition_of
from torch_onnx_q._recording._values import scalar_tensor

_MOST_SIDES = 8  # Of one call of one module.

Answers = Mapping[sympy.Basic, bool]


class _Result:
    """A `_Result` holds what a module has returned, and knows whether that has been written to since."""

    def __init__(self, value: object) -> None:
        self.value, self._versions = value, self._versions_of(value)

    @property
    def is_unchanged(self) -> bool:
        return self._versions == self._versions_of(self.value)

    @staticmethod
    def _versions_of(value: object) -> list[tuple[int, int]]:
        with torch.DisableTorchFunction():
            return [(id(tensor), _upstream.version_of(tensor)) for tensor in tensors_in(value)]


@dataclasses.dataclass(frozen=True)
class _Branch:
    test: SymNode
    earlier_answers: Answers
    earlier_results: Sequence[_Result]  # Of the submodules that ran before it. Both sides share them.


@dataclasses.dataclass
class _Side:
    """A `_Side` is one run through a module's `forward`."""

    answers: dict[sympy.Basic, bool]
    shared: collections.deque[_Result]
    branches: list[_Branch] = dataclasses.field(default_factory=list)
    results: list[_Result] = dataclasses.field(default_factory=list)
    contexts: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class Forks:
    """`Forks` replaces each guard that `is_chosen` by both sides. Python's own side effects are not undone."""

    def __init__(self, position: Position, sizes: InputSizes, is_chosen: Callable[[Guard], bool]) -> None:
        self._position, self._sizes, self._is_chosen = position, sizes, is_chosen
        self._sides: list[_Side] = []

    def is_wanted(self, test: SymNode) -> bool:
        if not test.expr.free_symbols or not self._sizes.knows(test.expr):
            return False
        return self._is_chosen(Guard(self._sizes.in_places(condition_of(test)), Cause.BRANCH))

    def answer(self, test: SymNode) -> bool | None:
        """Take the side that this run is for, or else the example's. The other is traced when the module returns."""
        if not self.is_wanted(test):
            return None
        for side in self._sides:
            if test.expr in side.answers:
                return side.answers[test.expr]
        side = self._sides[-1]
        side.branches.append(_Branch(test, dict(side.answers), list(side.results)))
        side.answers |= _answered(test, bool(test.hint))
        side.contexts.enter_context(self._position.in_control_flow())
        return bool(test.hint)

    def call(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        caller = self._sides[-1] if self._sides else None
        if caller is not None and caller.shared:
            result = caller.shared.popleft()
        else:
            runs = iter(range(_MOST_SIDES))
            inputs = _Result((args, kwargs))

            def run() -> object:
                number = next(runs, None)
                if number is None or (number and not inputs.is_unchanged):
                    raise Unsupported("The module has too many branches on sizes, or writes to its input.")
                return forward(*args, **kwargs)

            result = _Result(self._all_sides(run, {}, ()))
        if caller is not None:
            caller.results.append(result)
        return result.value

    def _all_sides(self, run: Callable[[], object], answers: Answers, shared: Sequence[_Result]) -> object:
        can_share = all(result.is_unchanged for result in shared)
        side = _Side(dict(answers), collections.deque(shared if can_share else ()))
        self._sides.append(side)
        with side.contexts:
            side.contexts.callback(self._sides.pop)
            if answers:
                side.contexts.enter_context(self._position.in_control_flow())
            outputs = run()
        for branch in reversed(side.branches):
            flipped = {**branch.earlier_answers, **_answered(branch.test, not branch.test.hint)}
            others = self._all_sides(run, flipped, branch.earlier_results)
            outputs = _joined(branch, *((outputs, others) if branch.test.hint else (others, outputs)))
        return outputs


def _answered(test: SymNode, answer: bool) -> dict[sympy.Basic, bool]:
    return {test.expr: answer, sympy.Not(test.expr): not answer}


def _joined(branch: _Branch, if_true: object, if_false: object) -> object:
    test = branch.test
    condition = torch.SymBool(test)
    if isinstance(test.expr, sympy.Eq):  # The result has the first side's sizes, so that must be the general one.
        condition, if_true, if_false = torch.sym_not(condition), if_false, if_true
    (first, structure), (second, other) = map(_upstream.pytree.tree_flatten, (if_true, if_false))
    if structure != other:
        raise Unsupported("The two sides of a branch return values of different kinds.")
    differing = [n for n, (a, b) in enumerate(zip(first, second)) if not _is_the_same(a, b)]
    pairs = [(first[n], second[n]) for n in differing]
    equations = [test.expr, *(each for each, holds in branch.earlier_answers.items() if holds and each.is_Equality)]
    for n, value in zip(differing, join(scalar_tensor(condition), pairs, functools.partial(_axes_equal_by, equations))):
        first[n] = value
    return _upstream.pytree.tree_unflatten(first, structure)


def _is_the_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, (int, float, str, *SYMBOLS)) and type(a) is type(b) and same_sizes([a], [b]))


def _axes_equal_by(tests: Sequence[sympy.Basic], a: Tensor, b: Tensor) -> int:
    """Return a bit for each axis whose sizes are two that a test compares, as in `if h != w: resize(w)`."""
    differences = [test.lhs - test.rhs for test in tests if isinstance(test, (sympy.Eq, sympy.Ne))]
    sizes = ([size.node.expr if isinstance(size, torch.SymInt) else size for size in x.shape] for x in (a, b))
    return sum(1 << axis for axis, (m, n) in enumerate(zip(*sizes)) if m - n in differences or n - m in differences)
