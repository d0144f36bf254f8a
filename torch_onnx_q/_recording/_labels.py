"""This module labels the values that verification compares with PyTorch's."""

import itertools
from collections.abc import Callable

from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._trace import current
from torch_onnx_q._tensor_tools._nesting import Values, map_leaves


def mark(values: Values, side: str, is_wanted: Callable[[Tensor], bool]) -> Values:
    """Return `values`, with the wanted ones labelled as inputs or outputs of the call that was counted last."""
    trace, count = current(), itertools.count()

    def mark_one(value: Tensor) -> object:
        if not is_wanted(value):
            return value
        label = trace.position.checkpoint(f"{side}{next(count)}").label()
        if trace.is_constant(value) or trace.is_sealed:
            return value
        marked, parameters = _ops.checkpoint(value, label), _values.params_of(value)
        return marked if parameters is None else _values.tag(marked, parameters)

    return map_leaves(mark_one, values)
