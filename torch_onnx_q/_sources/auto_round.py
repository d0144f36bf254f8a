"""This source detects auto-round, whose arithmetic the rule reads. Its first call caches tensors, so is not traced."""

from torch import nn

from torch_onnx_q._sources._source import Source
from torch_onnx_q._tensor_tools._kinds import derives_from


class AutoRound(Source):
    def is_quantized(self, module: nn.Module) -> bool:
        return derives_from(type(module), "auto_round_extension")


SOURCE = AutoRound()
