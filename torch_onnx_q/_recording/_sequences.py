"""These helpers record packed and padded sequences whose lengths are known only at run time."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._recording._trace import Trace, current, current_or_none, once_per_trace
from torch_onnx_q._tensor_tools._identity import ByIdentity

Size = int  # It may be symbolic, which PyTorch's annotations call int too.


@dataclasses.dataclass
class Packing:
    """A `Packing` says where the rows of a packed sequence lie in its padded form."""

    active: Tensor  # [time, batch]
    rows: Tensor  # Positions in the flattened [time * batch].
    longest: Size

    @classmethod
    def from_mask(cls, active: Tensor, longest: Size) -> Packing:
        return cls(active, active.flatten().nonzero().flatten(), longest)

    @classmethod
    def of(cls, batch_sizes: Tensor, batch: Size | None = None) -> Packing:
        packings = _packings(current())
        if batch_sizes not in packings:  # The sequence was packed outside the model.
            batch = _size(batch_sizes[0]) if batch is None else batch
            active = torch.arange(batch) < batch_sizes.unsqueeze(1)
            packings[batch_sizes] = cls.from_mask(active, batch_sizes.shape[0])
        return packings[batch_sizes]

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def pad(self, data: Tensor, value: float = 0.0) -> Tensor:
        rank = self.active.flatten().long().cumsum(0) - 1
        rows = data.index_select(0, rank).unflatten(0, self.active.shape)
        return torch.where(self.active.reshape(*self.active.shape, *[1] * (data.dim() - 1)), rows, value)


@once_per_trace
def _packings(trace: Trace) -> ByIdentity[Packing]:
    """Return the packings by the `batch_sizes` tensor of each packed sequence."""
    return ByIdentity()


def _packing_of(tensor: object) -> Packing | None:
    trace = current_or_none()  # TorchScript is also interpreted outside a trace.
    return None if trace is None else _packings(trace).get(tensor)


def _size(tensor: Tensor) -> Any:
    size = tensor.item()
    _upstream.assume(size >= 1)
    return size


class _Longest(torch.SymInt):
    """This length passes the check of `total_length` in `pad_packed_sequence`, which only real lengths could fail."""

    def __gt__(self, other: object) -> bool:
        return False

    __hash__ = torch.SymInt.__hash__


def batch_size(tensor: object) -> Any:
    """Return the answer to `batch_sizes[0]`, or None for any other tensor."""
    packing = _packing_of(tensor)
    return None if packing is None else packing.active.shape[1]


def longest_length(tensor: Tensor, dim: int | None = None) -> Any:
    """Return the answer to `batch_sizes.size(0)`, or None for any other tensor."""
    packing = _packing_of(tensor)
    if packing is None or dim != 0 or isinstance(packing.longest, int):
        return None
    return _Longest(packing.longest.node)


def pack_sequence(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    longest = _size(lengths.max())
    _upstream.assume(longest <= x.shape[0])
    _upstream.assume(lengths.shape[0] == x.shape[1])
    packing = Packing.from_mask(torch.arange(x.shape[0]).unsqueeze(1) < lengths, longest)
    batch_sizes = packing.active.sum(1)[:longest]
    _packings(current())[batch_sizes] = packing
    return packing.pack(x), batch_sizes


def pad_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: Size
) -> tuple[Tensor, Tensor]:
    packing = Packing.of(batch_sizes)
    padded = packing.pad(data, value)
    if isinstance(length, _Longest) or (isinstance(length, int) and length <= 0):
        padded = padded[: packing.longest]
    else:
        filler = padded.new_full((1, *padded.shape[1:]), value)
        padded = torch.cat([padded, filler]).index_select(0, torch.arange(length).clamp(max=padded.shape[0]))
    return padded.transpose(0, 1) if batch_first else padded, packing.active.sum(0)


def skip_checks(module: nn.Module, original: nn.Module, *arguments: object) -> None:
    """Skip PyTorch's checks, which read a packed batch's size with `int()`. The real run has passed them."""


def with_padded_rows(output: Tensor, padding: Tensor, row: Tensor) -> Tensor:
    """Put `row` at the padded places. A transformer's fast path is taken only if all padding is at the end."""
    is_padded = padding != 0
    is_only_at_the_end = ((is_padded.cumsum(1) > 0) == is_padded).all()
    return torch.where(is_padded[..., None] & is_only_at_the_end, row, output)
