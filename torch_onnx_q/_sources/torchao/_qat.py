"""These functions record torchao's fake quantizers, which are module methods and not operators."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from torch_onnx_q import _ops
from torch_onnx_q._calls._position import MODULE_CALL
from torch_onnx_q._ops._elements import code_type
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._labels import mark
from torch_onnx_q._recording._trace import current, untraced
from torch_onnx_q._recording._values import dequantize_weight, name_of
from torch_onnx_q._sources.torchao._activations import ActivationRecipe, code_limits
from torch_onnx_q._tensor_tools._kinds import derives_from, is_float_input


def intx_fake_quantize(module: Any, original: nn.Module, x: Tensor) -> Tensor:
    """Record an `IntxFakeQuantizer`. Its own code uses float operators, which would leave the weights float."""
    if not module.enabled:
        return x
    config, real = module.config, current().constant(x)
    low, high = code_limits(config.dtype)
    if real is None:
        current().position.count_call(MODULE_CALL)
        (x,) = mark([x], "in", is_float_input)
    per_token = config.is_dynamic and derives_from(type(config.granularity), "torchao", "PerToken")
    if real is None and per_token and high < 128:
        is_narrower = (config.scale_precision or x.dtype).itemsize < x.dtype.itemsize
        scale_type = config.scale_precision if is_narrower else None
        recipe = ActivationRecipe("ASYMMETRIC", True, low, high, config.eps, scale_type=scale_type)
        return recipe.round_trip(x.float()).to(x.dtype)
    if real is None:
        return type(module).forward(module, x)
    name = name_of(x)
    with untraced():
        quantizer: Any = copy.deepcopy(original)  # It keeps the parameters that it computes.
        values = quantizer(real).float()
        scale, zero_point = (p.detach().float().reshape(len(real), -1) for p in (quantizer.scale, quantizer.zero_point))
        zero_point = zero_point.round()
        codes = _ops.quantize_blocks(values, scale, zero_point, low, high, code_type(low, high))
        weight = Weight.of(name, codes, scale, zero_point)
        error = (_ops.dequantize_blocks(codes, scale, zero_point, None) - values).abs().max()
        faithful = bool(error <= 2 * torch.finfo(real.dtype).eps * values.abs().max())
    if faithful:
        return dequantize_weight(weight).to(x.dtype)
    current().warn(
        "A fake-quantized weight is not integers times a scale, and is stored as float. Convert the model first."
    )
    return current().store(values, name).to(x.dtype)


def int4_fake_quantize(module: Any, original: nn.Module, x: Tensor) -> Tensor:
    real = current().constant(x)
    if not module.enabled or real is None or module.config.activation_dtype != torch.bfloat16:
        return type(module).forward(module, x)
    name = name_of(x)
    with untraced():
        groups = real.float().unflatten(1, (-1, module.config.group_size))
        smallest, largest = groups.aminmax(dim=-1, keepdim=True)
        scale = (largest - smallest).clamp(min=1e-6) / 15
        codes = ((groups - smallest) / scale).round().clamp(0, 15).flatten(1).to(torch.uint8)
        weight = Weight.of(name, codes, scale.squeeze(-1), None, smallest.squeeze(-1))
    return dequantize_weight(weight).to(x.dtype)
