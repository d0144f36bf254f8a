"""torchao's operators, and layers on its tensor subclasses. None of this imports torchao."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_onnx_q import _ops
from torch_onnx_q._capture_strategies import _subclasses
from torch_onnx_q._capture_strategies._calls import operator_name
from torch_onnx_q._capture_strategies._operators._decomposed import choose_affine, choose_symmetric, dequantize_blocks
from torch_onnx_q._capture_strategies._operators._fake_quantize import code_type
from torch_onnx_q._capture_strategies._table import Check, When, operator, unchecked
from torch_onnx_q._capture_strategies._trace import current, untraced
from torch_onnx_q._capture_strategies._unknown_subclasses import by_own_decomposition
from torch_onnx_q._capture_strategies._values import dequantize_weight, name_of, to_codes
from torch_onnx_q._errors import Unsupported
from torch_onnx_q._graph._fx_nodes import is_always_one

_WEIGHT_ONLY = "MatMul on stored codes, or MatMulNBits"


def code_limits(dtype: Any, low: int | None = None, high: int | None = None) -> tuple[int, int]:
    """Of `torch.int4` and its kin, or of torchao's own `INT4`, unless they are given."""
    name = str(dtype).lower()
    bits = int(name.rpartition("int")[2])
    lowest = 0 if "uint" in name else -(2 ** (bits - 1))
    return lowest if low is None else low, lowest + 2**bits - 1 if high is None else high


def _block_counts(x: Tensor, block: Sequence[Any]) -> list[Any]:
    return [
        size if is_always_one(step) else 1 if statically_known_true(size == step) else size // step
        for size, step in zip(x.shape, block)
    ]


def _block_ranges(x: Tensor, block: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The smallest and largest value of each block, with the rank of `x`."""
    counts = _block_counts(x, block)
    whole = [axis for axis, count in enumerate(counts) if is_always_one(count)]
    if all(axis in whole or statically_known_true(step == 1) for axis, step in enumerate(block)):
        return (x.amin(whole, keepdim=True), x.amax(whole, keepdim=True)) if whole else (x, x)
    split, inner = x.reshape([n for pair in zip(counts, block) for n in pair]), list(range(1, 2 * x.dim(), 2))
    return split.amin(inner), split.amax(inner)


@unchecked("torchao::choose_qparams_affine", "ReduceMin, ReduceMax and arithmetic", folds=True)
def _choose(x: Tensor, mapping: str, block: Any, dtype: Any, low: Any, high: Any, eps: Any, *rest: Any) -> Any:
    scale_type, zero_point_type, keepdim = rest
    scale, zero_point = choose(x, mapping, block, *code_limits(dtype, low, high), eps)
    shape = [count for count in scale.shape if keepdim or not is_always_one(count)]
    return scale.reshape(shape).to(scale_type or x.dtype), zero_point.expand_as(scale).reshape(shape).to(
        zero_point_type or torch.int32
    )


def choose(x: Tensor, mapping: str, block: Any, low: int, high: int, eps: float | None) -> tuple[Tensor, Tensor]:
    eps = torch.finfo(x.dtype).smallest_normal if eps is None else eps
    smallest, largest = _block_ranges(x, block)
    if mapping == "ASYMMETRIC":
        return choose_affine(smallest, largest, low, high, eps)
    if mapping == "SYMMETRIC":
        scale = choose_symmetric(smallest, largest, low, high, eps)
    else:
        scale = torch.maximum(smallest / float(low), largest / float(high)).clamp(min=eps)
    return scale, torch.scalar_tensor(int((low + high + 1) / 2))


@operator("torchao::quantize_affine", "Mul, Round, Add, Clip", folds=True)
def _quantize(x: Tensor, block: Any, scale: Tensor, zero_point: Any, dtype: Any, low: Any, high: Any) -> Tensor:
    shape, (low, high) = _block_counts(x, block), code_limits(dtype, low, high)
    stored_type = dtype if dtype in (torch.int8, torch.uint8, torch.int16, torch.int32) else code_type(low, high)
    return to_codes(
        x, scale.reshape(shape), 0 if zero_point is None else zero_point.reshape(shape), low, high, stored_type
    )


@unchecked("torchao::dequantize_affine", "Cast, Sub, Mul, or an integer kernel")
def _dequantize(codes: Tensor, block: Any, scale: Tensor, zero_point: Tensor | None, *rest: Any) -> Tensor:
    return dequantize_blocks(codes, scale, zero_point, _block_counts(codes, block), rest[-1])


def round_trip(x: Tensor, recipe: _subclasses.ActivationRecipe) -> Tensor:
    """`x` quantized and dequantized, which later passes join with the weight into an integer matmul."""
    if recipe.scale is not None:
        scale, zero_point = recipe.scale, recipe.zero_point
    else:
        block = [*[1] * (x.dim() - 1), x.shape[-1]] if recipe.per_token else x.shape
        scale, zero_point = choose(x, recipe.mapping, block, recipe.low, recipe.high, recipe.eps)
        zero_point = zero_point.to(torch.int8) if recipe.mapping == "ASYMMETRIC" else None
    if not isinstance(scale, Tensor):
        return _ops.dequantize(to_codes(x, scale, zero_point, recipe.low, recipe.high, torch.int8), scale, zero_point)
    codes = _ops.quantize_blocks(x, scale, zero_point, recipe.low, recipe.high, torch.int8)
    return _ops.dequantize_blocks(codes, scale, zero_point, None)


@operator(
    "linear conv2d", f"{_WEIGHT_ONLY}. With int8 activations: MatMulInteger", when=When.SUBCLASS, check=Check.BOTH_ENDS
)
def _layer(
    func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any, **named: Any
) -> Tensor:
    parts = _subclasses.take_apart(weight)
    if parts is None:
        return by_own_decomposition(func, input, weight, bias, *settings, **named)
    if parts.drops_zero_point and operator_name(func) == "aten::linear":
        raise Unsupported(
            "torchao's own kernel leaves out a zero point of this layer, so the model that you validated is broken. "
            "Quantize its weight symmetrically, and give a zero point to asymmetric activations only."
        )
    x = input.float() if parts.input_scale is None else input.float() * parts.input_scale()
    x = x if parts.activation is None else round_trip(x, parts.activation)
    return func(x, parts.values(), None if bias is None else bias.float(), *settings, **named).to(input.dtype)


@operator("embedding", "Gather of packed rows, or GatherBlockQuantized", when=When.SUBCLASS)
def _embedding(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _subclasses.with_float_weights(func, args, kwargs, activations_matter=False)


@operator("_weight_int4pack_mm_for_cpu quantized::int4mm_packed_weight_cpu", _WEIGHT_ONLY, check=Check.BOTH_ENDS)
def _int4_matmul(x: Tensor, packed: Tensor, group: Any, scales_and_offsets: Tensor) -> Tensor:
    trace, name = current(), name_of(packed)
    real: list[Any] = [
        trace.constant(value) if isinstance(value, Tensor) else value for value in (packed, group, scales_and_offsets)
    ]
    if any(value is None for value in real):
        raise Unsupported("Its weight depends on the model's inputs.")
    with untraced():
        weight = _subclasses.unpack_int4(name, real[0], int(real[1]), real[2])
    return torch.nn.functional.linear(x.float(), dequantize_weight(weight)).to(x.dtype)


@operator("_weight_int8pack_mm", _WEIGHT_ONLY, check=Check.BOTH_ENDS)
def _int8_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch.nn.functional.linear(x.float(), _ops.dequantize_blocks(codes, scales[:, None], None, None)).to(x.dtype)
