"""The rows of the operator table, one module per family. Importing a module files its rows."""

from collections.abc import Callable
from typing import Any

from torch_onnx_q._capture_strategies._operators import (  # noqa: F401
    _arithmetic,
    _aten,
    _attention,
    _boundary,
    _convolution,
    _decomposed,
    _embedding,
    _fake_quantize,
    _linear,
    _mobile,
    _moving,
    _pointwise,
    _recurrent,
    _resampling,
    _sequences,
    _torchao,
    _torchao_qat,
)

_RECURRENT: dict[str, Callable[..., Any]] = {"check_forward_args": _sequences.skip_checks}
_DYNAMIC_RECURRENT = {**_RECURRENT, "forward_packed": _sequences.forward_packed}

# The few methods that no operator can stand for, by class. Each gets the stand-in's module, then the user's.
MODULE_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "torch.ao.nn.quantized.dynamic.modules.rnn.LSTM": _DYNAMIC_RECURRENT,
    "torch.ao.nn.quantized.dynamic.modules.rnn.GRU": _DYNAMIC_RECURRENT,
    "torch.nn.modules.rnn.LSTM": _RECURRENT,
    "torch.nn.modules.rnn.GRU": _RECURRENT,
    "torchao.quantization.qat.fake_quantizer.IntxFakeQuantizer": {"forward": _torchao_qat.intx_fake_quantize},
    "torchao.quantization.qat.fake_quantizer.Int4WeightFakeQuantizer": {"forward": _torchao_qat.int4_fake_quantize},
}
