"""A model's inputs and outputs, where quantized tensors become codes with recorded parameters."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies import _values
from torch_onnx_q._capture_strategies._trace import Trace, is_traced, untraced
from torch_onnx_q._graph._fx_nodes import tensors_in

pytree = _upstream.pytree


def flatten_outputs(outputs: Any) -> Any:
    """Open mappings of any class, and objects that iterate over tensors, as transformers' caches do. Drop text."""

    def flatten(leaf: Any) -> Any:
        if isinstance(leaf, (str, bytes)):
            return None
        if isinstance(leaf, Mapping):
            return flatten_outputs(list(leaf.values()))
        return tensors_in(list(leaf)) if isinstance(leaf, Iterable) and not isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(flatten, outputs)


def tag_like(codes: Tensor, example: Tensor) -> None:
    with untraced():
        described, dtype = describe(example), example.dtype
    if "axis" in described:
        scales, zero_points = (torch.tensor(described[key]) for key in ("scale", "zero_point"))
        _values.tag(codes, _values.per_channel(scales, zero_points, described["axis"], codes.dim(), dtype))
    else:
        _values.tag(codes, _values.Params(described["scale"], described["zero_point"], dtype))


def describe(tensor: Tensor) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {"scale": scales.tolist(), "zero_point": zero_points.tolist(), "axis": tensor.q_per_channel_axis()}


def describe_traced(trace: Trace, parameters: _values.Params) -> dict[str, Any]:
    described = {} if parameters.axis is None else {"axis": parameters.axis}
    for key, value in (("scale", parameters.scale), ("zero_point", parameters.zero_point)):
        if is_traced(value):
            value = trace.constant(value)
            if value is None:
                trace.warn("An output is codes whose scale is computed at run time. Return q_scale() with it.")
                return {}
            with untraced():
                value = value.flatten().tolist()
        described[key] = value
    return described


def copy_inputs(inputs: Any) -> Any:
    """A model may write to its inputs, and add to a cache object among them."""

    def duplicate(leaf: Any) -> Any:
        return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    return pytree.tree_map(duplicate, inputs)
