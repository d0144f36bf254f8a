"""These operators carry information between stages, and compute little or nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._ops._library import empty, primitive


def _with_free_axes(tensors: Sequence[Tensor], free: Sequence[int]) -> list[Tensor]:
    """Return tensors like these, where each axis whose bit is set in `free` has a size known only at run time."""
    new_size = torch.library.get_ctx().new_dynamic_size
    return [
        empty([new_size() if bits >> axis & 1 else size for axis, size in enumerate(tensor.shape)], tensor.dtype)
        for tensor, bits in zip(tensors, free)
    ]


@primitive(lambda key, shape, dtype: empty(shape, dtype))
def stored(key: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Hold the place of a constant while tracing. Capture replaces it before it returns."""
    raise NotImplementedError("torch_onnx_q::stored exists only during capture")


@primitive(lambda x, label: empty(x.shape, x.dtype))
def checkpoint(x: Tensor, label: str) -> Tensor:
    """Name a value that verification compares with PyTorch's."""
    return x.clone(memory_format=torch.contiguous_format)


class Stopped(ValueError):
    """A program has met an input that it cannot serve."""


@primitive(lambda x, is_violated, message: empty(x.shape, x.dtype))
def stop_if(x: Tensor, is_violated: Tensor, message: str) -> Tensor:
    """Return `x`, unless the flag, which has no axes, is set. Then the file stops with the message."""
    if is_violated:
        raise Stopped(message)
    return x.clone(memory_format=torch.contiguous_format)


def _opaque_result(
    operator: str, key: int, tensors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    new_size = torch.library.get_ctx().new_dynamic_size
    return empty([new_size() if isinstance(size, int) and size == -1 else size for size in shape], dtype)


@primitive(_opaque_result)
def opaque(operator: str, key: int, tensors: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stand for a quantized call that the user translates, or nobody can. A size of -1 is known only at run time."""
    raise NotImplementedError(f"{operator} was captured by name only, and cannot run")


@primitive(lambda condition, if_true, if_false, free: _with_free_axes(if_true, free))
def branch(
    condition: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor], free: Sequence[int]
) -> list[Tensor]:
    """Join the two sides of a branch. What only one side needs becomes that side of an ONNX If."""
    return [tensor.clone() for tensor in (if_true if condition else if_false)]


@primitive(lambda key, initial, free: [empty((), torch.int64), *_with_free_axes(initial, free)])
def loop_enter(key: int, initial: Sequence[Tensor], free: Sequence[int]) -> list[Tensor]:
    """Return the iteration number and the carried values. What depends on them becomes the body of an ONNX Loop."""
    raise NotImplementedError("A captured TorchScript loop runs only as ONNX")


def _loop_results(*arguments: Any) -> list[Tensor]:
    *_, initial, _, collected, free, length = arguments
    if not collected:
        return _with_free_axes(initial, free)
    count = torch.library.get_ctx().new_dynamic_size() if length is None else length
    stacks = [empty((count, *item.shape), item.dtype) for item in collected]
    return _with_free_axes(initial, free) + stacks


@primitive(_loop_results)
def loop_exit(
    key: int,
    trips: Tensor,
    start: Tensor,
    again: Tensor,
    initial: Sequence[Tensor],
    carried: Sequence[Tensor],
    collected: Sequence[Tensor],
    free: Sequence[int],
    length: int | None,
) -> list[Tensor]:
    """Return the last carried values, then each collected value stacked over the iterations."""
    raise NotImplementedError("A captured TorchScript loop runs only as ONNX")
