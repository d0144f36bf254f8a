"""`Findings` hold what the stages learn about one export and want its user to know."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Findings:
    # Each maps a message to the modules that it concerns, so that it is told once.
    warnings: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    notes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    fallbacks: dict[str, str] = dataclasses.field(default_factory=dict)  # By operator: what stood in for it.

    def warn(self, message: str, module: str = "") -> None:
        self.warnings.setdefault(message, []).append(module)

    def note(self, message: str, module: str = "") -> None:
        self.notes.setdefault(message, []).append(module)

    def add(self, other: Findings) -> None:
        for own, more in ((self.warnings, other.warnings), (self.notes, other.notes)):
            for message, modules in more.items():
                own.setdefault(message, []).extend(modules)
        self.fallbacks.update(other.fallbacks)


def sentences(messages: dict[str, list[str]], most: int = 5) -> list[str]:
    result = []
    for message, modules in messages.items():
        names = [name for name in dict.fromkeys(modules) if name]
        result.append(f"{message} In: {listed(names, most)}." if names else message)
    return result


def listed(names: list[str], most: int) -> str:
    """Join the first names, and count the others."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
