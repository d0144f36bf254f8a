"""Ordinary calls that would not mean the same once traced. A rule returns NotImplemented to leave one alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._capture_strategies._operators import _sequences
from torch_onnx_q._capture_strategies._trace import current, is_traced
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._fx_nodes import storage_of


def _view(x: Tensor, *shape: Any, **named: Any) -> Any:
    """Quantized kernels return channels-last tensors, so views that PyTorch can take may be copies here."""
    arguments = (*shape, *named.values())
    return NotImplemented if isinstance(arguments[0], torch.dtype) else Tensor.reshape(x, *arguments)


def _size(x: Tensor, dim: int | None = None) -> Any:
    return NotImplemented if (longest := _sequences.longest_length(x, dim)) is None else longest


def _data(x: Tensor, *assigned: Tensor) -> Any:
    """Reading it would leave the graph, and assigning to it would go unseen."""
    if assigned and is_traced(x):
        if is_traced(assigned[0]) and _layout(assigned[0]) == _layout(x):
            return None  # The last step of `x.data += 1`.
        raise Unsupported("It assigns to `.data`, which cannot be traced. Use the new tensor itself, or copy_().")
    return NotImplemented if assigned else x.detach()


def _layout(x: Tensor) -> str:
    return str((storage_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype))


def _dropout(input: Tensor, p: float = 0.5, train: bool = True, **flags: Any) -> Any:
    """An idle one returns its very input, which a later write reaches. The trace would copy it."""
    return NotImplemented if p and flags.get("training", train) else input


def _batch_norm(input: Tensor, running_mean: Any = None, *rest: Any, training: bool = False, **named: Any) -> Any:
    if training and running_mean is not None:
        current().warn("A batch norm is in training mode. The file uses its running statistics, as in eval mode.")
    return NotImplemented


def _split(x: Tensor, size: Any = None, dim: int = 0, **named: Any) -> Any:
    if isinstance(size or named.get("split_size"), int) and not isinstance(x.shape[dim], int):
        current().warn(
            "A dynamic axis is split into pieces of a fixed size. The file holds as many pieces as the example has."
        )
    return NotImplemented


def _tensor_split(input: Tensor, sections: Any = None, dim: int = 0, **named: Any) -> Any:
    """PyTorch's own would keep the example's remainder."""
    size = input.shape[dim]
    if not isinstance(sections, int) or isinstance(size, int):
        return NotImplemented
    bounds = [piece * (size // sections) + torch.sym_min(piece, size % sections) for piece in range(sections + 1)]
    return tuple(torch.ops.aten.slice(input, dim, start, end) for start, end in itertools.pairwise(bounds))


_RULES: dict[str, Callable[..., Any]] = {
    "aten::view": _view,
    "aten::size": _size,
    "aten::data": _data,
    "aten::batch_norm": _batch_norm,
    "aten::split": _split,
    "aten::tensor_split": _tensor_split,
    **{f"aten::{name}": _dropout for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")},
}


def call(name: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _RULES[name](*args, **kwargs) if args and name in _RULES else NotImplemented
    return func(*args, **kwargs) if result is NotImplemented else result
