"""A model's inputs and outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import tensors_in

pytree = _upstream.pytree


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
    """A model may write to its inputs, and add to a cache object among them."""

    def duplicate(leaf: object) -> Any:
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    return pytree.tree_map(duplicate, inputs)
