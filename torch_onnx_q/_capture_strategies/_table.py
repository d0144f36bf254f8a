"""The one table of what capture supports. The rows are filed by the modules in `_operators`."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])


class When(enum.Enum):
    ALWAYS = "always"  # The handler gets the arguments of the operator's schema, in order.
    QUANTIZED = "on quantized tensors"  # This and the next: it gets the function, then the call's own arguments.
    SUBCLASS = "on torchao weights"


class Check(enum.Enum):
    """Which values of a call verification compares."""

    NOTHING = enum.auto()
    OUTPUTS = enum.auto()
    BOTH_ENDS = enum.auto()  # It quantizes float inputs, so it needs PyTorch's inputs exactly.
    CODES = enum.auto()  # Its handler marks the codes behind a float output.


@dataclasses.dataclass(frozen=True)
class Operator:
    name: str
    handler: Callable[..., Any]
    exported_as: str
    when: When
    check: Check
    folds: bool  # On constants, run PyTorch's own kernel and store the result.


OPERATORS: dict[tuple[str, When], Operator] = {}
REFUSED: dict[str, str] = {}  # By operator or overload: why.


def _full_names(names: str) -> list[str]:
    """'quantized::add mul' names two operators of one namespace."""
    namespace, result = "aten", []
    for name in names.split():
        namespace, _, name = name.rpartition("::") if "::" in name else (namespace, "", name)
        result.append(f"{namespace}::{name}")
    return result


def operator(
    names: str,
    exported_as: str,
    *,
    when: When = When.ALWAYS,
    check: Check = Check.OUTPUTS,
    folds: bool = False,
    **settings: Any,
) -> Callable[[Handler], Handler]:
    """File a handler under these operators. `settings` are passed to it by keyword."""

    def register(handler: Handler) -> Handler:
        for name in _full_names(names):
            row = Operator(name, functools.partial(handler, **settings), exported_as, when, check, folds)
            OPERATORS[name, when] = row
        return handler

    return register


on_quantized = functools.partial(operator, when=When.QUANTIZED)
unchecked = functools.partial(operator, check=Check.NOTHING)
unchecked_on_quantized = functools.partial(on_quantized, check=Check.NOTHING)

DROPS_AT_RANDOM = "It is in training mode, where it drops values at random. Call model.eval()."
WRITES_TO_OUT = "It writes to an `out` tensor. Use the overload that returns its result."


def refuse(names: str, reason: str) -> None:
    REFUSED.update(dict.fromkeys(_full_names(names), reason))
