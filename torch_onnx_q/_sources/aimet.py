"""This source supports AIMET. Its quantizers return their input during any ONNX export, so they are run instead."""

from torch import nn

from torch_onnx_q._sources._quantizers import QuantizerSource
from torch_onnx_q._tensor_tools._kinds import derives_from


class Aimet(QuantizerSource):
    library = "AIMET"

    def is_quantizer(self, module: nn.Module) -> bool:
        return derives_from(type(module), "aimet_torch", "QuantizeDequantize", "FloatQuantizeDequantize")


SOURCE = Aimet()
