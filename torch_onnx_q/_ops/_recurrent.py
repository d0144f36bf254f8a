"""LSTM, GRU and RNN share one recurrence, and share one step with the cells."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_onnx_q._ops._affine import quantize_dynamic
from torch_onnx_q._ops._layers import integer_matmul
from torch_onnx_q._ops._library import empty, primitive

# PyTorch's gates (LSTM i f g o, GRU r z n) in ONNX's order (i o f c, z r h).
ONNX_GATE_ORDER = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}


def step(cell: str, from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """Return the next state, given both linear projections."""
    if cell == "gru":
        (input_r, input_z, input_n), (hidden_r, hidden_z, hidden_n) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        candidate = torch.tanh(input_n + hidden_n * torch.sigmoid(hidden_r + input_r))
        return [(state[0] - candidate) * torch.sigmoid(hidden_z + input_z) + candidate]
    gates = from_hidden + from_input
    if cell == "lstm":
        admit, keep, candidate, emit = gates.chunk(4, -1)
        memory = torch.sigmoid(keep) * state[1] + torch.sigmoid(admit) * torch.tanh(candidate)
        return [torch.sigmoid(emit) * torch.tanh(memory), memory]
    return [torch.tanh(gates) if cell == "tanh" else torch.relu(gates)]


def _shapes(cell: str, sequence: Tensor, state: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [empty((sequence.shape[0], *state[0].shape)), *(empty(part.shape) for part in state)]


def _project(x: Tensor, weight: Tensor, scale: Tensor | None, zero_point: Tensor | None, levels: int) -> Tensor:
    if scale is None:
        return x @ weight.float()
    return integer_matmul(*quantize_dynamic(x, levels, False), weight, scale, zero_point, None)


@primitive(_shapes)
def recurrence(
    cell: str,
    projected: Tensor,
    state: Sequence[Tensor],
    weight: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    bias: Tensor | None,
    levels: int,
    reverse: bool,
    active: Tensor | None,
) -> list[Tensor]:
    """Run one direction of one layer. Return all outputs, then the last state.

    `projected` is the input projection, `[time, batch, gates]`. `weight` is `[hidden, gates]`, and float16
    if there is no `scale`. Where `active`, `[time, batch, 1]`, is false, a row keeps its state and sets no range.
    """
    state, outputs = list(state), []
    times = range(projected.shape[0])
    for time in reversed(times) if reverse else times:
        hidden = state[0] if active is None else state[0] * active[time]
        from_hidden = _project(hidden, weight, scale, zero_point, levels)
        new = step(cell, projected[time], from_hidden if bias is None else from_hidden + bias, state)
        state = new if active is None else [torch.where(active[time], *pair) for pair in zip(new, state)]
        outputs.append(state[0])
    return [torch.stack(outputs[::-1] if reverse else outputs), *(part.contiguous() for part in state)]


@primitive(_shapes)
def fused_recurrence(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor],
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor,
    parameters: Sequence[Tensor],
    reverse: bool,
) -> list[Tensor]:
    """Run a runtime's own recurrent kernel, with the gates in ONNX's order and the two biases joined.

    Weights are float `[gates, inputs]`, or integer `[inputs, gates]` with a scale and zero point each in `parameters`.
    """
    order = torch.tensor(ONNX_GATE_ORDER[cell]).argsort()

    def restore(tensor: Tensor) -> Tensor:
        return tensor.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)

    input_bias, hidden_bias = map(restore, bias.chunk(2))
    if parameters:
        input_scale, input_zero_point, hidden_scale, hidden_zero_point = map(restore, parameters)
        projected = _project(x, restore(input_weight), input_scale, input_zero_point, 0) + input_bias
        hidden_weight = restore(hidden_weight)
        return recurrence(
            cell, projected, state, hidden_weight, hidden_scale, hidden_zero_point, hidden_bias, 0, reverse, None
        )
    projected = _project(x, restore(input_weight.T), None, None, 0) + input_bias
    return recurrence(cell, projected, state, restore(hidden_weight.T), None, None, hidden_bias, 0, reverse, None)
