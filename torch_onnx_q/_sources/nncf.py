"""This source supports NNCF.

It quantizes through hooks, which a `forward` of its own runs. `compress_weights` is plain arithmetic.
"""

import functools
import types
from typing import Any

from torch import nn

from torch_onnx_q._arguments._signatures import signature_of, with_signature
from torch_onnx_q._sources._quantizers import QuantizerSource
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._tensor_tools._kinds import derives_from


class Nncf(QuantizerSource):
    library = "NNCF"

    def is_quantizer(self, module: nn.Module) -> bool:
        return derives_from(type(module), "nncf", "BaseQuantizer")

    def is_quantized(self, module: nn.Module) -> bool:
        return derives_from(type(module), "nncf", "BaseQuantizer", "BaseWeightsDecompressor")

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        super().adapt(copy, run)
        hooked = vars(copy.twin).get("forward")
        if derives_from(type(hooked), "nncf", "ForwardWithHooks"):
            forward = functools.partial(_run_with_hooks, copy.twin, hooked)
            vars(copy.twin)["forward"] = with_signature(forward, signature_of(hooked))


def _run_with_hooks(twin: nn.Module, hooked: Any, /, *args: object, **kwargs: object) -> object:
    """Run `hooked` on the twin and not the user's model. Restore each `_call_impl`, which NNCF drops after a call."""
    own: Any = object.__new__(type(hooked))
    own._model, own._orig_forward = twin, types.MethodType(hooked.orig_forward.__func__, twin)
    calls = {module: vars(module)["_call_impl"] for module in twin.modules() if "_call_impl" in vars(module)}
    try:
        return own(*args, **kwargs)
    finally:
        for module, call in calls.items():
            vars(module)["_call_impl"] = call


SOURCE = Nncf()
