"""Packed weights: the opaque objects that PyTorch's quantized kernels take."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import Weight, bias_name, qualified

_HOLDERS = re.compile(r"(^|\.)(_packed_params|_all_weight_values\.\d+\.param)(\._packed_(params|weight))?$")


def is_packed_object(value: Any) -> bool:
    return isinstance(value, torch.ScriptObject) and not isinstance(value, torch.ScriptModule)


def weight_name(path: str) -> str:
    """'fc._packed_params._packed_params' is 'fc.weight', and 'cell._packed_weight_ih' is 'cell.weight_ih'."""
    if _HOLDERS.search(path):
        return qualified(_HOLDERS.sub("", path), "weight")
    return re.sub(r"(^|\.)?_packed_weight", lambda match: (match[1] if match[1] is not None else ".") + "weight", path)


class Packed:
    """A packed object with a name. Its methods still work, so user code may call `unpack()`."""

    def __init__(self, real: Any, name: str) -> None:
        self.real, self.name = real, name
        self.memo: dict[Any, Any] = {}

    @classmethod
    def of(cls, value: Any) -> Packed:
        """The one wrapper of an object that the stand-in did not hold."""
        if isinstance(value, Packed):
            return value
        trace = current()
        return trace.memo.setdefault(("packed", id(value)), cls(value, qualified(trace.position.module, "weight")))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return untraced()(getattr(self.real, name))

    def __getstate__(self) -> Any:
        with untraced():
            return self.real.__getstate__()

    @functools.cached_property
    def weight_and_bias(self) -> tuple[Weight | Tensor, Tensor | None]:
        """Of a linear layer or a convolution. A float16 weight is a plain tensor."""
        with untraced():
            try:
                weight, bias = self.real.unpack()
            except RuntimeError as error:  # qnnpack's 3-D convolutions.
                raise Unsupported(
                    f"PyTorch cannot unpack its weight ({error}) Quantize under another engine."
                ) from error
            bias = None if bias is None else bias.detach()
            return Weight.from_quantized(self.name, weight) if weight.is_quantized else weight.half(), bias

    def stored_bias(self) -> Tensor | None:
        bias = self.weight_and_bias[1]
        return None if bias is None else current().store(bias, bias_name(self.name))

    def meets_all_codes(self) -> None:
        """Note that codes up to 255 reach its kernel. Without VNNI, every engine but qnnpack can then saturate."""
        if torch.backends.quantized.engine != "qnnpack":
            current().saturating_weights.add(self.name)

    def levels(self, reduce_range: bool, kernel: Callable[..., Tensor], shape: list[int]) -> int:
        """127 or 255. The engine that packed the weight decides, and only running its kernel tells which it was."""
        if not reduce_range:
            self.meets_all_codes()
            return 255
        if "levels" not in self.memo:
            with untraced():
                probe = torch.randn(shape, generator=torch.Generator().manual_seed(0))
                ignores_flag = torch.equal(kernel(probe, self.real, True), kernel(probe, self.real, False))
            self.memo["levels"] = 255 if ignores_flag else 127
        return self.memo["levels"]
