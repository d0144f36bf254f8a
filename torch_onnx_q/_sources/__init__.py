"""A source holds all that is known of one library, in one module that is loaded when a model first needs it."""

from torch_onnx_q._recording._table import Operator, When
from torch_onnx_q._sources import _subclasses
from torch_onnx_q._sources._registry import (
    general_branch,
    general_side,
    is_activation,
    is_called_by_a_toolkit,
    is_quantizing,
    load,
    names,
    of_model,
    of_operator,
    of_quantized_values,
    python_modules,
)


def find_row(name: str, has_quantized: bool, has_subclass: bool) -> Operator | None:
    if has_subclass:
        return _subclasses.TABLE.rows.get((name, When.SUBCLASS))
    for source in of_operator(name):
        if (name, When.ALWAYS) in source.table.rows:
            return source.table.rows[name, When.ALWAYS]
    return of_quantized_values().table.rows.get((name, When.QUANTIZED)) if has_quantized else None


def refusal_of(overload: str) -> str | None:
    """Return why this overload of an operator that has a row cannot be exported, or None if it can."""
    tables = (source.table for source in of_operator(overload.partition(".")[0]))
    return next((table.refused[overload] for table in tables if overload in table.refused), None)
