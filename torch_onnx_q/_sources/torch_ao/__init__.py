"""torch.ao: quantized tensors, packed weights, and the operators on them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._sequences import skip_checks
from torch_onnx_q._sources._source import ValueSource
from torch_onnx_q._sources.torch_ao import (
    _arithmetic,
    _aten,
    _boundary,
    _convolution,
    _embedding,
    _float_twin,
    _linear,
    _mobile,
    _moving,
    _packed_layers,
    _pointwise,
    _recurrent,
    _resampling,
    _tensors,
)
from torch_onnx_q._sources.torch_ao._table import TABLE
from torch_onnx_q._tensor_tools._kinds import derives_from

_LAYERS = "torch.ao.nn.quantized"


class TorchAo(ValueSource):
    table = TABLE
    methods: ClassVar = {
        f"{_LAYERS}.dynamic.modules.rnn.{kind}": {
            "check_forward_args": skip_checks,
            "forward_packed": _recurrent.forward_packed,
        }
        for kind in ("LSTM", "GRU")
    }

    def enter(self, real: Tensor) -> Tensor:
        return _tensors.traced(real)

    def describe(self, real: Tensor) -> dict[str, Any]:
        return _tensors.describe(real)

    def fall_back(self, func: Function, args: Sequence[Any], kwargs: Keywords) -> object:
        return _float_twin.fall_back(func, args, kwargs)

    def weight_and_bias(self, packed: Packed) -> tuple[Tensor, Tensor | None]:
        return _packed_layers.as_floats(packed)

    def own_weights(self, packed: torch.ScriptObject) -> Iterator[Tensor]:
        return _packed_layers.own_weights(packed)

    def is_quantized(self, module: nn.Module) -> bool:
        waits_for_convert = derives_from(type(module), _LAYERS, "FloatFunctional", "FXFloatFunctional")
        return derives_from(type(module), _LAYERS) and not waits_for_convert


SOURCE = TorchAo()
