"""These rows record the float operators that `optimize_for_mobile` packs for XNNPACK."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torch_onnx_q._calls._operators import Function
from torch_onnx_q._recording._packed import Packed
from torch_onnx_q._recording._table import Check
from torch_onnx_q._recording._trace import current, once_per_trace
from torch_onnx_q._sources.torch_ao._boundary import pack_at_run_time
from torch_onnx_q._sources.torch_ao._table import operator


@once_per_trace
def _state_of(packed: Packed) -> tuple[Any, ...]:
    return packed.__getstate__()[0]


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    return functional.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)


@operator("prepacked::linear_clamp_run", "Gemm, Clip", check=Check.NOTHING, layer=functional.linear)
@operator("prepacked::conv2d_clamp_run", "Conv, Clip", check=Check.NOTHING, layer=torch.conv2d)
@operator("prepacked::conv2d_transpose_clamp_run", "ConvTranspose, Clip", check=Check.NOTHING, layer=_conv_transpose)
def _run(x: Tensor, packed: Packed, *, layer: Function) -> Tensor:
    weight, bias, *settings, low, high = _state_of(packed)
    store = current().store
    y = layer(x, store(weight, packed.name), None if bias is None else store(bias, f"{packed.name}_bias"), *settings)
    return y if low is None and high is None else y.clamp(low, high)


operator(
    "prepacked::linear_clamp_prepack conv2d_clamp_prepack conv2d_transpose_clamp_prepack",
    "Run at export, on constants",
    check=Check.NOTHING,
    folds=True,
)(pack_at_run_time)
