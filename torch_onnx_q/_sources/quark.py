"""This source supports AMD Quark."""

from torch import nn

from torch_onnx_q._sources._quantizers import QuantizerSource
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._tensor_tools._kinds import derives_from


class Quark(QuantizerSource):
    library = "Quark"

    def is_quantizer(self, module: nn.Module) -> bool:
        return derives_from(type(module), "quark", "FakeQuantizeBase", "FrozenScaledFakeQuantize")

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        super().adapt(copy, run)
        # `freeze` leaves fake-quantized floats, and skips their quantizer. Running it again gives the codes.
        if run.tracing and self.is_quantizer(copy.twin) and not getattr(copy.twin, "is_dynamic", False):
            vars(copy.twin)["frozen_params"] = False


SOURCE = Quark()
