"""Takes torchao's tensor subclasses apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies._calls import is_tensor_subclass, leaves, map_leaves
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._capture_strategies._values import dequantize_weight, name_of
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._weights import Weight


@dataclasses.dataclass(frozen=True)
class ActivationRecipe:
    mapping: str
    per_token: bool
    low: int = -128
    high: int = 127
    eps: float | None = None
    scale: Any = None  # Set, with the zero point, if they were calibrated.
    zero_point: Any = None


@dataclasses.dataclass(frozen=True)
class Parts:
    """The functions add nodes to the trace."""

    values: Callable[[], Tensor]
    activation: ActivationRecipe | None = None
    input_scale: Callable[[], Tensor] | None = None  # SmoothQuant and AWQ scale the input first.
    drops_zero_point: bool = False  # Whether torchao's own linear layer does.


def _parts(weight: Weight, tensor: Any, activation: ActivationRecipe | None = None) -> Parts:
    smoothing = getattr(tensor, "act_pre_scale", None)
    input_scale = None if smoothing is None else lambda: current().store(smoothing, weight.part("input_scale")).float()
    return Parts(lambda: dequantize_weight(weight), activation, input_scale)


def _per_block(parameter: Tensor | None, tensor: Any) -> Tensor | None:
    if parameter is None or parameter.numel() == 1:
        return parameter
    return parameter.reshape([size // step for size, step in zip(tensor.shape, tensor.block_size)])


def _affine(name: str, tensor: Any) -> Weight:
    zero_point = getattr(tensor, "zero_point", None)
    return Weight.of(name, tensor.qdata, _per_block(tensor.scale, tensor), _per_block(zero_point, tensor))


def _int8(name: str, tensor: Any) -> Parts:
    weight, settings = _affine(name, tensor), tensor.act_quant_kwargs
    recipe = settings and _int8_recipe(tensor, settings)
    only_dequantized = recipe is None and weight.scale.shape[-1] > 1
    from_weight = weight.zero_point is not None and not only_dequantized
    from_input = recipe is not None and recipe.mapping != "ASYMMETRIC" and bool(recipe.zero_point)
    return dataclasses.replace(_parts(weight, tensor, recipe), drops_zero_point=from_weight or from_input)


def _int8_recipe(tensor: Any, settings: Any) -> ActivationRecipe:
    per_token = type(settings.granularity).__name__ != "PerTensor"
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


def unpack_int4(name: str, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Weight:
    """The packing depends on the CPU, so let the kernel undo it: multiply the identity, with unit scales."""
    unit = torch.zeros(scales_and_offsets.shape)
    unit[..., 0] = 1
    columns = len(scales_and_offsets) * group
    identity = (torch.eye(columns)[start : start + 512] for start in range(0, columns, 512))
    codes = [torch.ops.aten._weight_int4pack_mm_for_cpu(rows, packed, group, unit).to(torch.int8) for rows in identity]
    scale, offset = scales_and_offsets.permute(2, 1, 0).contiguous()
    return Weight.of(name, torch.cat(codes).T.contiguous(), scale, None, offset)


def _int4(name: str, tensor: Any) -> Parts | None:
    if getattr(tensor, "act_mapping_type", None) is not None:
        return None
    weight = unpack_int4(name, tensor.qdata, tensor.block_size[1], tensor.scale_and_zero)
    return _parts(weight.map(lambda part: part[: tensor.shape[0]]), tensor)


def _nf4(name: str, tensor: Any) -> Parts:
    pairs = tensor.quantized_data
    codes = torch.stack([pairs >> 4, pairs & 15], -1).reshape(-1, tensor.block_size)
    scale = tensor.dequantize_scalers(tensor.quantized_scalers, tensor.quantization_factor, tensor.scaler_block_size)
    scale, table, shape = scale.unsqueeze(1), tensor.nf4, tuple(tensor.shape)

    def values() -> Tensor:
        store = current().store
        levels = store(table, "nf4_levels").float()[store(codes, name).long()]
        return _ops.dequantize_blocks(levels, store(scale, f"{name}_scale"), None, None).reshape(shape)

    return Parts(values)


SUBCLASSES: dict[str, Callable[[str, Any], Parts | None]] = {
    "Int8Tensor": _int8,
    "IntxUnpackedToInt8Tensor": _intx,
    "Float8Tensor": _float8,
    "Int4OpaqueTensor": _int4,
    "NF4Tensor": _nf4,
}


def take_apart(tensor: Tensor) -> Parts | None:
    """None for a subclass, or a variant of one, that we do not know."""
    trace, kind = current(), type(tensor)
    reader = SUBCLASSES.get(kind.__name__) if kind.__module__.startswith("torchao.") else None
    if ("parts", id(tensor)) not in trace.memo:
        name = name_of(tensor)
        with untraced():
            trace.memo["parts", id(tensor)] = tensor, reader and reader(name, tensor)
    return trace.memo["parts", id(tensor)][1]


def on_weights_alone(func: Any, args: Any, kwargs: Any) -> Any:
    """A question about a weight, or a view of it, is left to the subclass."""
    trace = current()
    weight = next(filter(is_tensor_subclass, leaves((args, kwargs))))
    if getattr(func, "__name__", "") == "dequantize":
        return with_float_weights(lambda values, *_: values, args[:1], {}, activations_matter=False)
    with untraced():
        result = func(*args, **kwargs)
    for value in leaves([result]):
        if isinstance(value, Tensor):
            trace.memo["derived", id(value)] = value
            trace.names.setdefault(id(value), name_of(weight))
            if (
                not is_tensor_subclass(value)
                and value.shape.numel() == weight.shape.numel()
                and value.is_floating_point()
            ):
                return with_float_weights(func, args, kwargs, activations_matter=False)
    return result


def with_float_weights(func: Any, args: Any, kwargs: Any, activations_matter: bool = True) -> Any:
    def values(leaf: Any) -> Any:
        if not is_tensor_subclass(leaf):
            return leaf
        parts = take_apart(leaf)
        if parts is None or (activations_matter and (parts.activation or parts.input_scale)):
            raise Unsupported(f"The tensor subclass {type(leaf).__name__} is supported in linear layers only.")
        return parts.values().to(leaf.dtype)

    args, kwargs = map_leaves(values, (args, kwargs))
    return func(*args, **kwargs)
