"""This source supports the float layers that need a row of their own: attention, recurrences, packing, wrappers."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._arguments._signatures import signature_of, with_signature
from torch_onnx_q._graph._fx_nodes import same_sizes
from torch_onnx_q._recording._recurrence import HiddenProjection, RecurrentCall, record_layers
from torch_onnx_q._recording._sequences import pack_sequence, pad_sequence, skip_checks
from torch_onnx_q._recording._table import Check, Table
from torch_onnx_q._sources._source import Source
from torch_onnx_q._sources._transformer_stacks import adapt_transformer
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run

TABLE = Table()
unchecked = functools.partial(TABLE.operator, check=Check.NOTHING)

unchecked("_pack_padded_sequence", "Gather of the real rows")(pack_sequence)
unchecked("_pad_packed_sequence", "Gather and Where")(pad_sequence)


@unchecked("scaled_dot_product_attention", "MatMul, Softmax, MatMul, or MultiHeadAttention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """Record attention as one call. PyTorch's fake kernel decomposes it, in a quarter of a language model's trace."""
    has_fixed_settings = not dropout and isinstance(causal, bool) and isinstance(scale, (int, float, type(None)))
    if _has_usual_shapes(query, key, value) and has_fixed_settings and query.dtype == torch.float32:
        return _ops.attention(query, key, value, mask, causal, query.shape[3] ** -0.5 if scale is None else scale)
    attend = torch.ops.aten.scaled_dot_product_attention.default
    return attend(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped)


def _has_usual_shapes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Tell whether all are `[batch, heads, length, width]`, with static heads and widths, and nothing broadcast."""
    if not all(part.dim() == 4 and isinstance(part.shape[1] * part.shape[3], int) for part in (query, key, value)):
        return False
    heads_fit = key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0
    return heads_fit and same_sizes(query.shape[:1], key.shape[:1])


@unchecked("rnn_tanh", "a Scan, for any length", cell="tanh")
@unchecked("rnn_relu", "a Scan, for any length", cell="relu")
@unchecked("gru", "ONNX's own operator, for any length", cell="gru")
@unchecked("lstm", "ONNX's own operator, for any length", cell="lstm")
def _recurrent(x: Tensor, *rest: object, cell: str) -> tuple[Tensor, ...]:
    """Record a float layer beside quantized ones. Traced as it is, it would fix the sequence length."""
    call = RecurrentCall.of(rest)
    per_direction = 4 if call.has_biases else 2
    has_projections = len(call.weights) != per_direction * call.layers * call.directions
    if has_projections or call.drops_at_random or x.dtype != torch.float32:
        return getattr(torch.ops.aten, cell if cell in ("gru", "lstm") else f"rnn_{cell}")(x, *rest)
    grouped = [call.weights[start : start + per_direction] for start in range(0, len(call.weights), per_direction)]
    return record_layers(cell, x, call, grouped, _project)


def _project(x: Tensor, weights: Sequence[Tensor], suffix: str) -> tuple[Tensor, HiddenProjection]:
    from_input, from_hidden, *biases = weights
    input_bias, hidden_bias = biases or (None, None)
    return functional.linear(x, from_input, input_bias), HiddenProjection(from_hidden.t(), None, None, hidden_bias, 0)


def _call_wrapped(wrapper: nn.Module, /, *args: object, **kwargs: object) -> object:
    return wrapper.get_submodule("module")(*args, **kwargs)


class TorchNn(Source):
    table = TABLE
    methods: ClassVar = {
        f"torch.nn.modules.rnn.{kind}": {"check_forward_args": skip_checks} for kind in ("LSTM", "GRU", "RNN")
    }
    quantizes = False

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if isinstance(copy.twin, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            call = functools.partial(_call_wrapped, copy.twin)
            vars(copy.twin)["forward"] = with_signature(call, signature_of(copy.twin))
        elif run.interpret:
            adapt_transformer(copy, run)


SOURCE = TorchNn()
