"""These functions translate quantization and dequantization."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from torch_onnx_q import _ops
from torch_onnx_q._graph._onnx_graph import Builder, described, sizes_of, type_of
from torch_onnx_q._ops._affine import SMALLEST_DYNAMIC_SCALE
from torch_onnx_q._torchlib._registry import translates

FLOAT, DOUBLE, UINT8, INT8 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.UINT8, ir.DataType.INT8
_Quantized = tuple[ir.Value, ir.Value, ir.Value]  # Codes, scale and zero point.
_NATIVE_CODES = (UINT8, INT8, ir.DataType.UINT16, ir.DataType.INT16, ir.DataType.FLOAT8E4M3FN)
_ONE = np.float32(1)


def is_single(value: ir.Value) -> bool:
    return all(size == 1 for size in sizes_of(value))


def as_scalar(op: Builder, value: ir.Value) -> ir.Value:
    if value.shape is not None and len(value.shape) == 0:
        return value
    return described(op.Reshape(value, []), value.dtype, [])


def _narrow(op: Builder, codes: ir.Value, low: int, high: int, dtype: ir.DataType) -> ir.Value:
    """Clip codes to a range. Clipping after QuantizeLinear, and not before, leaves the layer in front fusable."""
    info = np.iinfo(dtype.numpy())
    return codes if (low, high) == (info.min, info.max) else op.Clip(codes, info.dtype.type(low), info.dtype.type(high))


def _round_and_cast(
    op: Builder, steps: ir.Value, zero_point: ir.Value | int | None, low: int, high: int, dtype: ir.DataType
) -> ir.Value:
    wide = DOUBLE if max(high, -low) > 2**24 else FLOAT  # float32 cannot hold the limits of int32.
    codes = op.Round(steps) if wide == FLOAT else op.Cast(op.Round(steps), to=int(wide))
    if zero_point is not None:
        codes = op.Add(codes, op.cast(op.value(zero_point), wide))
    is_fractional = isinstance(zero_point, ir.Value) and not type_of(zero_point).is_integer()
    if dtype in (UINT8, INT8) and not is_fractional:  # One pass that clips and casts. It rounds, where Cast truncates.
        return _narrow(op, op.QuantizeLinear(codes, _ONE, dtype.numpy().type(0)), low, high, dtype)
    return op.Cast(op.Clip(codes, wide.numpy().type(low), wide.numpy().type(high)), to=int(dtype))


@translates(_ops.quantize)
def quantize(
    op: Builder, x: ir.Value, scale: float, zero_point: int, low: int, high: int, dtype: ir.DataType
) -> ir.Value:
    if dtype not in _NATIVE_CODES:
        return _round_and_cast(op, op.Mul(x, _ONE / np.float32(scale)), zero_point or None, low, high, dtype)
    if dtype.bitwidth == 16 and high - low < 2**16 - 1:  # Runtimes have no Clip for such codes.
        x = op.Clip(x, *(np.float32(code - zero_point) * np.float32(scale) for code in (low, high)))
    codes = op.QuantizeLinear(x, np.float32(scale), dtype.numpy().type(zero_point))
    return _narrow(op, codes, low, high, dtype) if dtype in (UINT8, INT8) else codes


@translates(_ops.clip_codes)
def clip_codes(op: Builder, codes: ir.Value, low: int, high: int) -> ir.Value:
    return op.Clip(codes, type_of(codes).numpy().type(low), type_of(codes).numpy().type(high))


@translates(_ops.dequantize)
def dequantize(op: Builder, codes: ir.Value, scale: float, zero_point: int) -> ir.Value:
    if codes.dtype in _NATIVE_CODES:
        return op.DequantizeLinear(codes, np.float32(scale), type_of(codes).numpy().type(zero_point))
    values = op.cast(codes, FLOAT)
    return op.Mul(op.Sub(values, np.float32(zero_point)) if zero_point else values, np.float32(scale))


def _by_block(
    op: Builder,
    x: ir.Value,
    shape: Sequence[object],
    parameters: Sequence[ir.Value | None],
    compute: Callable[..., ir.Value],
) -> ir.Value:
    """Run `compute` with each group of `x` on an axis of its own, so that the parameters broadcast."""
    counts = {
        axis: count
        for parameter in parameters
        if parameter is not None and len(sizes_of(parameter)) == len(shape)
        for axis, count in enumerate(sizes_of(parameter))
        if isinstance(count, int) and count != 1 and count != shape[axis]
    }
    if not counts:
        return compute(x, *parameters)
    first = min(counts)
    kept = [0] * first  # Reshape copies the size of an axis given as 0.
    tail = [size if isinstance(size, int) else -1 for size in shape[first:]]
    split = []
    for axis, size in enumerate(tail, first):
        if axis in counts:
            split += [counts[axis], size // counts[axis] if size > 0 else -1]
        else:
            split.append(size)
    inner = [axis + order + 1 for order, axis in enumerate(sorted(counts))]

    def widened(parameter: ir.Value | None) -> ir.Value | None:
        if parameter is None or not sizes_of(parameter):
            return parameter
        return described(op.Unsqueeze(parameter, inner), parameter.dtype)

    spread = list(map(widened, parameters))
    return op.Reshape(compute(op.Reshape(x, kept + split), *spread), kept + tail)


@translates(_ops.quantize_blocks)
def quantize_blocks(
    op: Builder, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, low: int, high: int, dtype: ir.DataType
) -> ir.Value:
    whole_number = zero_point is None or (is_single(zero_point) and type_of(zero_point).is_integer())

    def compute(x: ir.Value, scale: ir.Value, zeros: ir.Value | None) -> ir.Value:
        # PyTorch multiplies by the reciprocal. Symmetric ranges put the largest value on a tie, where that shows.
        # The signs keep ONNX Runtime from turning this back into a division.
        steps = op.Mul(x, op.Div(-_ONE, op.Neg(op.cast(scale, FLOAT))))
        if not whole_number or dtype not in (UINT8, INT8):
            return _round_and_cast(op, steps, zeros, low, high, dtype)
        shared = dtype.numpy().type(0) if zero_point is None else op.cast(as_scalar(op, zero_point), dtype)
        return _narrow(op, op.QuantizeLinear(steps, _ONE, shared), low, high, dtype)

    return _by_block(op, x, sizes_of(x), [scale, zero_point], compute)


@translates(_ops.dequantize_blocks)
def dequantize_blocks(
    op: Builder, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None, offset: ir.Value | None
) -> ir.Value:
    """Dequantize without DequantizeLinear, which ONNX Runtime would join with a MatMul, quantizing its other input."""

    def compute(values: ir.Value, scale: ir.Value, zero_point: ir.Value | None, offset: ir.Value | None) -> ir.Value:
        values = values if zero_point is None else op.Sub(values, op.cast(zero_point, FLOAT))
        values = op.Mul(values, op.cast(scale, FLOAT))
        return values if offset is None else op.Add(values, op.cast(offset, FLOAT))

    return _by_block(op, op.cast(codes, FLOAT), sizes_of(codes), [scale, zero_point, offset], compute)


@translates(_ops.dequantize_channels)
def dequantize_channels(
    op: Builder, codes: ir.Value, scale: ir.Value, zero_point: ir.Value | None, axis: int
) -> ir.Value:
    parameters = [scale] if zero_point is None else [scale, zero_point]
    return op.DequantizeLinear(codes, *parameters, axis=axis if sizes_of(scale) else None)


@translates(_ops.quantize_dynamic)
def quantize_dynamic(
    op: Builder, x: ir.Value, levels: int, scale_of_zeros: bool, wide: ir.DataType = DOUBLE
) -> _Quantized:
    """Work in float64 like PyTorch: float32 changes a tenth of the scales, and zero points of symmetric ranges."""
    if levels == 0:
        codes, scale, zero_point = op.DynamicQuantizeLinear(x, outputs=3)
    else:
        # The upper end stays above zero so that an all-zero input divides by something.
        tiny = np.float32(1e-37)
        low = op.Cast(op.Min(op.ReduceMin(x, keepdims=0), np.float32(0)), to=int(wide))
        high = op.Cast(op.Max(op.ReduceMax(x, keepdims=0), tiny), to=int(wide))
        step = op.Div(op.Sub(high, low), wide.numpy().type(levels))
        zero_point = op.Cast(op.Round(op.Div(op.Neg(low), step)), to=int(UINT8))
        scale = op.Max(op.Cast(step, to=int(FLOAT)), np.float32(SMALLEST_DYNAMIC_SCALE))
        if scale_of_zeros:
            scale = op.Where(op.Less(step, wide.numpy().type(tiny)), np.float32(0.1), scale)
        codes = op.QuantizeLinear(x, scale, zero_point)
    return _described(codes, scale, zero_point)


def _described(codes: ir.Value, scale: ir.Value, zero_point: ir.Value) -> _Quantized:
    return described(codes, UINT8), described(scale, FLOAT, []), described(zero_point, UINT8, [])


def quantize_state(op: Builder, x: ir.Value, levels: int) -> _Quantized:
    """Do `quantize_dynamic` for a recurrence's step, where each node costs as much as its arithmetic.

    Only `codes - zero_point` reaches the result. So under `reduce_range`, where codes have room, any zero point
    that keeps them from going negative will do. The scale is float32, whose last bit matters less than the gates'.
    """
    if levels != 127:
        return quantize_dynamic(op, x, levels, False)
    with_zero = op.Pad(x, [0, 0, 0, 1])
    low, high = op.ReduceMin(with_zero, keepdims=0), op.ReduceMax(with_zero, keepdims=0)
    scale = op.Max(op.Div(op.Sub(high, low), np.float32(levels)), np.float32(SMALLEST_DYNAMIC_SCALE))
    zero_point = op.QuantizeLinear(op.Neg(low), scale)
    return _described(op.QuantizeLinear(x, scale, zero_point), scale, zero_point)


@translates(_ops.unpack)
def unpack(op: Builder, packed: ir.Value, bits: int, width: int, dtype: ir.DataType) -> ir.Value:
    """Look each byte up in a table. That works at every opset and after a Gather, and is folded at load.

    The table is computed in float, which is exact everywhere. OpenVINO's BitShift saturates and rounds.
    """
    every_byte = op.Unsqueeze(op.Range(np.float32(0), np.float32(256), _ONE), [1])
    shifted = op.Floor(op.Mul(every_byte, np.exp2(-np.arange(0, 8, bits, dtype=np.float32))))
    table = op.Mod(shifted, np.float32(2**bits), fmod=1)
    table = op.Cast(op.Sub(table, np.float32(2 ** (bits - 1))) if dtype == INT8 else table, to=int(dtype))
    stored = sizes_of(packed)[-1] * 8 // bits
    codes = op.Gather(table, op.Cast(packed, to=int(ir.DataType.INT32)))
    codes = op.Reshape(codes, [0] * (len(sizes_of(packed)) - 1) + [stored])
    return codes if stored == width else op.Slice(codes, [0], [width], [-1])
