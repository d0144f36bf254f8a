"""These rows record dynamic LSTM, GRU and cells."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._recurrence import HiddenProjection, RecurrentCall, record_layers
from torch_onnx_q._recording._sequences import Packing
from torch_onnx_q._recording._table import DROPS_AT_RANDOM
from torch_onnx_q._recording._trace import Trace, current, once_per_trace, untraced
from torch_onnx_q._sources.torch_ao._linear import dynamic, dynamic_linear, linear_levels
from torch_onnx_q._sources.torch_ao._packed_layers import cell_state, layer_of, store_vectors
from torch_onnx_q._sources.torch_ao._table import refuse
from torch_onnx_q._tensor_tools._identity import ByIdentity

_SCAN = "One integer matmul over the sequence, then a Scan of the exact cell. float16: ONNX's own operator"
_CELL = "Two dynamic linear layers and the gates"


@dynamic("quantized::quantized_gru_cell_dynamic", _CELL, cell="gru")
@dynamic("quantized::quantized_lstm_cell_dynamic", _CELL, cell="lstm")
@dynamic("quantized::quantized_rnn_tanh_cell_dynamic", _CELL, cell="tanh")
@dynamic("quantized::quantized_rnn_relu_cell_dynamic", _CELL, cell="relu")
def _cell(
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    from_input: Packed,
    from_hidden: Packed,
    *ignored_biases: Tensor,
    cell: str,
) -> Any:
    state = [hidden] if isinstance(hidden, Tensor) else list(hidden)
    new = _ops.step(cell, dynamic_linear(x, from_input, True), dynamic_linear(state[0], from_hidden, True), state)
    return tuple(new) if cell == "lstm" else new[0]


@dynamic("quantized_gru", _SCAN, cell="gru")
@dynamic("quantized_lstm", _SCAN, cell="lstm")
def _layers(x: Tensor, *rest: object, cell: str) -> tuple[Tensor, ...]:
    call = RecurrentCall.of(rest)
    if call.drops_at_random and call.layers > 1:
        raise Unsupported(DROPS_AT_RANDOM)
    return record_layers(cell, x, call, call.weights, _project)


def _project(x: Tensor, weights: Packed, suffix: str) -> tuple[Tensor, HiddenProjection]:
    directions = _directions(current())
    if weights not in directions:
        directions[weights] = _Direction(weights, suffix)
    direction = directions[weights]
    return dynamic_linear(x, direction.from_input, direction.reduce_range), direction.hidden_projection


class _Direction:
    def __init__(self, weights: Packed, suffix: str) -> None:
        kind, flags, linears = cell_state(weights)
        if kind not in ("quantized_dynamic", "quantized_fp16"):
            raise Unsupported(f"Its weights are in the retired '{kind}' format. Quantize with quantize_dynamic.")
        from_input, from_hidden = linears
        self.from_input = Packed(from_input, f"{weights.name}_ih_{suffix}")
        self.from_hidden = Packed(from_hidden, f"{weights.name}_hh_{suffix}")
        self.reduce_range = bool(flags and flags[0])

    @functools.cached_property
    def hidden_projection(self) -> HiddenProjection:
        layer = layer_of(self.from_hidden)
        with untraced():
            weight = layer.weight.permute((1, 0))
        if isinstance(weight, Weight):
            stored = store_vectors(weight)
            return HiddenProjection(*stored, layer.stored_bias(), linear_levels(self.from_hidden, self.reduce_range))
        return HiddenProjection(current().store(weight, self.from_hidden.name), None, None, layer.stored_bias(), 0)


@once_per_trace
def _directions(trace: Trace) -> ByIdentity[_Direction]:
    return ByIdentity()


def forward_packed(module: Any, original: nn.Module, sequence: PackedSequence, state: object = None) -> Any:
    """Run a packed sequence. PyTorch's method reads the batch size with `int()`, which would make it static."""
    data, batch_sizes, order, back = sequence
    batch = Packing.of(batch_sizes, None if order is None else order.shape[0]).active.shape[1]
    output, state = module.forward_impl(data, state, batch_sizes, batch, order)
    return PackedSequence(output, batch_sizes, order, back), module.permute_hidden(state, back)


refuse(
    "quantized_gru.input_legacy quantized_gru.data_legacy quantized_lstm.input_legacy quantized_lstm.data_legacy",
    "PyTorch has no kernel for it.",
)
