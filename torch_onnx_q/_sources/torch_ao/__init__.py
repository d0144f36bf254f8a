"""This source supports torch.ao: quantized tensors, packed weights, and the operators on them."""

from typing import ClassVar

from torch import Tensor, nn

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

    describe = staticmethod(_tensors.describe)
    fall_back = staticmethod(_float_twin.fall_back)
    weight_and_bias = staticmethod(_packed_layers.as_floats)
    own_weights = staticmethod(_packed_layers.own_weights)

    def enter(self, real: Tensor) -> Tensor:
        return _tensors.traced(real)

    def is_quantized(self, module: nn.Module) -> bool:
        waits_for_convert = derives_from(type(module), _LAYERS, "FloatFunctional", "FXFloatFunctional")
        return derives_from(type(module), _LAYERS) and not waits_for_convert


SOURCE = TorchAo()
