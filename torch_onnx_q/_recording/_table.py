"""These rows say how capture records an operator. Each source files its own in a `Table`."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])


class When(enum.Enum):
    ALWAYS = "always"  # The handler gets the arguments of the operator's schema, in order.
    QUANTIZED = "on quantized tensors"  # This and the next: it gets the function, then the call's own arguments.
    SUBCLASS = "on tensor subclasses"


class Check(enum.Enum):
    """A `Check` says which values of a call verification compares."""

    NOTHING = enum.auto()
    OUTPUTS = enum.auto()
    INPUTS_AND_OUTPUTS = enum.auto()  # It quantizes float inputs, so it needs PyTorch's inputs exactly.
    CODES = enum.auto()  # Its handler marks the codes behind a float output.


class Trait(enum.Flag):
    """A `Trait` is what verification must know of an operator's kernel in PyTorch."""

    NONE = 0
    DYNAMIC = enum.auto()  # With `exact=False`, the file takes the runtime's own range for its input, or none.
    POOLS = enum.auto()  # A whole row of its results may lie on a tie.
    TRUNCATES = enum.auto()  # In some layouts it does not round.
    QUANTIZES = enum.auto()  # It only quantizes a float tensor, with one scale and zero point.


@dataclasses.dataclass(frozen=True)
class Operator:
    name: str
    handler: Callable[..., Any]
    exported_as: str
    when: When
    check: Check
    folds: bool  # On constants, run PyTorch's own kernel and store the result.
    traits: Trait
    in_place_flag: int | None  # The position of an argument that makes it write to its input.


DROPS_AT_RANDOM = "It is in training mode, where it drops values at random. Call model.eval()."
WRITES_TO_OUT = "It writes to an `out` tensor. Use the overload that returns its result."


class Table:
    def __init__(self) -> None:
        self.rows: dict[tuple[str, When], Operator] = {}
        self.refused: dict[str, str] = {}  # By operator or overload: why.

    def operator(
        self,
        names: str,
        exported_as: str,
        *,
        when: When = When.ALWAYS,
        check: Check = Check.OUTPUTS,
        folds: bool = False,
        traits: Trait = Trait.NONE,
        in_place_flag: int | None = None,
        **settings: object,
    ) -> Callable[[Handler], Handler]:
        """File a handler under these operators. `settings` are passed to it by keyword."""

        def register(handler: Handler) -> Handler:
            bound = functools.partial(handler, **settings)
            for name in full_names(names):
                self.rows[name, when] = Operator(name, bound, exported_as, when, check, folds, traits, in_place_flag)
            return handler

        return register

    def refuse(self, names: str, reason: str) -> None:
        self.refused.update(dict.fromkeys(full_names(names), reason))


def full_names(names: str) -> list[str]:
    """Give each name its namespace, which is aten at first: 'quantized::add mul' names two of one namespace."""
    namespace, result = "aten", []
    for name in names.split():
        if "::" in name:
            namespace, _, name = name.partition("::")
        result.append(f"{namespace}::{name}")
    return result
