"""These functions take torchao's tensor subclasses apart."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._affine import swap_nibbles
from torch_onnx_q._ops._elements import LookupTable
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._sources._int4_kernel import unpack_int4
from torch_onnx_q._sources._source import Parts
from torch_onnx_q._sources.torchao._activations import ActivationRecipe
from torch_onnx_q._sources.torchao._block_formats import read_mx, read_nvfp4
from torch_onnx_q._tensor_tools._kinds import derives_from

_DROPS_ZERO_POINT = (
    "torchao's own kernel leaves out a zero point of this layer, so the model that you validated is broken. "
    "Quantize its weight symmetrically, and give a zero point to asymmetric activations only."
)


def _parts(weight: Weight, tensor: Tensor, activation: ActivationRecipe | None = None) -> Parts:
    return Parts(weight, getattr(tensor, "act_pre_scale", None), None if activation is None else activation.round_trip)


def _per_block(parameter: Tensor, tensor: Any) -> Tensor:
    if parameter.numel() == 1:
        return parameter
    return parameter.reshape([size // step for size, step in zip(tensor.shape, tensor.block_size)])


def _affine(name: str, tensor: Any) -> Weight:
    zero_point = getattr(tensor, "zero_point", None)
    zeros = None if zero_point is None else _per_block(zero_point, tensor)
    return Weight.of(name, tensor.qdata, _per_block(tensor.scale, tensor), zeros)


def _int8(name: str, tensor: Any) -> Parts:
    weight, settings = _affine(name, tensor), tensor.act_quant_kwargs
    recipe = settings and _int8_recipe(tensor, settings)
    only_dequantized = recipe is None and weight.scales.shape[-1] > 1
    from_weight = weight.zero_point is not None and not only_dequantized
    from_input = recipe is not None and recipe.mapping != "ASYMMETRIC" and bool(recipe.zero_point)
    return dataclasses.replace(
        _parts(weight, tensor, recipe), fault_in_linear=_DROPS_ZERO_POINT if from_weight or from_input else ""
    )


def _int8_recipe(tensor: Any, settings: Any) -> ActivationRecipe:
    per_token = not derives_from(type(settings.granularity), "torchao", "PerTensor")
    low, high = (-64, 63) if getattr(settings, "reduce_range", False) else (-128, 127)
    recipe = ActivationRecipe(settings.mapping_type.name, per_token, low, high, torch.finfo(torch.float32).eps)
    scale, zero_point = tensor.act_quant_scale, tensor.act_quant_zero_point
    if scale is None:
        return recipe
    if scale.numel() > 1:
        raise Unsupported("Its calibrated scales are per row, which fixes the input's shape. Use PerTensor().")
    return dataclasses.replace(recipe, scale=scale.item(), zero_point=0 if zero_point is None else int(zero_point))


def _intx(name: str, tensor: Any) -> Parts:
    recipe = None if tensor.activation_quantization is None else ActivationRecipe("ASYMMETRIC", per_token=True)
    return _parts(_affine(name, tensor), tensor, recipe)


def _float8(name: str, tensor: Any) -> Parts | None:
    return _parts(_affine(name, tensor), tensor) if tensor.act_quant_kwargs is None else None


def _int4(name: str, tensor: Any) -> Parts | None:
    if getattr(tensor, "act_mapping_type", None) is not None:
        return None
    weight = unpack_int4(name, tensor.qdata, tensor.block_size[1], tensor.scale_and_zero)
    return _parts(weight.map(lambda part: part[: tensor.shape[0]]), tensor)


def _nf4(name: str, tensor: Any) -> Parts:
    """Read an NF4 tensor. Its blocks run on from one row into the next."""
    pairs = tensor.quantized_data.reshape(-1, tensor.block_size // 2)
    # torchao divides its 8-bit scales, in the weight's own type. No product of a nested Weight gives the same bits.
    scale = tensor.dequantize_scalers(tensor.quantized_scalers, tensor.quantization_factor, tensor.scaler_block_size)
    weight = Weight(
        name,
        stored=swap_nibbles(pairs),
        element=LookupTable("nf4", tensor.nf4),
        block=(1, tensor.block_size),
        scale=scale.unsqueeze(1),
        packed_width=tensor.block_size,
        reshaped_to=tuple(tensor.shape),
    )
    return Parts(weight)


READERS: dict[str, Callable[[str, Any], Parts | None]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Float8Tensor": _float8,
    "Int4OpaqueTensor": _int4,
    "NF4Tensor": _nf4,
    "MXTensor": read_mx,
    "NVFP4Tensor": read_nvfp4,
}
