"""These functions compute small operators on literals, as shapes and scalars need.

onnxscript's `fold_constants` would also fold small quantized weights into floats.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import settings_of
from torch_onnx_q._text._log import log_fallback

LITERAL = "literal"  # In `value.meta`: a shape or a number that was a Constant node, and no tensor of the model.
SMALL = 1024  # Elements. Shapes and scalars are folded, and weights never.


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    """Divide as ONNX does. Integers truncate, and never pass through a float: a slice can end at 2**63 - 1."""
    return a / b if a.dtype.kind not in "iu" else np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> Any:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


_FOLDERS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Not": np.logical_not,
    "Equal": np.equal,
    "Where": np.where,
    "Div": _divide,
    "Cast": lambda x, to, **rounding: x.astype(ir.DataType(to).numpy()),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Reshape": _reshape,
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype) if np.prod(shape) <= SMALL else None,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.flat)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.flat)),
}


def is_literal(value: ir.Value | None) -> bool:
    return value is not None and LITERAL in value.meta


def folded(node: ir.Node) -> Any:
    settings = settings_of(node)
    if node.op_type == "Shape" and (shape := node.inputs[0].shape) is not None:  # type: ignore[union-attr]
        sizes = list(shape)[settings.get("start", 0) : settings.get("end")]
        return np.array(sizes, np.int64) if all(isinstance(size, int) for size in sizes) else None
    if node.op_type not in _FOLDERS or not all(map(is_literal, node.inputs)):
        return None
    arrays = [value.const_value.numpy() for value in node.inputs]  # type: ignore[union-attr]
    if any(array.size > SMALL for array in arrays):
        return None
    try:
        with np.errstate(all="ignore"):
            return _FOLDERS[node.op_type](*arrays, **settings)
    except (ValueError, IndexError):  # It may be in a branch that never runs.
        log_fallback(f"{node.op_type} on literals cannot be folded")
        return None
