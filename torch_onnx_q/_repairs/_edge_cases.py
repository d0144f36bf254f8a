"""These repairs cover tensors without axes, and tensors without values."""

import functools

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_onnx_q import _upstream
from torch_onnx_q._repairs._table import Call, is_empty, is_static, repairs

pytree = _upstream.pytree


@repairs(
    "amax amin aminmax all any linalg_vector_norm topk sort argsort scatter scatter_add scatter_reduce take bucketize",
    "It fails on a tensor without axes",
    lambda call: isinstance(call.x, Tensor) and call.x.dim() == 0 and getattr(call, "dim", 0) not in (None, []),
)
def _with_an_axis(call: Call) -> object:
    scalars = {
        name: value.reshape(1) for name, value in call.given.items() if isinstance(value, Tensor) and not value.dim()
    }
    results = call.again(**scalars)
    shape = call.index.shape if call.operator is torch.ops.aten.take.default else ()
    return pytree.tree_map_only(Tensor, lambda result: result.reshape(shape), results)


@repairs("nonzero", "It gives a scalar an axis", lambda call: call.x.dim() == 0)
def _nonzero_of_a_scalar(call: Call) -> Tensor:
    return call.x.reshape(1).nonzero()[:, :0]


def _gives_nothing(call: Call) -> bool:
    sizes = [size for value in pytree.tree_leaves(call.given) if isinstance(value, Tensor) for size in value.shape]
    can_compute_shape = all(isinstance(size, int) or size.node.expr.is_Symbol for size in sizes)
    return can_compute_shape and is_empty(pytree.tree_leaves(call.result)[0])


def _zeros_like(fake: Tensor) -> Tensor:
    return torch.zeros(fake.shape, dtype=fake.dtype)


@repairs(
    "group_norm native_group_norm im2col pixel_shuffle pixel_unshuffle pad sort argsort topk gather unflatten",
    "It fails on an empty tensor",
    _gives_nothing,
)
def _nothing(call: Call) -> object:
    with disable_proxy_modes_tracing():  # Only its shapes are wanted.
        shapes = call.again()
    return pytree.tree_map_only(Tensor, _zeros_like, shapes)


@repairs("cat", "It fails on an empty tensor", _gives_nothing)
def _join_nothing(call: Call) -> Tensor:
    parts = [part for part in call.tensors if part.dim() > 1] or call.tensors  # An empty vector joins any rank.
    sizes = list(parts[0].shape)
    sizes[call.dim] = sum(part.shape[call.dim] for part in parts)
    return torch.zeros(sizes, dtype=functools.reduce(torch.promote_types, (part.dtype for part in call.tensors)))


def _adds_an_empty_axis(call: Call) -> bool:
    """Tell whether a 0 stands beyond the input's axes, where ONNX has no size to copy."""
    return any(isinstance(size, int) and size == 0 for size in _new_sizes(call)[call.x.dim() :])


def _new_sizes(call: Call) -> list[int]:
    return call.shape if hasattr(call, "shape") else call.size if hasattr(call, "size") else []


@repairs("reshape view _unsafe_view", "It takes a size of 0 for that of the input", _adds_an_empty_axis)
def _reshape_nothing(call: Call) -> Tensor:
    return call.x.new_zeros(_new_sizes(call))


@repairs("var std var_mean std_mean", "The variance of nothing is 0, and not NaN", lambda call: is_empty(call.x))
def _not_a_number(call: Call) -> object:
    return pytree.tree_map_only(Tensor, lambda zeros: zeros + torch.nan, _nothing(call))


def _reduced_axes(call: Call) -> list[int]:
    axes = getattr(call, "dim", None)
    return list(range(call.x.dim())) if axes is None else [axes] if isinstance(axes, int) else list(axes)


def _may_reduce_nothing(call: Call) -> bool:
    return bool(call.x.dim()) and not is_static(*(call.x.shape[axis] for axis in _reduced_axes(call)))


@repairs("any", "It is true of an axis that is empty at run time", _may_reduce_nothing)
def _by_counting(call: Call) -> Tensor:
    counts = (call.x != 0).long().sum(_reduced_axes(call), keepdim=getattr(call, "keepdim", False))
    return (counts != 0).to(torch.uint8 if call.x.dtype == torch.uint8 else torch.bool)
