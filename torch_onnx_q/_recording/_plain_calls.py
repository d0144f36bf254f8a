"""These rules record ordinary calls that would not mean the same once traced. NotImplemented leaves one alone."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._calls._operators import Function
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import same_sizes, storage_of
from torch_onnx_q._graph._guards import Cause
from torch_onnx_q._graph._sizes import is_computed_as_one, stays_one
from torch_onnx_q._recording import _dynamic_windows, _sequences
from torch_onnx_q._recording._size_trials import call_at_any_size
from torch_onnx_q._recording._trace import current, is_traced
from torch_onnx_q._repairs._resizing import interpolate
from torch_onnx_q._repairs._signals import istft
from torch_onnx_q._tensor_tools._nesting import leaves


def _view(x: Tensor, *shape: int, **named: Sequence[int]) -> Any:
    """Record a view as a reshape: quantized kernels give channels-last tensors, so it may be a copy here."""
    arguments: tuple[Any, ...] = (*shape, *named.values())
    if isinstance(arguments[0], torch.dtype):
        return NotImplemented
    result = _reshape(x, *arguments)
    return Tensor.reshape(x, *arguments) if result is NotImplemented else result


def _reshape(input: Tensor, *shape: int | Sequence[int], **named: Sequence[int]) -> Any:
    """Spell out a -1, which has no one meaning beside a size that is known only at run time and so may be 0."""
    sizes = list(leaves((shape, named)))
    if not any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes):
        return NotImplemented
    pairs = zip(sizes, Tensor.reshape(input, sizes).shape)
    return Tensor.reshape(input, [own if isinstance(own, int) else size for size, own in pairs])


def _size(x: Tensor, dim: int | None = None) -> Any:
    return NotImplemented if (longest := _sequences.longest_length(x, dim)) is None else longest


def _data(x: Tensor, *assigned: Tensor) -> Any:
    """Read `.data` by detach(), to stay in the graph. Refuse an assignment, which would go unseen."""
    if assigned and is_traced(x):
        if is_traced(assigned[0]) and _is_same_view(assigned[0], x):
            return None  # The last step of `x.data += 1`.
        raise Unsupported("It assigns to `.data`, which cannot be traced. Use the new tensor itself, or copy_().")
    return NotImplemented if assigned else x.detach()


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    layout_of_a, layout_of_b = ([x.storage_offset(), *x.shape, *x.stride()] for x in (a, b))
    return storage_of(a) == storage_of(b) and a.dtype == b.dtype and same_sizes(layout_of_a, layout_of_b)


def _dropout(input: Tensor, p: float = 0.5, train: bool = True, **flags: bool) -> Any:
    """Return the very input of a no-op dropout, so that a later write reaches it. The trace would copy it."""
    return NotImplemented if p and flags.get("training", train) else input


def _squeeze(input: Tensor, dim: object = None, *more: int, **named: object) -> object:
    """Squeeze to one rank for all sizes, as a file needs. PyTorch drops a dynamic axis only where its size is 1."""
    given = leaves([dim, more]) if dim is not None else range(input.dim())
    axes = sorted({axis % input.dim() for axis in given if isinstance(axis, int) and input.dim()}, reverse=True)
    guarded = [axis for axis in axes if _is_guarded(input.shape[axis])]
    is_plain = dim is None and not any(is_computed_as_one(input.shape[axis]) for axis in guarded)
    if not guarded or (is_plain and current().squeezes_at_run_time):
        return NotImplemented
    result = input.view_as(input)
    for axis in axes:
        if axis not in guarded:
            result = result.squeeze(axis)
        elif is_computed_as_one(input.shape[axis]):
            result = result.select(axis, 0)
    return result


def _is_guarded(size: int | torch.SymInt) -> bool:
    """Note a guard for a size that is 1 for some inputs only."""
    if isinstance(size, int) or size.node.hint is None:
        return False
    if stays_one(size):
        _upstream.assume(size == 1)
        return False
    relation = sympy.Eq if is_computed_as_one(size) else sympy.Ne
    current().size_decisions.note(relation(size.node.expr, 1), Cause.SQUEEZE)
    return True


def _squeeze_in_place(input: Tensor, *args: int, **named: object) -> object:
    if _squeeze(input, *args, **named) is not NotImplemented:
        raise Unsupported("It may drop a dynamic axis in place. Use squeeze(), or name only static axes.")
    return NotImplemented


def _tensor_split(input: Tensor, sections: object = None, dim: int = 0, **named: object) -> Any:
    """Split a dynamic axis into sections. PyTorch's own would keep the example's remainder."""
    size = input.shape[dim]
    if not isinstance(sections, int) or isinstance(size, int):
        return NotImplemented
    bounds = [piece * (size // sections) + torch.sym_min(piece, size % sections) for piece in range(sections + 1)]
    return tuple(torch.ops.aten.slice(input, dim, start, end) for start, end in itertools.pairwise(bounds))


_RULES: dict[str, Callable[..., Any]] = {
    "aten::view": _view,
    "aten::reshape": _reshape,
    "aten::size": _size,
    "aten::data": _data,
    "aten::squeeze": _squeeze,
    "aten::squeeze_": _squeeze_in_place,
    "aten::interpolate": interpolate,
    "aten::istft": istft,
    "aten::tensor_split": _tensor_split,
    **{f"aten::{name}": _dropout for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")},
    **_dynamic_windows.RULES,
}


def call(name: str, func: Function, /, *args: object, **kwargs: object) -> Any:
    result = _RULES[name](*args, **kwargs) if args and name in _RULES else NotImplemented
    return call_at_any_size(name, func, args, kwargs) if result is NotImplemented else result
