"""This module stores weights in ONNX's narrow types under DequantizeLinear, a form that compilers keep compressed."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import aten, is_float8
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import store_weight
from torch_onnx_q._ops._affine import bits_of, spread
from torch_onnx_q._ops._elements import E2M1, Int, element_of
from torch_onnx_q._ops._native import to_nibbles
from torch_onnx_q._ops._weight import Weight

_BYTES = (torch.int8, torch.uint8)


def is_integer(weight: Weight) -> bool:
    return weight.element.levels is None and weight.code_type in _BYTES


def width_of(weight: Weight) -> int:
    """Return the bits of the weight's native type. TensorRT takes no odd count of 4-bit codes."""
    if weight.element is E2M1:
        return 4
    is_narrow = is_integer(weight) and (weight.packed_width is not None or bits_of(weight.stored) <= 4)
    return 4 if is_narrow and math.prod(weight.sizes) % 2 == 0 else 8


def lowest_opset(weight: Weight) -> int:
    return 23 if weight.element is E2M1 else 21


def has_native_codes(weight: Weight) -> bool:
    """Tell whether the codes have an ONNX type, and lie in even blocks in their own order."""
    is_native = is_integer(weight) or weight.element is E2M1 or is_float8(weight.code_type)
    is_even = all(step and size % step == 0 for size, step in zip(weight.sizes, weight.block))
    return is_native and is_even and weight.order is None


def is_symmetric(weight: Weight) -> bool:
    return weight.zero_point is None and weight.offset is None


def has_whole_zero_points(weight: Weight) -> bool:
    """Tell whether DequantizeLinear can take the zero points, which must fit the type of the codes."""
    zeros, bits = weight.zero_point, width_of(weight)
    if zeros is None or weight.offset is not None or not is_integer(weight):
        return is_symmetric(weight)
    low = -(2 ** (bits - 1)) if weight.code_type.is_signed else 0
    return torch.equal(zeros.float(), zeros.float().round().clamp(low, low + 2**bits - 1))


def _middle(weight: Weight) -> int:
    """Return the middle of the range of unsigned integer codes."""
    own_bits = weight.element.bits if isinstance(weight.element, Int) else 8
    return 2 ** (min(own_bits, width_of(weight)) - 1)


def is_centred(weight: Weight) -> bool:
    """Tell whether `signed` would take away the weight's zero points."""
    if not is_integer(weight) or weight.code_type.is_signed or weight.zero_point is None:
        return False
    return bool((weight.zero_point == _middle(weight)).all())


def signed(weight: Weight) -> Weight:
    """Return the same values, with unsigned integer codes moved down by half their range."""
    if not is_integer(weight) or weight.code_type.is_signed:
        return weight
    middle = _middle(weight)  # Codes far from zero would amplify an input's rounding.
    codes = (weight.codes - middle).view(torch.int8)  # The difference wraps around, as two's complement does.
    zeros = torch.zeros([1] * codes.dim()) if weight.zero_point is None else weight.zero_point.float()
    zeros = zeros - middle
    zeros = zeros.to(torch.int8) if torch.equal(zeros.to(torch.int8).float(), zeros) else zeros
    changes = {"element": Int(8, signed=True), "packed_width": None, "zero_point": zeros if zeros.any() else None}
    return dataclasses.replace(weight, stored=codes, **changes)  # type: ignore[arg-type]


def unsigned(weight: Weight) -> Weight:
    """Return the same values, with signed codes moved up by half their type's range. Zero points must be whole."""
    if not weight.code_type.is_signed or weight.zero_point is None:
        return weight
    middle = 2 ** (width_of(weight) - 1)
    codes, zeros = (part.to(torch.int8).view(torch.uint8) + middle for part in (weight.codes, weight.zero_point))
    return dataclasses.replace(weight, stored=codes, element=Int(8, signed=False), packed_width=None, zero_point=zeros)


def transposed(weight: Weight) -> Weight:
    """Return the transpose of a weight with two axes."""
    zero_point, offset = (None if part is None else part.T for part in (weight.zero_point, weight.offsets))
    scale = transposed(weight.scale) if isinstance(weight.scale, Weight) else weight.scale.T
    element = element_of(weight.code_type) if is_integer(weight) else weight.element
    return Weight(weight.name, weight.codes.T, element, weight.block[::-1], scale, zero_point, offset)


def _layout(weight: Weight, block: Sequence[int]) -> tuple[list[int], int]:
    """Return the shape that DequantizeLinear takes parameters in, and their axis."""
    counts = [size // step for size, step in zip(weight.sizes, block)]
    divided = [axis for axis, count in enumerate(counts) if count > 1]
    if not divided:
        return [], 0
    if len(divided) == 1 and block[divided[0]] == 1:
        return [counts[divided[0]]], divided[0]
    axis = max(range(len(counts)), key=lambda axis: (block[axis] > 1, counts[axis] > 1, block[axis]))
    return [counts[axis] if index == axis else size for index, size in enumerate(weight.sizes)], axis


def _in_shape(parameter: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) < 2:
        return parameter.flatten().expand(math.prod(shape)).reshape(shape).contiguous()
    return spread(parameter, torch.Size(shape)).expand(*shape).contiguous()


def _stored(program: Program, weight: Weight) -> tuple[fx.Node, str, list[int]]:
    bits = width_of(weight)
    element = Int(bits, weight.code_type.is_signed) if is_integer(weight) else weight.element
    codes = to_nibbles(weight.codes) if bits == 4 else weight.codes.contiguous()
    return program.constant(codes, weight.name), element.name, list(weight.sizes)


def store_natively(
    program: Program, anchor: fx.Node, weight: Weight, dtype: torch.dtype, block: Sequence[int] | None = None
) -> fx.Node:
    """Store a weight with native codes and whole zero points, and return its values. `block` may divide its own."""
    shape, axis = _layout(weight, block or weight.block)
    if isinstance(weight.scale, Weight) and list(weight.scale.shape) == shape:
        scale = _nested_scale(program, anchor, weight.scale)
    else:
        scale = program.constant(_in_shape(weight.scales, shape), weight.part("scale"))
    zeros = None
    if weight.zero_point is not None:
        codes = _in_shape(weight.zero_point.to(weight.code_type), shape)
        zeros = program.constant(to_nibbles(codes) if width_of(weight) == 4 else codes, weight.part("zero_point"))
    parameters = program.cast(anchor, scale, dtype), zeros, axis
    values = program.call(anchor, _ops.dequantize_native, *_stored(program, weight), *parameters)
    if weight.reshaped_to is None:
        return values
    return program.call(anchor, aten.reshape.default, values, list(weight.reshaped_to))


def _nested_scale(program: Program, anchor: fx.Node, scale: Weight) -> fx.Node:
    if has_native_codes(scale) and is_symmetric(scale):
        return store_natively(program, anchor, scale, torch.float32)
    return store_weight(program, anchor, dataclasses.replace(scale, stored=scale.stored.contiguous()))


def as_plain_numbers(program: Program, anchor: fx.Node, codes: Tensor, name: str) -> fx.Node:
    """Return codes in float32, dequantized from signed native ones with a scale of 1."""
    weight = signed(Weight.of(name, codes, 1.0))
    unit, shift = program.constant(torch.ones(()), "unit_scale"), weight.zero_point
    values = program.call(anchor, _ops.dequantize_native, *_stored(program, weight), unit, None, 0)
    return values if shift is None else program.call(anchor, aten.sub.Tensor, values, float(shift))
