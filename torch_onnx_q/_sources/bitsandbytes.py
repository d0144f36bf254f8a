"""This source supports bitsandbytes: NF4, FP4 and LLM.int8.

Its kernels hand pointers to C, and its layers repack on their first call.
"""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torch_onnx_q import _ops
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import swap_nibbles
from torch_onnx_q._ops._elements import LookupTable
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._trace import current, once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._modules import LayerSource, ReadLayer, linear
from torch_onnx_q._tensor_tools._kinds import derives_from

_FOUR_BITS, _EIGHT_BITS = ("Linear4bit", "Embedding4bit"), ("Linear8bitLt", "Embedding8bit")
_ROWS_PACKED_TOGETHER = 32  # In the layout for CPUs with bfloat16 instructions.


def _is_one_of(module: nn.Module, *kinds: str) -> bool:
    return derives_from(type(module), "bitsandbytes", *kinds)


def _scales(name: str, state: Any, shape: tuple[int, int]) -> Tensor | Weight:
    if not state.nested:
        return state.absmax.cpu().reshape(shape)
    inner = state.state2
    return Weight(
        f"{name}_scale",
        stored=state.absmax.cpu().reshape(1, -1),
        element=LookupTable("dynamic8", inner.code.cpu()),
        block=(1, inner.blocksize),
        scale=inner.absmax.cpu().reshape(1, -1),
        offset=torch.as_tensor(state.offset).cpu().reshape(1, 1),
        reshaped_to=shape,
    )


def _four_bits(name: str, parameter: Any, state: Any) -> Weight:
    (rows, width), length = state.shape, state.blocksize
    pairs, element = (
        parameter.data.as_subclass(Tensor).cpu().view(torch.uint8),
        LookupTable(state.quant_type, state.code.cpu()),
    )
    if getattr(state, "packing_format_for_cpu", False):
        runs = pairs.reshape(-1, _ROWS_PACKED_TOGETHER)
        codes = torch.cat([runs & 15, runs >> 4], 1).reshape(-1, width // 2, _ROWS_PACKED_TOGETHER, 2).transpose(1, 2)
        return Weight(name, codes.reshape(rows, width), element, (1, length), state.absmax.T.contiguous()).compact()
    sizes = (1, rows * width) if width % length else (rows, width)  # Its blocks run on from one row into the next.
    weight = Weight(
        name,
        stored=swap_nibbles(pairs).reshape(sizes[0], -1),
        element=element,
        block=(1, length),
        scale=_scales(name, state, (sizes[0], math.ceil(sizes[1] / length))),
        packed_width=sizes[1],
    )
    return dataclasses.replace(weight, reshaped_to=(rows, width)) if width % length else weight


def _eight_bits(name: str, module: Any) -> Weight:
    """Read an int8 weight. The first call moves the scales from the parameter to the module's state."""
    largest = (
        module.weight.SCB if module.weight.SCB is not None else getattr(getattr(module, "state", None), "SCB", None)
    )
    if largest is None or module.weight.dtype != torch.int8:
        raise Unsupported(
            "Its weight is still float. Make it with has_fp16_weights=False, and call .to(device) to quantize it."
        )
    return Weight.of(name, module.weight.data.as_subclass(Tensor).cpu(), largest.cpu().float().unsqueeze(1) / 127)


@once_per_trace
def _weight(layer: ReadLayer) -> Weight:
    module = layer.module
    with untraced():
        if _is_one_of(module, *_EIGHT_BITS):
            return _eight_bits(layer.weight_name, module)
        return _four_bits(
            layer.weight_name, module.weight, getattr(module.weight, "quant_state", None) or module.quant_state
        )


def _int8_linear(x: Tensor, weight: Weight, bias: Tensor | None, threshold: float) -> Tensor:
    """Compute LLM.int8: a range for each row of the input, and a float matmul for each column with an outlier."""
    narrow = x.half().float()
    is_outlier = narrow.abs() >= threshold if threshold else None
    kept = narrow if is_outlier is None else narrow.masked_fill(is_outlier, 0)
    largest = kept.abs().amax(-1, keepdim=True)
    steps = kept * (127.0 / largest.clamp(min=torch.finfo(torch.float16).tiny / 2**10))
    if is_outlier is not None:
        columns = is_outlier.reshape(-1, x.shape[-1]).float().amax(0)
        steps = steps * (1 - columns)
    codes = _ops.quantize_blocks(steps, torch.ones(()), None, -128, 127, torch.int8)
    y = linear(_ops.dequantize_blocks(codes, largest / 127, None, None), weight, bias)
    if is_outlier is None:
        return y
    with untraced():
        scales = weight.scales.flatten()
    stored = current().store(weight.stored, weight.name), current().store(scales, weight.part("outlier_scale"))
    return y + _ops.sparse_linear(x.float(), columns, *stored, None, 1)


class Bitsandbytes(LayerSource):
    library = package = "bitsandbytes"

    def reads(self, module: nn.Module) -> bool:
        return _is_one_of(module, *_FOUR_BITS, *_EIGHT_BITS)

    def run(self, private: Any, x: Tensor) -> object:
        if _is_one_of(private, "Linear4bit") and 0 in x.shape[:-1]:  # Its bfloat16 kernel would end the process.
            return x.new_zeros(*x.shape[:-1], private.out_features)
        for owner, name in ((private, "state"), (private.weight, "quant_state")):
            if name in vars(owner):
                vars(owner)[name] = copy.copy(vars(owner)[name])
        # Some CPUs would repack the layer for a kernel that rounds to bfloat16, and that fails on small layers.
        private.support_avx512bf16_for_cpu = False
        if getattr(getattr(private.weight, "quant_state", None), "packing_format_for_cpu", False):
            x = x.bfloat16().to(x.dtype)  # That kernel does so itself, where verification cannot see it.
        return super().run(private, x)

    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        module = layer.module
        weight = _weight(layer)
        if _is_one_of(module, "Embedding4bit", "Embedding8bit"):
            return functional.embedding(x, dequantize_weight(weight)).to(module.dtype)
        if _is_one_of(module, *_EIGHT_BITS):
            if layer.is_training:
                raise Unsupported("It is in training mode, where it computes another way. Call model.eval().")
            return _int8_linear(x, weight, module.bias, module.state.threshold).to(x.dtype)
        is_chosen = module.compute_type_is_set or x.dtype == torch.float16  # Otherwise it follows its first input.
        narrow = x.to(module.compute_dtype) if is_chosen and module.compute_dtype is not None else x
        return linear(narrow, weight, module.bias).to(x.dtype)


SOURCE = Bitsandbytes()
