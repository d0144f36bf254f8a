"""These functions write Markdown and terminal text, in which users' text stays text."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_NEVER_REACHED = 100_000  # A width. The terminal wraps long rows, and a pipe keeps them whole.
_ENTITIES = {character: f"&#{ord(character)};" for character in "\\`*[]|#~$"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def printable(text: str) -> str:
    """Escape unprintable characters. Users' names may hold escape codes, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _one_line(value: object) -> str:
    return printable(" ".join(str(value).split()))


def text(value: object) -> str:
    escaped = "".join(_ENTITIES.get(character, character) for character in _one_line(value))
    # An underscore inside a word is no markup, and module names are full of them.
    return re.sub(r"(?<![^\W_])_|_(?![^\W_])", "&#95;", escaped)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {text(item)}" for item in items)


def code(content: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}text\n{printable(content.strip(chr(10)))}\n{fence}"


def folded(title: str, content: str) -> str:
    return f"<details>\n<summary>{title}</summary>\n\n{code(content)}\n\n</details>"


def plain_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a table for a terminal."""
    plain = Table(*header, box=None, header_style=None, padding=(0, 0, 0, 2))
    for row in rows:
        plain.add_row(*(Text(_one_line(cell)) for cell in row))
    Console(file=(page := io.StringIO()), width=_NEVER_REACHED, color_system=None).print(plain)
    return re.sub(r" +$", "", page.getvalue(), flags=re.MULTILINE).rstrip("\n")


def byte_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"
