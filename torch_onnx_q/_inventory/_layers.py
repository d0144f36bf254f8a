"""This module reads from a captured program how each of its layers is quantized."""

import dataclasses
import enum
import functools
import math
from collections.abc import Collection

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    aten,
    calls,
    dtype_of,
    example_size,
    holds_codes,
    is_float8,
    is_float_cast,
    module_path,
    shape_of,
    source_of,
)
from torch_onnx_q._graph._layer_calls import LayerCall, elements_of, layer_calls, packed_source, rounds_its_weight
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import ROUNDS_TO, keeps_qparams, rounding_behind
from torch_onnx_q._graph._weights import DEQUANTIZERS, dynamic_weight, read_weight
from torch_onnx_q._ops._affine import along
from torch_onnx_q._ops._elements import element_of
from torch_onnx_q._ops._views import (
    Dequantize,
    DynamicLinear,
    Labelled,
    Recurrence,
    dequantizer_of,
    quantizer_of,
)
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._text._log import tolerated

ADVICE = "docs/libraries.md lists the ways to quantize that are recognised."


class Suspicion(enum.StrEnum):
    """A `Suspicion` says why a layer looks quantized, although it is float in the file. Its value is the warning."""

    NONE = ""
    UNPACKED = (
        "A layer makes its weight from stored integers or 8-bit floats, in a way that is not recognised as "
        f"quantization. The file keeps them as they are, but unpacks them to float and runs no integer kernel. {ADVICE}"
    )
    ROUNDED_WEIGHT = (
        "A layer rounds its weight, in a way that is not recognised as quantization. The file stores and multiplies "
        f"floats. {ADVICE}"
    )
    ROUNDED_INPUT = (
        "A layer rounds its input, in a way that is not recognised as quantization. The file multiplies "
        f"floats. {ADVICE}"
    )


@dataclasses.dataclass(frozen=True)
class Layer:
    """A `Layer` describes a layer with a weight, and how it is quantized."""

    module: str
    kind: str
    weights: str
    activations: str
    parameters: int
    is_quantized: bool = False
    suspicion: Suspicion = Suspicion.NONE  # Why it looks quantized, if it is not.
    tensor: str = ""  # The name of the largest tensor that its weight is made from.

    @property
    def rounds_its_input(self) -> bool:
        return self.activations not in ("float", "none")


def find_layers(program: Program, decomposed: Collection[str]) -> list[Layer]:
    """Return the layers of a captured program. A layer that is called twice is listed once.

    The modules in `decomposed` are known to be quantized, although they use no primitive.
    """
    layers: dict[tuple[str, str], Layer] = {}
    for call in layer_calls(program):
        module, tensor = module_path(call.node), program.name(call.largest)
        if (module, tensor) not in layers:
            layer = _describe(program, call, module in decomposed)
            layers[module, tensor] = dataclasses.replace(layer, tensor=tensor)
    return list(layers.values())


def _describe(program: Program, call: LayerCall, is_decomposed: bool) -> Layer:
    node, largest, size = call.node, call.stored[call.largest], elements_of(call.weight)
    dtype = str(largest.dtype).removeprefix("torch.")
    layer = functools.partial(Layer, module_path(node), call.kind, activations=_activations(program, call))
    is_on_integers = is_decomposed or node.target in (_ops.dynamic_linear, _ops.recurrence, aten._int_mm.default)
    if holds_codes(largest) and (is_on_integers or any(calls(step, *DEQUANTIZERS) for step in call.steps)):
        weight = _weight_of(program, call) or _likely_weight(call)
        return layer(weight.scheme(), parameters=math.prod(weight.shape), is_quantized=True)

    if (packed := packed_source(call)) is not None:
        dtype = str(packed.dtype).removeprefix("torch.")
        return layer(f"{dtype}, not recognised", parameters=size, suspicion=Suspicion.UNPACKED)
    if rounds_its_weight(program, call):
        return layer(dtype, parameters=size, suspicion=Suspicion.ROUNDED_WEIGHT)
    if call.kind != "embedding" and rounding_behind(program, call.x) is not None:
        return layer(dtype, parameters=size, suspicion=Suspicion.ROUNDED_INPUT)
    result = _upstream.pytree.tree_leaves(node.meta["val"])[0]
    is_stored_narrower = largest.dtype == torch.float16 and result.dtype == torch.float32
    return layer(dtype, parameters=largest.numel(), is_quantized=is_stored_narrower)


def _weight_of(program: Program, call: LayerCall) -> Weight | None:
    dynamic = DynamicLinear.match(call.node) or Recurrence.match(call.node)
    if dynamic is not None and dynamic.scale is not None:
        return dynamic_weight(program, dynamic)
    dequantizers = (step for step in reversed(call.steps) if calls(step, *DEQUANTIZERS))
    node = next((step for step in dequantizers if call.largest in ancestry(step)), None)
    weight = None
    with tolerated("a weight's parameters cannot be read for its scheme", Unsupported):  # A pass will refuse it.
        weight = None if node is None else read_weight(node, "", program.computed)
    shape = tuple(map(example_size, shape_of(call.weight)))
    if weight is not None and math.prod(shape) == math.prod(weight.shape) and sorted(shape) != sorted(weight.shape):
        return dataclasses.replace(weight, reshaped_to=shape)  # It is dequantized as a list of groups.
    return weight


def _likely_weight(call: LayerCall) -> Weight:
    """Guess a weight that no primitive describes: its scales are the largest float tensor beside the codes."""
    codes = call.stored[call.largest]
    floats = [tensor for tensor in call.stored.values() if tensor is not codes and tensor.is_floating_point()]
    scale = max(floats, key=Tensor.numel, default=torch.ones(()))
    if scale.dim() == codes.dim() and all(count and size % count == 0 for size, count in zip(codes.shape, scale.shape)):
        return Weight.affine("", codes, scale, None)
    if scale.numel() in codes.shape[:2]:
        return Weight.affine("", codes, scale.reshape(along(codes.shape.index(scale.numel()), codes.dim())), None)
    flat = Weight.affine("", codes.flatten(), scale.flatten(), None)
    return dataclasses.replace(flat, reshaped_to=tuple(codes.shape))


def _activations(program: Program, call: LayerCall) -> str:
    if call.kind == "embedding":
        return "none"
    dynamic = DynamicLinear.match(call.node) or Recurrence.match(call.node)
    if dynamic is not None and dynamic.scale is not None:
        return "dynamic, 7 bits" if dynamic.levels == 127 else "dynamic, 8 bits"
    source = call.x
    while isinstance(source, fx.Node) and (keeps_qparams(source) or is_float_cast(source) or Labelled.match(source)):
        source = source_of(source)
    if (dequantizer := dequantizer_of(source)) is not None:
        is_static = isinstance(dequantizer, Dequantize) or program.value(dequantizer.scale) is not None
        return f"{'static' if is_static else 'dynamic'}, {_bits_of_codes(dequantizer.codes)} bits"
    rounding = rounding_behind(program, source)
    if rounding is None:
        return "float"
    if is_float8(dtype_of(rounding)):
        return element_of(dtype_of(rounding)).name
    return rounding.meta.get("custom", {}).get(ROUNDS_TO, "rounded in float")


def _bits_of_codes(codes: fx.Node) -> int:
    """Return the bits of an activation's codes. A reduced range still counts as 8 bits."""
    while marker := Labelled.match(codes):
        codes = marker.x
    quantizer = quantizer_of(codes)
    bits = 8 if quantizer is None else (quantizer.high - quantizer.low).bit_length()
    return 8 if bits == 7 else bits
