"""These tools find where a trace relied on the example's sizes, by trying it at sizes that break its guards."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._graph._fx_nodes import SYMBOLS, example_size, is_always_one, tensors_in
from torch_onnx_q._text._log import log_fallback, tolerated

AxisLabel = Callable[[int, int], str]  # From an input's position and an axis to words for the user.
Sizes = Mapping[sympy.Symbol, int]
_MOST_TRIALS = 12
_LARGEST_TRIAL = 4096
_ENDLESS = 2**62


class FixedSize(ExportError):
    """A file would be right only at some sizes of an axis that was declared dynamic."""


def fixed_axis(label: str) -> FixedSize:
    return FixedSize(
        f"The model fixes an axis that was declared dynamic: {label}. A loop over that axis, len() or int() of its "
        "size, or a size written into the model does that. Make the axis static, or script the loop."
    )


@functools.lru_cache(maxsize=1024)
def _equation(symbol: sympy.Symbol, other: sympy.Expr) -> sympy.Basic:
    """sympy tries to decide each one that it makes, and a decoder has four for each layer."""
    return sympy.Eq(symbol, other)


class Axes:
    """`Axes` holds the dynamic axes of one trace, and the conditions that it has put on them."""

    def __init__(self, inputs: Sequence[Tensor], label: AxisLabel, enlarged: Collection[tuple[int, int]] = ()) -> None:
        """Find the dynamic axes. `enlarged` lists those with size 1 in the user's example, and more in this trace."""
        self._inputs, self._label = inputs, label
        self._of_size_1: set[sympy.Symbol] = set()
        self._labels: dict[sympy.Symbol, str] = {}
        self._environment: ShapeEnv | None = None
        for position, tensor in enumerate(inputs):
            for axis, size in enumerate(tensor.shape if isinstance(tensor, Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    self._environment = size.node.shape_env
                    for symbol in size.node.expr.free_symbols:
                        self._labels.setdefault(symbol, label(position, axis))
                        if size.node.hint == 1 or (position, axis) in enlarged:
                            self._of_size_1.add(symbol)
        self._seen = set(self.conditions())
        self._last_state = self._state()
        # Sizes that a guard replaces by others: before the last `new_conditions` that found a change, and after it.
        self._replaced_before = self._replaced = self._replacements()

    def label(self, symbols: Iterable[sympy.Symbol]) -> str:
        wanted = set(symbols)
        return " and ".join(label for symbol, label in self._labels.items() if symbol in wanted) or "a dynamic axis"

    def refuse_if_fixed(self, places: Iterable[tuple[int, int]]) -> None:
        for position, axis in sorted(places):
            if fixed_size(self._inputs[position].shape[axis]) is not None:
                raise fixed_axis(self._label(position, axis))

    def refuse_false_conditions(self, conditions: Iterable[sympy.Basic], operator: str, module: str) -> None:
        """Refuse a condition that the example breaks: a trace takes sizes for equal even where one broadcasts."""
        for condition in conditions:
            if self._of_size_1 & condition.free_symbols and _breaks(condition, self._example()):
                raise FixedSize(
                    f"The example has size 1 on {self.label(condition.free_symbols & self._of_size_1)}, and this call "
                    "broadcasts it. Make that axis static, or give it its full size in the example.",
                    operator=operator,
                    module=module,
                )

    def equalities(self) -> list[sympy.Basic]:
        """Return the conditions that fix a size at a number, on an axis that the file leaves dynamic."""
        equations = (c for c in self.conditions() if pins_a_size(c) or (c.is_Equality and 1 in c.args))
        return [condition for condition in equations if any(map(self._is_dynamic, condition.free_symbols))]

    def _is_dynamic(self, symbol: sympy.Symbol) -> bool:
        environment = self._environment
        return environment is not None and not environment.bound_sympy(environment.replace(symbol)).is_singleton()

    def _example(self) -> Sizes:
        sizes = {} if self._environment is None else self._environment.backed_var_to_val
        return {symbol: int(size) for symbol, size in sizes.items() if size.is_Integer}

    def _state(self) -> object:
        """Return a key that changes whenever the conditions do, and is much cheaper to read."""
        if (environment := self._environment) is None:
            return None
        counts = len(environment.guards), environment.num_deferred_runtime_asserts, len(environment.replacements)
        return counts, [environment.var_to_range[symbol] for symbol in self._labels]

    def _replacements(self) -> dict[sympy.Symbol, sympy.Expr]:
        pairs = {} if self._environment is None else self._environment.replacements
        known = self._labels.keys() & self._example().keys()
        return {symbol: other for symbol, other in pairs.items() if other.free_symbols <= known}

    def _in_free_sizes(self, expression: sympy.Basic) -> sympy.Basic:
        while any(symbol in self._replaced_before for symbol in expression.free_symbols):
            expression = expression.xreplace(self._replaced_before)
        return expression

    def _sizes_with(self, changed: Sizes) -> Sizes:
        """Return the example's sizes, but for these and for those that earlier guards made depend on them."""
        sizes = {**self._example(), **changed}
        return sizes | {symbol: int(_at(self._in_free_sizes(symbol), sizes)) for symbol in self._replaced_before}

    def _least_size(self, symbol: sympy.Symbol) -> int:
        return 1 if symbol in self._of_size_1 else 2

    def _bounds(self, environment: ShapeEnv) -> list[sympy.Basic]:
        """Return the ranges as conditions. One that a range can express only narrows it, and is not listed."""
        bounds = []
        for symbol in self._labels:
            lower, upper = environment.var_to_range[symbol].lower, environment.var_to_range[symbol].upper
            if lower > self._least_size(symbol):
                bounds.append(sympy.Ge(symbol, lower))
            if upper < _ENDLESS:
                bounds.append(sympy.Le(symbol, upper))
        return bounds

    def conditions(self) -> list[sympy.Basic]:
        """Return the conditions on the sizes of inputs. Those on sizes computed from values cannot be tried."""
        if (environment := self._environment) is None:
            return []
        guards = [guard.expr for guard in environment.guards]
        asserted = [each.expr for each in itertools.chain(*environment.deferred_runtime_asserts.values())]
        equations = itertools.starmap(_equation, environment.replacements.items())
        found = [*guards, *asserted, *equations, *self._bounds(environment)]
        return [condition for condition in found if set() < condition.free_symbols <= self._labels.keys()]

    def new_conditions(self) -> list[sympy.Basic]:
        """Return the conditions added since the last call, without old ones that PyTorch restates in other symbols."""
        if self._last_state == (state := self._state()):
            return []
        new = [condition for condition in dict.fromkeys(self.conditions()) if condition not in self._seen]
        self._replaced_before, self._replaced = self._replaced, self._replacements()
        restated = dict.fromkeys(map(self._in_free_sizes, new))
        found = [condition for condition in restated if condition.free_symbols and condition not in self._seen]
        self._seen.update(new, found)
        self._last_state = state
        return found

    def trials(self, conditions: Sequence[sympy.Basic]) -> Iterator[Trial]:
        """Yield sizes near the example's that break a condition. Size 1 counts only where the user's example has it."""
        example = self._example() if conditions else {}
        bounds = [bound for bound in self._seen if _is_bound(bound) and bound not in conditions]

        def is_worth_trying(changed: Sizes, condition: sympy.Basic) -> bool:
            sizes = self._sizes_with(changed)
            moved = (symbol for symbol in example if symbol in changed or sizes[symbol] != example[symbol])
            is_possible = all(sizes[symbol] >= self._least_size(symbol) for symbol in moved)
            return is_possible and _breaks(condition, sizes) and not any(_breaks(bound, sizes) for bound in bounds)

        found: list[Sizes] = []
        for condition in sorted(conditions, key=lambda condition: not condition.is_Equality):
            symbols = sorted(filter(self._is_dynamic, condition.free_symbols), key=str)
            groups = [*([symbol] for symbol in symbols), *([symbols] if len(symbols) > 1 else [])]
            for group in groups:
                candidates = [{symbol: change(example[symbol]) for symbol in group} for change in _CHANGES]
                limits = [int(side) for side in condition.args if side.is_Integer and _is_bound(condition)]
                candidates += [dict.fromkeys(group, n + step) for n in limits if n < _LARGEST_TRIAL for step in (1, -1)]
                breaking = (changed for changed in candidates if is_worth_trying(changed, condition))
                found += [sizes for sizes in itertools.islice(breaking, 2) if sizes not in found]
        for changed in found[:_MOST_TRIALS]:
            yield Trial(self._sizes_with(changed), changed)

    def refusal(self, trial: Trial, operator: str, module: str) -> FixedSize:
        return FixedSize(
            f"It would keep what it chose for the example's size of {self.label(trial.changed)}, and so be wrong at "
            f"size {next(iter(trial.changed.values()))}. Make that axis static, or write this step another way.",
            operator=operator,
            module=module,
        )


_CHANGES: list[Callable[[int], int]] = [
    *(lambda size, step=step: size + step for step in (1, 2, 3, 5)),  # type: ignore[misc]
    lambda size: size + size // 2 + 1,
    lambda size: 2 * size,
    lambda size: size - 1,
    lambda size: size // 2,
    lambda size: 2,
    lambda size: 1,
]


def _is_bound(condition: sympy.Basic) -> bool:
    return isinstance(condition, (sympy.Ge, sympy.Le)) and condition.lhs.is_Symbol and condition.rhs.is_number


def _breaks(condition: sympy.Basic, sizes: Sizes) -> bool:
    # A size in it has become zero or negative.
    with tolerated("a condition has no value at a trial's sizes", ZeroDivisionError, AssertionError, TypeError):
        return not _at(condition, sizes)
    return False


def _at(expression: sympy.Basic, sizes: Sizes) -> sympy.Basic:
    known = (symbol for symbol in expression.free_symbols if symbol in sizes)
    return expression.xreplace({symbol: sympy.Integer(sizes[symbol]) for symbol in known})


def pins_a_size(condition: sympy.Basic) -> bool:
    """Tell whether a condition says that a size is a certain number."""
    is_equation = isinstance(condition, sympy.Eq) and any(side.is_number and side > 1 for side in condition.args)
    return is_equation and not any(
        isinstance(part, (sympy.Mod, _upstream.Mod, _upstream.PythonMod)) for part in condition.args
    )


@dataclasses.dataclass
class Trial:
    """A `Trial` gives real values for traced ones, at other sizes."""

    sizes: Sizes
    changed: Sizes
    _tensors: dict[object, Tensor] = dataclasses.field(default_factory=dict)

    def number(self, value: int | torch.SymInt | torch.SymFloat | torch.SymBool) -> int:
        if not isinstance(value, SYMBOLS):
            return value
        # `expr` has the example's number once it is fixed.
        return value.node.pytype(_at(_upstream.original_symbol(value.node), self.sizes))

    def tensor(self, fake: Tensor, key: object, device: str = "cpu") -> Tensor:
        """Return a sample for a fake tensor, the same for the same key."""
        if key not in self._tensors:
            shape = list(map(self.number, fake.shape))
            if device == "meta" or not (fake.is_floating_point() or fake.is_complex()):
                # Zero is a valid index.
                sample = torch.zeros(shape, dtype=fake.dtype, device=device)
            else:
                sample = torch.randn(shape, generator=torch.Generator().manual_seed(len(self._tensors))).to(fake.dtype)
            self._tensors[key] = sample
        return self._tensors[key].clone()

    def finds_fault(
        self, original: Callable[[], object], traced: object, recorded: Callable[[], object] | None = None
    ) -> bool:
        """Tell whether PyTorch takes these sizes, and differs from `traced` in shapes or from `recorded` in values."""
        try:
            expected = tensors_in(original())
            shapes = [list(map(self.number, tensor.shape)) for tensor in tensors_in(traced)]
        except Exception:  # The condition was a check of the arguments, or a size depends on values.
            log_fallback("PyTorch does not take a trial's sizes")
            return False
        if shapes != [list(tensor.shape) for tensor in expected]:
            return True
        example = ([example_size(size) for size in tensor.shape] for tensor in tensors_in(traced))
        # Some of PyTorch's own kernels go wrong where a result has shrunk to one column.
        has_shrunk = any(now[-1:] == [1] != before[-1:] for now, before in zip(shapes, example))
        if recorded is None or (has_shrunk and 1 not in self.changed.values()):
            return False
        try:
            torch.testing.assert_close(tensors_in(recorded()), expected, rtol=1e-2, atol=1e-2, equal_nan=True)
        except Exception:
            log_fallback("the recorded calls differ at a trial's sizes")
            return True
        return False


def is_computed_as_one(size: int | torch.SymInt) -> bool:
    """Tell whether a size is computed from dynamic sizes, and is 1 for the example."""
    return not isinstance(size, int) and size.node.hint == 1 and not _upstream.original_symbol(size.node).is_Symbol


def stays_one(size: int | torch.SymInt) -> bool:
    """Tell whether a size is 1 for the example and for any larger input, as the length of `x[1:2]` is."""
    if isinstance(size, int) or not is_computed_as_one(size):
        return is_always_one(size)
    expression, hints = _upstream.original_symbol(size.node), size.node.shape_env.backed_var_to_val
    example = {symbol: int(hints[symbol]) for symbol in expression.free_symbols}
    larger = ({**example, symbol: n + step} for symbol, n in example.items() for step in (1, n, _LARGEST_TRIAL))
    return all(_at(expression, sizes) == 1 for sizes in larger)


def fixed_size(size: int | torch.SymInt) -> int | None:
    """Return the one size that a trace has left for an axis. 0 beside 1 is no second size."""
    if isinstance(size, int):
        return size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return size.node.hint if bounds.is_singleton() or bounds.upper == 1 else None
