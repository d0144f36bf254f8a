"""These helpers join the values of the two sides of a branch, which are tensors and numbers."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import SYMBOLS
from torch_onnx_q._recording import _values
from torch_onnx_q._recording._trace import without_capture_mode


def is_carriable(value: object) -> bool:
    return isinstance(value, (Tensor, int, float, *SYMBOLS))


def to_tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else _values.scalar_tensor(value)


def as_kind_of(example: object, tensor: Tensor) -> object:
    return tensor if isinstance(example, Tensor) else tensor.item()


def differing_axes(a: Tensor, b: Tensor) -> int:
    if a.dim() != b.dim() or a.dtype != b.dtype:
        raise Unsupported("A value's rank or type depends on a data-dependent branch or loop.")
    return sum(1 << axis for axis, (m, n) in enumerate(zip(a.shape, b.shape)) if not statically_known_true(m == n))


def join(
    condition: Tensor,
    pairs: Sequence[tuple[object, object]],
    equal_axes: Callable[[Tensor, Tensor], int] = lambda a, b: 0,
) -> list[object]:
    """Return the first or the second of each pair. `equal_axes` has a bit for each axis whose two sizes are equal."""
    if not all(is_carriable(value) for pair in pairs for value in pair):
        raise Unsupported("The two sides of a data-dependent branch give values of different kinds or lengths.")
    if not pairs:
        return []
    with without_capture_mode() as enter:
        if_true, if_false = ([enter(to_tensor(value)) for value in side] for side in zip(*pairs))
        free = [differing_axes(a, b) & ~equal_axes(a, b) for a, b in zip(if_true, if_false)]
        joined = _ops.branch(condition, if_true, if_false, free)
        for result, a, b in zip(joined, if_true, if_false):
            _join_params(condition, result, _values.params_of(a), _values.params_of(b))
    return [as_kind_of(first, result) for (first, _), result in zip(pairs, joined)]


def _join_params(condition: Tensor, result: Tensor, a: _values.Params | None, b: _values.Params | None) -> None:
    if (a is None) != (b is None):
        raise Unsupported("One side of a data-dependent branch gives a quantized tensor, and the other a float one.")
    if a is None or b is None:
        return
    if not (a.is_static and b.is_static and (a.scale, a.zero_point) == (b.scale, b.zero_point)):
        scales = (_values.as_tensor(p.scale, torch.float32) for p in (a, b))
        zero_points = (_values.as_tensor(p.zero_point, torch.int64) for p in (a, b))
        a = a.derived(scale=torch.where(condition, *scales), zero_point=torch.where(condition, *zero_points))
    _values.tag(result, a.derived())
