"""Dynamic LSTM, GRU and cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._operators._linear import dynamic_linear, linear_levels, store_vectors
from torch_onnx_q._capture_strategies._operators._sequences import Packing
from torch_onnx_q._capture_strategies._packed import Packed
from torch_onnx_q._capture_strategies._table import DROPS_AT_RANDOM, Check, operator, refuse
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import Weight

_SCAN = "One integer matmul over the sequence, then a Scan of the exact cell. float16: ONNX's own operator"
_CELL = "Two dynamic linear layers and the gates"


@operator("quantized::quantized_gru_cell_dynamic", _CELL, check=Check.BOTH_ENDS, cell="gru")
@operator("quantized::quantized_lstm_cell_dynamic", _CELL, check=Check.BOTH_ENDS, cell="lstm")
@operator("quantized::quantized_rnn_tanh_cell_dynamic", _CELL, check=Check.BOTH_ENDS, cell="tanh")
@operator("quantized::quantized_rnn_relu_cell_dynamic", _CELL, check=Check.BOTH_ENDS, cell="relu")
def _cell(x: Tensor, hidden: Any, from_input: Packed, from_hidden: Packed, *ignored_biases: Any, cell: str) -> Any:
    state = list(hidden) if cell == "lstm" else [hidden]
    new = _ops.step(cell, dynamic_linear(x, from_input, True), dynamic_linear(state[0], from_hidden, True), state)
    return tuple(new) if cell == "lstm" else new[0]


@operator("quantized_gru", _SCAN, check=Check.BOTH_ENDS, cell="gru")
@operator("quantized_lstm", _SCAN, check=Check.BOTH_ENDS, cell="lstm")
def _layers(x: Tensor, *rest: Any, cell: str, direction: Any = None) -> tuple[Tensor, ...]:
    is_packed = isinstance(rest[0], Tensor) and not rest[0].is_floating_point()
    hidden, weights, _, layers, dropout, training, bidirectional, *flags = rest[is_packed:]
    if training and dropout and layers > 1:
        raise Unsupported(DROPS_AT_RANDOM)
    states = list(hidden) if cell == "lstm" else [hidden]
    packing = Packing.of(rest[0], states[0].shape[1]) if is_packed else None
    batch_first = not is_packed and flags[0]
    x = x.transpose(0, 1) if batch_first else x
    directions, last_states = 1 + bool(bidirectional), []
    for layer in range(layers):
        outputs = []
        for reverse in range(directions):
            index = layer * directions + reverse
            suffix = f"l{layer}_reverse" if reverse else f"l{layer}"
            projected, recurrent = (direction or _quantized_direction)(x, weights[index], suffix)
            y, *last = _recur(cell, projected, [s[index] for s in states], recurrent, bool(reverse), packing)
            outputs.append(y)
            last_states.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return (x.transpose(0, 1) if batch_first else x, *(torch.stack(parts) for parts in zip(*last_states)))


def _quantized_direction(x: Tensor, weights: Packed, suffix: str) -> tuple[Tensor, list[Any]]:
    """The input projection, and the arguments that describe the hidden one."""
    if "parts" not in weights.memo:
        kind, _, _, flags, linears = weights.__getstate__()[0]
        if kind not in ("quantized_dynamic", "quantized_fp16"):
            raise Unsupported(f"Its weights are in the retired '{kind}' format. Quantize with quantize_dynamic.")
        named = [Packed(real, f"{weights.name}_{part}_{suffix}") for real, part in zip(linears, ("ih", "hh"))]
        weights.memo["parts"] = (*named, bool(flags and flags[0]))
    from_input, from_hidden, reduce_range = weights.memo["parts"]
    projected = dynamic_linear(x, from_input, reduce_range)
    if "recurrent" not in weights.memo:
        weights.memo["recurrent"] = _recurrent_weight(from_hidden, reduce_range)
    return projected, weights.memo["recurrent"]


def _float_direction(x: Tensor, weights: Sequence[Tensor], suffix: str) -> tuple[Tensor, list[Any]]:
    from_input, from_hidden, input_bias, hidden_bias = [*weights, None, None][:4]
    return torch.nn.functional.linear(x, from_input, input_bias), [from_hidden.t(), None, None, hidden_bias, 0]  # type: ignore


@operator("gru", "ONNX's own operator, for any length", check=Check.NOTHING, cell="gru")
@operator("lstm", "ONNX's own operator, for any length", check=Check.NOTHING, cell="lstm")
def _float_layers(x: Tensor, *rest: Any, cell: str) -> tuple[Tensor, ...]:
    """A float layer beside quantized ones. Traced as it is, it would fix the sequence length."""
    at = 2 if isinstance(rest[0], Tensor) and not rest[0].is_floating_point() else 1
    weights, has_biases, layers, dropout, training, bidirectional = rest[at : at + 6]
    size = 4 if has_biases else 2
    if len(weights) != size * layers * (1 + bidirectional) or (training and dropout) or x.dtype != torch.float32:
        return getattr(torch.ops.aten, cell)(x, *rest)
    grouped = [weights[start : start + size] for start in range(0, len(weights), size)]
    return _layers(x, *rest[:at], grouped, *rest[at + 1 :], cell=cell, direction=_float_direction)


def _recur(
    cell: str, projected: Tensor, state: Sequence[Tensor], recurrent: list[Any], reverse: bool, packing: Packing | None
) -> list[Tensor]:
    if packing is None:
        return _ops.recurrence(cell, projected, state, *recurrent, reverse, None)
    active = packing.active.unsqueeze(-1)
    y, *last = _ops.recurrence(cell, packing.pad(projected), state, *recurrent, reverse, active)
    return [packing.pack(y), *last]


def _recurrent_weight(packed: Packed, reduce_range: bool) -> list[Any]:
    weight = packed.weight_and_bias[0]
    with untraced():
        weight = weight.permute((1, 0)) if isinstance(weight, Weight) else weight.T
    if isinstance(weight, Weight):
        return [*store_vectors(weight), packed.stored_bias(), linear_levels(packed, reduce_range)]
    return [current().store(weight, packed.name), None, None, packed.stored_bias(), 0]


refuse(
    "quantized_gru.input_legacy quantized_gru.data_legacy quantized_lstm.input_legacy quantized_lstm.data_legacy",
    "PyTorch has no kernel for it.",
)
