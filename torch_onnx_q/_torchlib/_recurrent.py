"""These functions translate a recurrent layer into a Scan of the exact cell, or a runtime's own operator."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import Builder, described, new_value, sizes_of
from torch_onnx_q._torchlib._affine import FLOAT, quantize_state
from torch_onnx_q._torchlib._layers import integer_matmul
from torch_onnx_q._torchlib._registry import translates


def _lstm_step(
    op: Builder, inputs: list[ir.Value], from_hidden: ir.Value, state: list[ir.Value], width: int
) -> list[ir.Value]:
    admit, keep, candidate, emit = op.Split(op.Add(from_hidden, inputs[0]), [width] * 4, axis=-1, outputs=4)
    memory = op.Add(op.Mul(op.Sigmoid(keep), state[1]), op.Mul(op.Sigmoid(admit), op.Tanh(candidate)))
    return [op.Mul(op.Sigmoid(emit), op.Tanh(memory)), memory]


def _gru_step(
    op: Builder, inputs: list[ir.Value], from_hidden: ir.Value, state: list[ir.Value], width: int
) -> list[ir.Value]:
    gates, proposal = op.Split(from_hidden, [2 * width, width], axis=-1, outputs=2)
    reset, keep = op.Split(op.Sigmoid(op.Add(gates, inputs[0])), [width] * 2, axis=-1, outputs=2)
    candidate = op.Tanh(op.Add(inputs[1], op.Mul(proposal, reset)))
    return [op.Add(op.Mul(op.Sub(state[0], candidate), keep), candidate)]


def _plain_step(
    activation: str, op: Builder, inputs: list[ir.Value], from_hidden: ir.Value, state: list[ir.Value], width: int
) -> list[ir.Value]:
    return [getattr(op, activation)(op.Add(from_hidden, inputs[0]))]


# By cell: its step, and the widths of the parts that the step takes of the input's projection.
_CELLS: dict[str, tuple[Callable[..., list[ir.Value]], list[int]]] = {
    "lstm": (_lstm_step, [4]),
    "gru": (_gru_step, [2, 1]),
    "tanh": (functools.partial(_plain_step, "Tanh"), [1]),
    "relu": (functools.partial(_plain_step, "Relu"), [1]),
}


@translates(_ops.recurrence)
def recurrence(
    op: Builder,
    cell: str,
    projected: ir.Value,
    state: list[ir.Value],
    weight: ir.Value,
    scale: ir.Value | None,
    zero_point: ir.Value | None,
    bias: ir.Value | None,
    levels: int,
    reverse: bool,
    active: ir.Value | None,
) -> list[ir.Value]:
    batch, width = sizes_of(state[0])

    def row(size: int, dtype: ir.DataType = FLOAT) -> ir.Value:
        return new_value(dtype, ir.Shape([batch, size]))

    is_one_step = sizes_of(projected)[0] == 1 and active is None
    projected = op.Squeeze(projected, [0]) if is_one_step else projected
    step_of_cell, gates = _CELLS[cell]
    sizes = [count * width for count in gates]
    sequences = [projected] if len(sizes) == 1 else list(op.Split(projected, sizes, axis=-1, outputs=2))

    def step(body: Builder, before: list[ir.Value], slices: list[ir.Value], flags: list[ir.Value]) -> list[ir.Value]:
        hidden = body.Where(flags[0], before[0], np.float32(0)) if flags else before[0]
        if scale is None:
            # Folded at load. In OpenVINO, a body can read only constants from outside.
            from_hidden = body.MatMul(hidden, body.cast(weight, FLOAT))
            from_hidden = from_hidden if bias is None else body.Add(from_hidden, bias)
        else:
            from_hidden = integer_matmul(body, *quantize_state(body, hidden, levels), weight, scale, zero_point, bias)
        after = step_of_cell(body, slices, from_hidden, before, width)
        return [body.Where(flags[0], new, old) for new, old in zip(after, before)] if flags else after

    if is_one_step:
        after = step(op, state, sequences, [])
        return [op.Unsqueeze(after[0], [0]), *after]

    body = Builder()
    before, slices = [row(width) for _ in state], [row(size) for size in sizes]
    flags = [] if active is None else [row(1, ir.DataType.BOOL)]
    after = step(body, before, slices, flags)
    outputs = [described(output, FLOAT, [batch, width]) for output in (*after, body.Identity(after[0]))]

    sequences += [] if active is None else [active]
    *last, y = op.Scan(
        *state,
        *sequences,
        body=ir.Graph([*before, *slices, *flags], outputs, nodes=body.nodes, name=f"{cell}_step"),
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(reverse)] * len(sequences),
        scan_output_directions=[int(reverse)],
        outputs=len(state) + 1,
    )
    return [y, *last]


@translates(_ops.fused_recurrence)
def fused_recurrence(
    op: Builder,
    cell: str,
    x: ir.Value,
    state: list[ir.Value],
    input_weight: ir.Value,
    hidden_weight: ir.Value,
    bias: ir.Value,
    parameters: list[ir.Value],
    reverse: bool,
    kernel: Callable[..., Sequence[ir.Value]] | None = None,
) -> list[ir.Value]:
    """Write one direction as ONNX's LSTM or GRU, or as a `kernel` that has their inputs."""

    def one_direction(values: list[ir.Value]) -> list[ir.Value]:
        return [op.Unsqueeze(value, [0]) for value in values]

    rows, width = sizes_of(state[0])
    may_be_empty = not isinstance(rows, int) or rows == 0
    if may_be_empty:  # ONNX Runtime's recurrent kernels abort the process on an empty batch, so give it a row.
        rows = op.Shape(x, start=1, end=2)
        pads = op.Mul(op.Cast(op.Equal(rows, [0]), to=int(ir.DataType.INT64)), [0, 0, 0, 0, 1, 0])
        x, state = op.Pad(x, pads), [op.Pad(part, pads) for part in one_direction(state)]
    inputs = [
        x,
        *one_direction([input_weight, hidden_weight, bias]),
        None,
        *(state if may_be_empty else one_direction(state)),
    ]
    settings = {
        "hidden_size": width,
        "direction": "reverse" if reverse else "forward",
        "outputs": len(state) + 1,
    }
    if kernel is not None:
        y, *last = kernel(*inputs, **settings)
    elif cell == "lstm":
        y, *last = op.LSTM(*inputs, **settings)
    else:
        y, *last = op.GRU(*inputs, linear_before_reset=1, **settings)
    results = [op.Squeeze(y, [1]), *(op.Squeeze(part, [0]) for part in last)]
    return [op.Slice(result, [0], rows, [-2]) for result in results] if may_be_empty else results
