"""Ordinary calls that would not mean the same once traced. A rule returns NotImplemented to leave one alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._execution._calls import Function, bind
from torch_onnx_q._execution._nesting import leaves
from torch_onnx_q._graph._fx_nodes import same_sizes, storage_of
from torch_onnx_q._graph._sizes import FixedSize, stays_one
from torch_onnx_q._text._log import log_fallback
from torch_onnx_q._tracing import _open_windows, _sequences
from torch_onnx_q._tracing._size_decisions import tell_of_size_1
from torch_onnx_q._tracing._size_trials import call_at_any_size
from torch_onnx_q._tracing._trace import current, decided, is_traced


def _view(x: Tensor, *shape: int, **named: Sequence[int]) -> Any:
    """Quantized kernels return channels-last tensors, so views that PyTorch can take may be copies here."""
    arguments: tuple[Any, ...] = (*shape, *named.values())
    if isinstance(arguments[0], torch.dtype):
        return NotImplemented
    result = _reshape(x, *arguments)
    return Tensor.reshape(x, *arguments) if result is NotImplemented else result


def _reshape(input: Tensor, *shape: int | Sequence[int], **named: Sequence[int]) -> Any:
    """Beside a size that is known only at run time, and so may be 0, a -1 has no one meaning. This spells it out."""
    sizes = list(leaves((shape, named)))
    if not any(isinstance(size, torch.SymInt) and size.node.hint is None for size in sizes):
        return NotImplemented
    pairs = zip(sizes, Tensor.reshape(input, sizes).shape)
    return Tensor.reshape(input, [own if isinstance(own, int) else size for size, own in pairs])


def _size(x: Tensor, dim: int | None = None) -> Any:
    return NotImplemented if (longest := _sequences.longest_length(x, dim)) is None else longest


def _data(x: Tensor, *assigned: Tensor) -> Any:
    """Reading it would leave the graph, and assigning to it would go unseen."""
    if assigned and is_traced(x):
        if is_traced(assigned[0]) and _is_same_view(assigned[0], x):
            return None  # The last step of `x.data += 1`.
        raise Unsupported("It assigns to `.data`, which cannot be traced. Use the new tensor itself, or copy_().")
    return NotImplemented if assigned else x.detach()


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    layout_of_a, layout_of_b = ([x.storage_offset(), *x.shape, *x.stride()] for x in (a, b))
    return storage_of(a) == storage_of(b) and a.dtype == b.dtype and same_sizes(layout_of_a, layout_of_b)


def _dropout(input: Tensor, p: float = 0.5, train: bool = True, **flags: bool) -> Any:
    """An idle one returns its very input, which a later write reaches. The trace would copy it."""
    return NotImplemented if p and flags.get("training", train) else input


def _batch_norm(func: Function, args: Sequence[object], kwargs: dict[str, object]) -> None:
    bound = bind(getattr(func, "overloadpacket", func), args, kwargs) if "training" not in kwargs else None
    named = kwargs if bound is None else dict(zip((a.name for a in bound.overload._schema.arguments), bound.arguments))
    running_mean = args[1] if bound is None and len(args) > 1 else named.get("running_mean")
    if named.get("training") and running_mean is not None:
        current().warn("A batch norm is in training mode. The file uses its running statistics, as in eval mode.")


def _squeeze(input: Tensor, dim: object = None, *more: int, **named: object) -> object:
    axes = leaves([dim, more]) if dim is not None else range(input.dim())
    for size in (input.shape[axis] for axis in axes if isinstance(axis, int) and input.dim()):
        if isinstance(size, int) or size.node.hint is None or decided(size == 1) is not None:
            continue
        if stays_one(size):
            _upstream.assume(size == 1)
        else:
            message = "A dynamic axis is squeezed. At size 1 PyTorch drops that axis, and the file keeps it."
            tell_of_size_1(current(), message, size.node)
    return NotImplemented


def _tensor_split(input: Tensor, sections: object = None, dim: int = 0, **named: object) -> Any:
    """PyTorch's own would keep the example's remainder."""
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
    "aten::squeeze_": _squeeze,
    "aten::tensor_split": _tensor_split,
    **{f"aten::{name}": _dropout for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")},
    **_open_windows.RULES,
}
_BATCH_NORMS = ("aten::batch_norm", "aten::native_batch_norm", "aten::_native_batch_norm_legit")
_SPLITS = ("aten::split", "aten::chunk")


def call(name: str, func: Function, /, *args: object, **kwargs: object) -> Any:
    if name in _BATCH_NORMS:
        _batch_norm(func, args, kwargs)
    result = _RULES[name](*args, **kwargs) if args and name in _RULES else NotImplemented
    if result is not NotImplemented:
        return result
    return (_split if name in _SPLITS else call_at_any_size)(name, func, args, kwargs)


def _split(name: str, func: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The pieces are right wherever there are as many, which is often all sizes that a model gets."""
    try:
        return call_at_any_size(name, func, args, kwargs)
    except FixedSize:
        log_fallback("a split keeps the example's number of pieces")
        sizes = next(value for value in leaves((args, kwargs)) if isinstance(value, Tensor)).shape
        axis = args[2] if len(args) > 2 else kwargs.get("dim", 0)
        message = "A dynamic axis is split into a number of pieces that depends on its size."
        current().warn_of_size(f"{message} The file holds as many pieces as the example has.", [sizes[cast(int, axis)]])
        return func(*args, **kwargs)
