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

# The few methods that no operator can stand for, by class. Each gets the stand-in's module, then the user's.
MODULE_METHODS: dict[str, dict[str, Callable[..., Any]]] = {
    "torch.ao.nn.quantized.dynamic.modules.rnn.LSTM": {"forward_packed": _sequences.forward_packed},
    "torch.ao.nn.quantized.dynamic.modules.rnn.GRU": {"forward_packed": _sequences.forward_packed},
    "torchao.quantization.qat.fake_quantizer.IntxFakeQuantizer": {"forward": _torchao_qat.intx_fake_quantize},
    "torchao.quantization.qat.fake_quantizer.Int4WeightFakeQuantizer": {"forward": _torchao_qat.int4_fake_quantize},
}
