"""A guard is a condition on the sizes of the inputs, under which a trace is the model."""

import dataclasses
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping

import sympy

from torch_onnx_q._text._log import tolerated

Place = tuple[int, int]  # An input's position among the tensors, and an axis.
Sizes = Mapping[Place, int]

_LARGEST_TRIAL = 4096
_LARGE_SIZES = (720_720, 720_721, 720_722, 2**20, 2**20 + 1, 2**20 - 1)  # With the remainders that models ask for.


class Cause(enum.Enum):
    """A `Cause` says why a trace has a guard, and what the user can do about it."""

    BRANCH = "a branch depends on that", "To take all sizes, use torch.sym_min, torch.sym_max or slicing."
    NUMBER = (
        "the model turns that size into a plain number",
        "To take all sizes, use tensor operators, torch.sym_int or torch.sym_float.",
    )
    TEXT = "the result may depend on that size as text", "To take all sizes, compare the size itself."
    LAYOUT = "the model asks whether a tensor is contiguous", "To take all sizes, call contiguous() without asking."
    COPY = (
        "a write shows whether contiguous() or the like copies",
        "To take all sizes, clone() before the write.",
    )
    SQUEEZE = "squeeze() drops an axis of size 1", "To take all sizes, name the axes that it should drop."
    CALL = "an operator keeps what it chose for the example", "To take all sizes, write that step another way."

    def __init__(self, reason: str, advice: str) -> None:
        self.reason, self.advice = reason, advice


def size_at(place: Place) -> sympy.Symbol:
    return sympy.Symbol("size_{}_{}".format(*place), integer=True, nonnegative=True)


def place_of(size: sympy.Symbol) -> Place:
    _, position, axis = size.name.split("_")
    return int(position), int(axis)


@dataclasses.dataclass(frozen=True)
class Guard:
    condition: sympy.Basic  # Its symbols come from `size_at`.
    cause: Cause = dataclasses.field(compare=False)
    module: str = dataclasses.field(default="", compare=False)
    line: str = dataclasses.field(default="", compare=False)  # Of the user's code.
    is_implied: bool = dataclasses.field(default=False, compare=False)  # By a declared range or by an earlier call.
    suspects: tuple[int, ...] = dataclasses.field(default=(), compare=False)  # Sizes whose text the model may look for.

    @property
    def places(self) -> list[Place]:
        return sorted(map(place_of, self.condition.free_symbols))

    def holds(self, sizes: Sizes) -> bool:
        with tolerated("a guard has no value at these sizes", ZeroDivisionError, AssertionError, TypeError):
            return bool(self.condition.xreplace({size_at(place): sympy.Integer(sizes[place]) for place in self.places}))
        return False

    def describe(self, name_of_input: Callable[[int], str]) -> str:
        """Return the condition as a user would write it, such as `x.shape[0] > 3`."""
        text = _in_words(self.condition).replace("ToFloat", "float")
        return re.sub(r"size_(\d+)_(\d+)", lambda size: f"{name_of_input(int(size[1]))}.shape[{size[2]}]", text)

    @functools.cached_property
    def only_rules_out_0_and_1(self) -> bool:
        """Tell whether it says that a size is neither, or not one of them. Libraries ask that to take a shortcut."""
        sizes = [side for side in self.condition.args if not side.is_number] if self.condition.is_Relational else []
        if len(sizes) != 1 or not all(self.holds(dict.fromkeys(self.places, size)) for size in _LARGE_SIZES):
            return False
        numbers = (side for side in self.condition.args if side.is_number)
        return next(numbers) in (0, 1, 2) and all(self.condition.xreplace({sizes[0]: n}) for n in (2, 3))

    @property
    def only_rules_out_0(self) -> bool:
        return self.only_rules_out_0_and_1 and self.holds(dict.fromkeys(self.places, 1))

    @property
    def may_hide_a_test(self) -> bool:
        """Tell whether it is a test for size 1 in the user's own code, whose other side may test another size."""
        is_own = bool(self.line) and "-packages" not in self.line
        return is_own and self.cause is Cause.BRANCH and self.only_rules_out_0_and_1 and not self.only_rules_out_0

    def violations(self, example: Sizes) -> Iterator[Sizes]:
        """Yield changes to the example's sizes that break it, the nearest first."""
        places = self.places
        groups = [[place] for place in places] + [places] * (len(places) > 1)
        by_group = ([dict.fromkeys(group, size) for size in self._sizes_near(example[group[0]])] for group in groups)
        broken = ([change for change in changes if not self.holds({**example, **change})] for changes in by_group)
        changes = [change for each in itertools.zip_longest(*broken) for change in each if change is not None]
        changes += [{place: 0} for place in places if self.only_rules_out_0_and_1]
        if self.only_rules_out_0_and_1 and len(places) > 1:  # A sum is 1 only where its other terms are 0.
            changes += [{**dict.fromkeys(places, 0), place: 1} for place in places]
        return (change for change in changes if not self.holds({**example, **change}))

    def _sizes_near(self, size: int) -> list[int]:
        limits = [abs(int(number)) for number in self.condition.atoms(sympy.Number)]
        centres = [size, size // 2, 2 * size, 4 * size, *limits, *(2**power for power in range(12))]
        sizes = {centre + step for centre in centres for step in (-1, 0, 1)}
        return sorted((n for n in sizes if 0 < n < _LARGEST_TRIAL), key=lambda n: (abs(n - size), n))


def _in_words(condition: sympy.Basic) -> str:
    if isinstance(condition, sympy.And):
        return " and ".join(map(_in_words, condition.args))
    if condition.is_Relational:
        return f" {condition.rel_op} ".join(sympy.sstr(side, full_prec=False) for side in condition.args)
    return str(condition)
