"""These functions copy, flatten and resize a model's inputs and outputs."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import tensors_in

pytree = _upstream.pytree
Nested = TypeVar("Nested")


def flatten_outputs(outputs: object) -> Any:
    """Open mappings of any class, and objects that iterate over tensors, as transformers' caches do. Drop text."""

    def flatten(leaf: object) -> Any:
        if isinstance(leaf, (str, bytes)):
            return None
        if isinstance(leaf, Mapping):
            return flatten_outputs(list(leaf.values()))
        return tensors_in(list(leaf)) if isinstance(leaf, Iterable) and not isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(flatten, outputs)


def copy_inputs(inputs: object) -> Any:
    """Copy the inputs. A model may write to them, and add to a cache object among them."""

    def duplicate(leaf: object) -> Any:
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    return pytree.tree_map(duplicate, inputs)


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Return the tensor with another size on one axis, and with values that the model is likely to take."""
    own = tensor.shape[axis]
    if size <= own:
        return tensor if size == own else tensor.narrow(axis, 0, size).clone()
    if not tensor.is_floating_point():  # Repeating the last keeps offsets and sorted lengths in order.
        return tensor.index_select(axis, torch.arange(size, device=tensor.device).clamp(max=own - 1))
    more = tensor.index_select(axis, torch.arange(size - own, device=tensor.device) % own)
    if more.isfinite().all():  # Copies would hide a file that mixes rows up. A mask's infinities stay in place.
        more = more.flip(list(range(more.dim())))
    return torch.cat([tensor, more], axis)


def with_tensors(inputs: Nested, tensors: Iterable[Tensor]) -> Nested:
    """Return the inputs with these tensors in the places of their own."""
    remaining = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda _: next(remaining), inputs)


def keys_of(outputs: object) -> list[str | None]:
    """Return, for each output of the file, its key in the dict that holds it directly, if one does."""
    found: list[str | None] = []
    for leaf in pytree.tree_leaves(outputs, is_leaf=lambda value: isinstance(value, Mapping)):
        if not isinstance(leaf, Mapping):
            found += [None for value in pytree.tree_leaves(flatten_outputs(leaf)) if value is not None]
            continue
        for key, value in leaf.items():
            found += [str(key)] if isinstance(value, (Tensor, int, float)) else keys_of(value)
    return found
