"""This source supports compressed-tensors (llm-compressor), whose root hook would turn every weight into floats."""

import copy
import dataclasses
import importlib
import math
import types
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._custom_quantizers._rule import reproduces
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import holds_codes
from torch_onnx_q._ops._elements import E2M1, E2M3, Float, codes_of
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._trace import once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._modules import LayerSource, ReadLayer, copy_on_cpu
from torch_onnx_q._sources._small_floats import floor_log2, in_blocks, largest, nested_scale, rounded
from torch_onnx_q._stand_in._adapter import ModuleCopy, Run
from torch_onnx_q._stand_in._module_tree import shallow_copy

_SMALL_FLOATS = {4: E2M1, 6: E2M3}
_MX_ROUNDS_UP_FROM = {4: 1.75, 6: 1.9375, 8: 1.75}  # By width: the mantissa at which a block gets the next scale.


def _library(module: str) -> types.ModuleType:
    return importlib.import_module(f"compressed_tensors.{module}")


def _is_stored_as_codes(module: Any) -> bool:
    """Tell whether the weight is compressed, or once was. Otherwise each call quantizes a float weight."""
    return module.quantization_status >= _library("quantization").QuantizationStatus.COMPRESSED


def _decompress(private: Any) -> None:
    if private.quantization_status == "compressed":
        private.quantization_scheme = copy.copy(private.quantization_scheme)
        _library("compressors.base").decompress_module(private)


def _is_mx(settings: Any) -> bool:
    return settings.type == "float" and settings.scale_dtype == torch.uint8


def _block(settings: Any, shape: torch.Size, scale: Tensor) -> tuple[int, ...]:
    if settings.strategy == "block":
        return tuple(settings.block_structure)
    return tuple(math.ceil(size / count) for size, count in zip(shape, scale.shape))


def _own_scale(name: str, scale: Tensor, overall: Tensor | None, settings: Any) -> Tensor | Weight:
    """Return the scale in the form that the checkpoint has."""
    if _is_mx(settings):
        return nested_scale(name, (scale.float().log2().round() + 127).to(torch.uint8))
    if overall is None:
        return scale
    return nested_scale(name, scale.to(settings.scale_dtype or scale.dtype), 1 / overall.float())


def _read(name: str, module: Any) -> tuple[Weight, torch.dtype]:
    """Return the weight and the type of its values. The library's `quantize` finds the codes, in any layer state."""
    private, settings = copy_on_cpu(module), module.quantization_scheme.weights
    if settings.type not in ("int", "float"):
        raise Unsupported(f"Its weights are of the type '{settings.type}'. Quantize them to integers or floats.")
    given = private.weight_scale.data
    is_16_bits = not holds_codes(given) and given.element_size() == 2
    if is_16_bits and private.quantization_status == "compressed":  # A 16-bit product could not tell all codes apart.
        private.weight_scale.data = given.float()
    _decompress(private)
    values, scale = private.weight.data, private.weight_scale.data
    zero_point, overall, order = (
        getattr(private, f"weight_{part}", None) for part in ("zero_point", "global_scale", "g_idx")
    )
    order = None if order is None or (order < 0).any() else order.data
    wide = (values.float(), scale.float()) if _is_stored_as_codes(private) else (values, scale)
    more = {"global_scale": overall} if order is None else {"global_scale": overall, "g_idx": order}
    levels = _library("quantization.lifecycle.forward").quantize(*wide, zero_point, settings, **more)
    if settings.type == "float" and settings.num_bits in _SMALL_FLOATS:
        codes = codes_of(levels, _SMALL_FLOATS[settings.num_bits])
    else:
        codes = levels.to(torch.int8 if settings.type == "int" else torch.float8_e4m3fn)
    del wide, levels  # Each is as large as the float weight.
    weight = Weight.of(name, codes, given if is_16_bits else scale, None if settings.symmetric else zero_point)
    weight = dataclasses.replace(
        weight,
        element=_SMALL_FLOATS.get(settings.num_bits, weight.element) if settings.type == "float" else weight.element,
        block=_block(settings, codes.shape, weight.scales),
        scale=_own_scale(name, weight.scales, overall, settings),
        order=order,
    ).compact()
    dtype = given.dtype if is_16_bits else values.dtype
    if _is_stored_as_codes(private) and not reproduces(weight, values, torch.finfo(values.dtype).eps):
        raise Unsupported(
            "Its weight has changed since it was decompressed, and no longer fits its scales. Quantize it again."
        )
    return weight, dtype


@once_per_trace
def _weight(layer: ReadLayer) -> tuple[Weight, torch.dtype]:
    with untraced():
        return _read(layer.weight_name, layer.module)


def _in_block_format(module: Any, x: Tensor, side: str, settings: Any) -> Tensor:
    """Quantize and dequantize in MX or NVFP4. The library's own code writes to masks and reads a float's bits."""
    element: Float | torch.dtype = _SMALL_FLOATS.get(settings.num_bits, torch.float8_e4m3fn)
    if not settings.dynamic or not settings.group_size:
        raise Unsupported(f"Its {side} has {settings.num_bits}-bit floats, and no dynamic groups. Use NVFP4 or MX.")
    blocks, ranges = in_blocks(x, settings.group_size)
    if _is_mx(settings):
        exponent = floor_log2(ranges / _MX_ROUNDS_UP_FROM[settings.num_bits]) + 1
        scale = 2.0 ** (exponent - math.floor(math.log2(largest(element))))
    else:
        overall = getattr(module, f"{side}_global_scale", None)
        choose = _library("quantization.utils").compute_dynamic_scales_and_zp
        scale = choose(x, settings, module, global_scale=overall)[0].float().unsqueeze(-1)
        scale = scale if overall is None else scale / overall
    return (rounded(blocks / scale, element) * scale).flatten(-2).to(x.dtype)


def _quantized(module: Any, x: Tensor, side: str) -> Tensor:
    settings = getattr(module.quantization_scheme, f"{side}_activations")
    if settings is None or not getattr(module, "quantization_enabled", True):
        return x
    with untraced():  # The library caches these tensors, and must not be left with traced ones.
        _library("quantization.utils").calculate_range(settings, torch.device("cpu"))
    if settings.type == "float" and (settings.num_bits in _SMALL_FLOATS or _is_mx(settings)):
        return _in_block_format(module, x, side, settings)
    return _library("quantization.lifecycle.forward").forward_quantize(module, x, side, settings)


def _without_offloading(twin: nn.Module) -> Any:
    """Remove the wrapper that moves tensors between devices, which decompression leaves on every module."""
    attributes = vars(twin)
    if (forward := attributes.get("_original_forward_func")) is not None:
        attributes.update({table: dict(attributes[table]) for table in ("_parameters", "_buffers")})
        attributes["forward"] = types.MethodType(forward, twin)
    return twin


class CompressedTensors(LayerSource):
    library, package = "compressed-tensors", "compressed_tensors"
    general_sides: ClassVar = {"quantization/lifecycle/forward.py": False}  # An expert that no token has chosen.

    def obstacle(self, module: nn.Module) -> str:
        return ""  # It quantizes around the `forward` of any class, and so do we.

    def reads(self, module: nn.Module) -> bool:
        has_weight = "weight" in _upstream.own_parameters(module) or "weight_packed" in _upstream.own_parameters(module)
        return has_weight and all(vars(module).get(f"quantization_{name}") for name in ("scheme", "status"))

    def adapt(self, copy: ModuleCopy, run: Run) -> None:
        if (hook := vars(copy.twin).get("ct_decompress_hook")) is not None:
            _upstream.forward_pre_hooks(copy.twin).pop(hook.id, None)
        _without_offloading(copy.twin)
        super().adapt(copy, run)

    def run(self, private: Any, x: Tensor) -> object:
        _decompress(private)
        del private.forward  # It is bound to the user's module.
        _library("quantization.lifecycle.forward").set_forward_quantized(private)
        try:
            return private.forward(x)
        finally:
            del private.forward  # Or the floats would wait for the garbage collector.

    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        with untraced():
            module = _without_offloading(shallow_copy(layer.module))
        is_enabled = getattr(module, "quantization_enabled", True) or _is_stored_as_codes(module)
        if module.quantization_scheme.weights is not None and is_enabled:
            weight, dtype = _weight(layer)
            vars(module)["weight"] = dequantize_weight(weight).to(x.dtype if x.is_floating_point() else dtype)
        return _quantized(module, type(module).forward(module, _quantized(module, x, "input")), "output")


SOURCE = CompressedTensors()
