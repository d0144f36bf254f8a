"""These repairs cover indexing, joining and reshaping."""

import functools

import torch
from torch import Tensor

from torch_onnx_q._graph._fx_nodes import same_sizes
from torch_onnx_q._graph._sizes import stays_one
from torch_onnx_q._repairs._table import Call, always, repairs


def _is_narrow(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.int32, torch.uint8)


@repairs(
    "index index_put _unsafe_index", "It takes int64 indices only", lambda call: any(map(_is_narrow, call.indices))
)
def _with_wide_indices(call: Call) -> Tensor:
    def widen(index: Tensor) -> Tensor:
        return index.long() if index.dtype == torch.int32 else index.bool()

    return call.again(indices=[widen(index) if _is_narrow(index) else index for index in call.indices])


def _has_a_larger_source(call: Call) -> bool:
    has_source = isinstance(getattr(call, "src", None), Tensor) and call.src.dim() == call.index.dim()
    return has_source and not same_sizes(call.src.shape, call.index.shape)


@repairs("scatter scatter_add scatter_reduce", "It takes no source that is larger than the index", _has_a_larger_source)
def _with_fitting_source(call: Call) -> Tensor:
    source = call.src
    for axis, size in enumerate(call.index.shape):
        if not same_sizes([source.shape[axis]], [size]):
            source = source.index_select(axis, torch.arange(size))
    return call.again(src=source)


def _accumulates_in_float16(call: Call) -> bool:
    reduces = getattr(call, "reduce", "sum") in ("sum", "prod")
    return call.x.dtype == torch.float16 and reduces and getattr(call, "accumulate", True)


@repairs(
    "index_add index_put scatter_add scatter_reduce",
    "ONNX Runtime does not accumulate in float16",
    _accumulates_in_float16,
)
def _accumulate_in_float32(call: Call) -> Tensor:
    updates = {name: getattr(call, name).float() for name in ("source", "values", "src") if name in call.given}
    return call.again(x=call.x.float(), **updates).half()


def _squeezed_axes(call: Call) -> list[int]:
    return call.dim if isinstance(call.dim, list) else [call.dim]


def _squeezes_a_longer_axis(call: Call) -> bool:
    return (
        hasattr(call, "dim") and call.x.dim() > 0 and not all(stays_one(call.x.shape[a]) for a in _squeezed_axes(call))
    )


@repairs("squeeze squeeze_copy", "It fails on an axis that PyTorch leaves alone", _squeezes_a_longer_axis)
def _squeeze(call: Call) -> Tensor:
    y = call.x.clone()
    for axis in sorted((axis % y.dim() for axis in _squeezed_axes(call)), reverse=True):
        y = y.squeeze(axis) if stays_one(y.shape[axis]) else y
    return y


@repairs(
    "cat concat concatenate stack",
    "PyTorch's type promotion leaves lists alone",
    lambda call: len({part.dtype for part in call.tensors}) > 1,
)
def _join_in_one_type(call: Call) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in call.tensors))
    return call.again(x=[part.to(dtype) for part in call.tensors])


@repairs(
    "select unsqueeze expand reshape repeat tile index index_select gather constant_pad_nd diagonal tril triu cumsum",
    "It takes no complex numbers",
    lambda call: call.x.is_complex() and not getattr(call, "value", 0),
)
def _on_both_parts(call: Call) -> Tensor:
    return torch.complex(*(call.again(x=part) for part in torch.view_as_real(call.x).unbind(-1)))


@repairs("diagonal_scatter", "Its decomposition writes in place", always)
def _diagonal_scatter(call: Call) -> Tensor:
    places = torch.arange(call.x.numel()).reshape(call.x.shape).diagonal(call.offset, call.dim1, call.dim2)
    return call.x.flatten().scatter(0, places.flatten(), call.src.flatten()).reshape(call.x.shape)


@repairs("_chunk_cat", "Its decomposition keeps the example's padding", always)
def _chunk_cat(call: Call) -> Tensor:
    def in_chunks(x: Tensor) -> Tensor:
        dim = call.dim % x.dim()
        padding = [0, 0] * (x.dim() - 1 - dim) + [0, -x.shape[dim] % call.num_chunks]
        return torch.constant_pad_nd(x, padding).reshape(*x.shape[:dim], call.num_chunks, -1)

    return torch.cat(list(map(in_chunks, call.tensors)), -1)


@repairs("repeat_interleave", "Its translation takes no `output_size`", lambda call: call.output_size is not None)
def _without_output_size(call: Call) -> Tensor:
    axis = getattr(call, "dim", None) or 0
    return call.again(output_size=None).index_select(axis, torch.arange(call.output_size))
