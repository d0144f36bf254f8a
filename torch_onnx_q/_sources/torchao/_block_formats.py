"""These functions read torchao's MX and NVFP4 tensors."""

import functools
import importlib
import math
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._elements import E2M1, E2M3, E3M2, Float, element_of
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._sources._small_floats import floor_log2, in_blocks, largest, nested_scale, rounded
from torch_onnx_q._sources._source import Parts

_E4M3 = torch.float8_e4m3fn
_SMALL_FLOATS = {"torch.float4_e2m1fn_x2": E2M1, "fp6_e2m3": E2M3, "fp6_e3m2": E3M2}


def _element(dtype: Any) -> Float | torch.dtype:
    return _SMALL_FLOATS.get(str(dtype), dtype)


def _weight(
    name: str, tensor: Any, element: Float | torch.dtype, scale_type: torch.dtype, overall: Tensor | float
) -> Weight:
    if tensor.dim() != 2 or not tensor.qdata.is_contiguous():
        raise Unsupported(f"torchao's {type(tensor).__name__} is stacked or transposed. Quantize plain linear layers.")
    (rows, width), scales = tensor.shape, tensor.scale.view(torch.uint8)
    if tensor.is_swizzled_scales:
        from_blocked = importlib.import_module("torchao.prototype.mx_formats.utils").from_blocked
        scales = from_blocked(scales, rows, width // tensor.block_size)
    is_native = isinstance(element, torch.dtype)
    return Weight(
        name,
        stored=tensor.qdata if is_native else tensor.qdata.view(torch.uint8),
        element=element_of(element) if isinstance(element, torch.dtype) else element,
        block=(1, tensor.block_size),
        scale=nested_scale(name, scales.reshape(rows, -1).view(scale_type), overall),
        packed_width=width if element is E2M1 else None,
    )


def _mx_round_trip(settings: Any, x: Tensor) -> Tensor:
    element, mode = _element(settings.elem_dtype), settings.scaling_mode.name
    blocks, ranges = in_blocks(x, settings.block_size)
    top = math.floor(math.log2(largest(element)))
    if mode == "FLOOR":
        exponent = floor_log2(ranges) - top
    elif mode in ("CEIL", "RCEIL"):
        ratio = ranges / (largest(element) if mode == "RCEIL" else 2**top)
        exponent = floor_log2(ratio)
        exponent = exponent + (2.0**exponent < ratio).float()
    else:
        raise Unsupported(f"torchao scales its input in the mode {mode}. Use FLOOR, CEIL or RCEIL.")
    scale = 2.0**exponent
    return (rounded(blocks / scale, element) * scale).flatten(-2)


def _nvfp4_round_trip(settings: Any, calibrated: float | None, x: Tensor) -> Tensor:
    blocks, ranges = in_blocks(x, settings.block_size)
    is_dynamic = settings.use_dynamic_per_tensor_scale
    overall = ranges.max() / (largest(_E4M3) * largest(E2M1)) if is_dynamic else calibrated or 1.0
    scale = rounded((ranges / largest(E2M1) / overall).clamp(min=torch.finfo(_E4M3).tiny), _E4M3)
    return (rounded(blocks * (1.0 / overall / scale), E2M1) * (scale * overall)).flatten(-2)


def read_mx(name: str, tensor: Any) -> Parts:
    weight, settings = _weight(name, tensor, _element(tensor.elem_dtype), torch.uint8, 1.0), tensor.act_quant_kwargs
    return Parts(weight, quantize_input=settings and functools.partial(_mx_round_trip, settings))


def read_nvfp4(name: str, tensor: Any) -> Parts:
    weight = _weight(name, tensor, E2M1, _E4M3, 1.0 if tensor.per_tensor_scale is None else tensor.per_tensor_scale)
    settings, calibrated = tensor.act_quant_kwargs, tensor.act_per_tensor_scale
    overall = None if calibrated is None else float(calibrated)
    return Parts(weight, quantize_input=settings and functools.partial(_nvfp4_round_trip, settings, overall))
