"""This source detects Brevitas, which computes in plain arithmetic, which the rule reads."""

from torch import nn

from torch_onnx_q._sources._source import Source
from torch_onnx_q._tensor_tools._kinds import derives_from


class Brevitas(Source):
    def is_quantized(self, module: nn.Module) -> bool:
        return derives_from(type(module), "brevitas.proxy")


SOURCE = Brevitas()
