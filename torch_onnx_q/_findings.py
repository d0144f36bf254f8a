"""What the stages learn about one export and want its user to know."""

from __future__ import annotations

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Gap:
    """One node that nothing could translate."""

    operator: str
    reason: str
    module: str
    source: str
    node: str
    # The call's arguments, with each tensor replaced by a `TensorSpec`.
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    schema: str = ""
    result: Any = None


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: str
    is_quantized: bool = dataclasses.field(default=False, repr=False)


@dataclasses.dataclass
class Findings:
    # Each maps a message to the modules that it concerns, so that it is told once.
    warnings: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    frozen: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # State that the file would not keep.
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict)  # Operator -> what stood in.
    gaps: list[Gap] = dataclasses.field(default_factory=list)
    options_used: set[str] = dataclasses.field(default_factory=set)  # Those that changed the file.
    coarsened_weights: set[str] = dataclasses.field(default_factory=set)  # Their codes are not all the model's.
    shares_cache: bool = False  # A past and its present may be one buffer, longer than needed.

    def warn(self, message: str, module: str = "") -> None:
        self.warnings.setdefault(message, []).append(module)

    def freeze(self, message: str, module: str) -> None:
        self.frozen.setdefault(message, []).append(module)

    def add(self, other: Findings) -> None:
        for own, more in ((self.warnings, other.warnings), (self.notes, other.notes), (self.frozen, other.frozen)):
            for message, modules in more.items():
                own.setdefault(message, []).extend(modules)
        self.fallbacks.update(other.fallbacks)
        self.shares_cache |= other.shares_cache

    def note(self, message: str, module: str = "") -> None:
        self.notes.setdefault(message, []).append(module)


def sentences(messages: dict[str, list[str]], most: int = 5) -> list[str]:
    result = []
    for message, modules in messages.items():
        names = [name for name in dict.fromkeys(modules) if name]
        more = f" and {len(names) - most} more" if len(names) > most else ""
        result.append(f"{message} In: {', '.join(names[:most])}{more}." if names else message)
    return result


def by_operator(gaps: list[Gap]) -> dict[str, list[Gap]]:
    groups: dict[str, list[Gap]] = {}
    for gap in gaps:
        groups.setdefault(gap.operator, []).append(gap)
    return groups
