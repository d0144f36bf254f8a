"""This module reads what a packed linear layer or convolution holds, and how its engine treats it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._trace import current, once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources.torch_ao._tensors import weight_of
from torch_onnx_q._text._paths import bias_name


class PackedLayer:
    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self.has_fused_relu: bool | None = None  # In its first dynamic call.
        self._reduced_levels: int | None = None
        self.weight, self.bias = _unpack(packed)  # A float16 weight is a plain tensor.

    @property
    def integer_weight(self) -> Weight:
        if not isinstance(self.weight, Weight):
            raise Unsupported("It needs an int8 weight, and got a float16 one.")
        return self.weight

    @functools.cached_property
    def weight_in_1d(self) -> Weight:
        """Return the weight of a 1-D convolution, which is packed as a 2-D one."""
        with untraced():
            return self.integer_weight.map(lambda tensor: tensor.squeeze(2))

    @functools.cached_property
    def stored_vectors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return store_vectors(self.integer_weight)

    def stored_bias(self) -> Tensor | None:
        return None if self.bias is None else current().store(self.bias, bias_name(self.packed.name))

    def meets_all_codes(self) -> None:
        """Note that codes up to 255 reach its kernel. Without VNNI, every engine but qnnpack can then saturate."""
        if torch.backends.quantized.engine != "qnnpack":
            current().saturating_weights.add(self.packed.name)

    def levels(self, reduce_range: bool, kernel: Callable[..., Tensor], shape: list[int]) -> int:
        """Return 127 or 255. The engine that packed the weight decides, and only its kernel's results tell which."""
        if not reduce_range:
            self.meets_all_codes()
            return 255
        if self._reduced_levels is None:
            with untraced():
                probe, real = torch.randn(shape, generator=torch.Generator().manual_seed(0)), self.packed.real
                ignores_flag = torch.equal(kernel(probe, real, True), kernel(probe, real, False))
            self._reduced_levels = 255 if ignores_flag else 127
        return self._reduced_levels


@once_per_trace
def layer_of(packed: Packed) -> PackedLayer:
    return PackedLayer(packed)


def _unpack(packed: Packed) -> tuple[Weight | Tensor, Tensor | None]:
    with untraced():
        try:
            weight, bias = packed.real.unpack()
        except RuntimeError as error:  # qnnpack's 3-D convolutions.
            raise Unsupported(f"PyTorch cannot unpack its weight ({error}) Quantize under another engine.") from error
        bias = None if bias is None else bias.detach()
        return weight_of(packed.name, weight) if weight.is_quantized else weight.half(), bias


def store_vectors(weight: Weight) -> tuple[Tensor, Tensor, Tensor | None]:
    with untraced():
        codes, scale, zero_point = weight.stored_as_vectors(lambda tensor, name: (tensor, name))
    store = current().store
    return store(*codes), store(*scale), None if zero_point is None else store(*zero_point)


def as_floats(packed: Packed) -> tuple[Tensor, Tensor | None]:
    layer = layer_of(packed)
    if isinstance(layer.weight, Weight):
        return dequantize_weight(layer.weight).float(), layer.stored_bias()
    return current().store(layer.weight, packed.name).float(), layer.stored_bias()


def cell_state(packed: Packed | torch.ScriptObject) -> tuple[str, list[int], list[torch.ScriptObject]]:
    """Return the format, the flags and the two packed linear layers of one direction of a recurrent layer."""
    kind, _, _, flags, linears = cast(Any, packed).__getstate__()[0]
    return kind, flags, linears


def own_weights(packed: torch.ScriptObject) -> Iterator[Tensor]:
    kind = packed._type().name()  # type: ignore[attr-defined]
    if kind == "CellParamsBase":
        _, _, linears = cell_state(packed)
        for linear in linears:
            yield from own_weights(linear)
    elif kind in ("LinearPackedParamsBase", "Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        weight, _ = packed.unpack()  # type: ignore[attr-defined]
        if weight.is_quantized:
            yield weight
