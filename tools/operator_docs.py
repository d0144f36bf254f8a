"""Writes docs/operators.md from the operator table."""

import pathlib

from torch_onnx_q import _sources
from torch_onnx_q._recording._table import When
from torch_onnx_q._repairs._table import REPAIRS
from torch_onnx_q._sources import _subclasses

SOURCES = [_sources.load(name) for name in _sources.names()]
_TABLES = [_subclasses.TABLE, *(source.table for source in SOURCES)]
OPERATORS = {key: row for table in _TABLES for key, row in table.rows.items()}
REFUSED = {name: reason for table in _TABLES for name, reason in table.refused.items()}
SUBCLASSES = [name for source in SOURCES for name in source.subclasses]

_INTRODUCTION = """\
# Operators

`python tools/operator_docs.py` writes this page from the sources' tables.
Float operators go to PyTorch's own translations, with the [repairs](#repairs) below, and anything else to the
[fallbacks](troubleshooting.md#fallbacks).
"QDQ" is the float operator between DequantizeLinear and QuantizeLinear, which runtimes fuse into an integer kernel.
A name covers all its overloads, except those that write to an `out` tensor and those listed as refused.
"""
_OF_REPAIRS = """\
## Repairs

PyTorch's translation gets some calls of these aten operators wrong. Such a call is computed from other operators, or
refused by name, and the report gives the fault. Other calls keep PyTorch's translation.
"""
_TITLES = {
    When.ALWAYS: "Quantized operators, and the float ones that we capture ourselves",
    When.QUANTIZED: "Operators on quantized tensors",
    When.SUBCLASS: "Operators on tensor subclasses",
}


def _table(heading: str, rows: list[tuple[str, str]]) -> str:
    groups: dict[str, dict[str, list[str]]] = {}
    for name, text in sorted(rows):
        namespace, _, short = name.partition("::")
        groups.setdefault(text, {}).setdefault(namespace, []).append(f"`{short}`")
    cells = ("<br>".join(f"{space}::{', '.join(names)}" for space, names in group.items()) for group in groups.values())
    lines = [f"| {cell} | {text} |" for cell, text in zip(cells, groups)]
    return "\n".join([f"| Operators, by namespace | {heading} |", "| --- | --- |", *lines]) + "\n"


def render() -> str:
    parts = [_INTRODUCTION]
    for when, title in _TITLES.items():
        rows = [(row.name, row.exported_as) for row in OPERATORS.values() if row.when is when]
        parts += [f"## {title}\n", _table("Exported as", rows)]
    parts.append(f"The tensor subclasses that are read directly: {', '.join(f'`{name}`' for name in SUBCLASSES)}.\n")
    parts += [_OF_REPAIRS, ", ".join(f"`{name.removeprefix('aten::')}`" for name in sorted(REPAIRS)) + ".\n"]
    return "\n".join([*parts, "## Refused\n", _table("Why", list(REFUSED.items()))])


if __name__ == "__main__":
    (pathlib.Path(__file__).parents[1] / "docs" / "operators.md").write_text(render(), encoding="utf-8")
