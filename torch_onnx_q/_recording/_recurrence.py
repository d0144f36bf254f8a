"""This module records stacked and bidirectional recurrent layers, as one `recurrence` for each layer and direction."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._recording._sequences import Packing

Weights = TypeVar("Weights")


class HiddenProjection(NamedTuple):
    """These arguments of `recurrence` describe the projection of the hidden state."""

    weight: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    bias: Tensor | None
    levels: int


@dataclasses.dataclass(frozen=True)
class RecurrentCall:
    """These are the arguments of `lstm`, `gru` and their quantized kin, in the form for packed sequences or not."""

    batch_sizes: Tensor | None
    states: list[Tensor]
    weights: Sequence[Any]
    has_biases: bool
    layers: int
    drops_at_random: bool
    directions: int
    batch_first: bool

    @classmethod
    def of(cls, after_input: Sequence[Any]) -> RecurrentCall:
        first, *rest = after_input
        is_packed = isinstance(first, Tensor) and not first.is_floating_point()
        hidden, weights, has_biases, layers, dropout, training, bidirectional, *flags = (
            rest if is_packed else after_input
        )
        return cls(
            batch_sizes=first if is_packed else None,
            states=[hidden] if isinstance(hidden, Tensor) else list(hidden),
            weights=weights,
            has_biases=has_biases,
            layers=layers,
            drops_at_random=bool(training and dropout),
            directions=2 if bidirectional else 1,
            batch_first=not is_packed and flags[0],
        )


def record_layers(
    cell: str,
    x: Tensor,
    call: RecurrentCall,
    weights: Sequence[Weights],
    project: Callable[[Tensor, Weights, str], tuple[Tensor, HiddenProjection]],
) -> tuple[Tensor, ...]:
    """Record all layers. `project` gets one direction's input, its entry of `weights`, and its names' suffix."""
    packing = None if call.batch_sizes is None else Packing.of(call.batch_sizes, call.states[0].shape[1])
    x = x.transpose(0, 1) if call.batch_first else x
    last_states = []
    for layer in range(call.layers):
        outputs = []
        for direction in range(call.directions):
            index, reverse = layer * call.directions + direction, direction == 1
            projected, hidden = project(x, weights[index], f"l{layer}_reverse" if reverse else f"l{layer}")
            y, *last = _recur(cell, projected, [state[index] for state in call.states], hidden, reverse, packing)
            outputs.append(y)
            last_states.append(last)
        x = torch.cat(outputs, -1) if call.directions == 2 else outputs[0]
    return (x.transpose(0, 1) if call.batch_first else x, *(torch.stack(parts) for parts in zip(*last_states)))


def _recur(
    cell: str,
    projected: Tensor,
    state: Sequence[Tensor],
    hidden: HiddenProjection,
    reverse: bool,
    packing: Packing | None,
) -> list[Tensor]:
    if packing is None:
        return _ops.recurrence(cell, projected, state, *hidden, reverse, None)
    active = packing.active.unsqueeze(-1)
    y, *last = _ops.recurrence(cell, packing.pad(projected), state, *hidden, reverse, active)
    return [packing.pack(y), *last]
