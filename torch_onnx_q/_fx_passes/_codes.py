"""These passes keep activations as integer codes between the layers that compute."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._tolerance import update_checkpoints
from torch_onnx_q._graph._aten_views import CONVOLUTIONS_PADDED_BY_NAME, Clamp, Join, WeightedLayer
from torch_onnx_q._graph._fx_nodes import RESHAPES, aten, calls, dtype_of, only_user, shape_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import ClipCodes, Dequantize, DequantizeBlocks, Quantize, named_arguments, quantizer_of

# These give the same values whether they run before or after dequantization.
_MOVES = (
    *(*RESHAPES, aten.permute.default, aten.t.default),
    *(aten.transpose.int, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default),
)
_PADS = (aten.pad.default, aten.constant_pad_nd.default)
_CLAMPS = (aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.clamp.default)


def use_unsigned_activations(context: Context) -> None:
    """Turn int8 activations into uint8 ones, by adding 128 to the zero points of a quantizer and its dequantizers.

    The values are the same, and x86 runtimes have fast kernels for unsigned activations only.
    """
    program = context.program
    for node in context.nodes(_ops.quantize, _ops.quantize_blocks):
        quantizer = quantizer_of(node)
        assert quantizer is not None
        inverse = Dequantize if isinstance(quantizer, Quantize) else DequantizeBlocks
        users = [user for user in node.users if user.target is not aten.sym_size.int]
        readers = [reader for user in users if (reader := inverse.match(user)) and reader.codes is node]
        if quantizer.dtype != torch.int8 or len(readers) < len(users):
            continue
        if _may_be_fractional(quantizer.zero_point):  # Its sum is truncated towards zero, which a shift would move.
            continue
        shifted = _shifted(program, node, quantizer.zero_point)
        quantizer.update(zero_point=shifted, low=quantizer.low + 128, high=quantizer.high + 128, dtype=torch.uint8)
        with program.fake_mode:
            node.meta["val"] = torch.empty(shape_of(node), dtype=torch.uint8)
        for reader in readers:
            is_shared = reader.zero_point is quantizer.zero_point
            reader.update(zero_point=shifted if is_shared else _shifted(program, reader.node, reader.zero_point))


def _shifted(program: Program, anchor: fx.Node, zero_point: fx.Node | int | None) -> fx.Node | int:
    if isinstance(zero_point, int):
        return zero_point + 128
    if zero_point is None:
        return program.constant(torch.tensor(128, dtype=torch.uint8), "zero_point_128")
    wide = program.cast(anchor, zero_point, torch.float32 if _may_be_fractional(zero_point) else torch.int32)
    return program.call(anchor, aten.add.Tensor, wide, 128)


def _may_be_fractional(zero_point: object) -> bool:
    return isinstance(zero_point, fx.Node) and zero_point.meta["val"].is_floating_point()


def use_16_bit_codes(context: Context) -> None:
    """Narrow int32 codes that only dequantizers read to 16 bits if they fit, which QuantizeLinear can write."""
    for quantizer in context.views(Quantize):
        node, limits = quantizer.node, (quantizer.low, quantizer.high, quantizer.zero_point)
        fitting = [dtype for dtype in (torch.uint16, torch.int16) if _holds(dtype, limits)]
        readers = [Dequantize.match(user) for user in node.users if user.target is not aten.sym_size.int]
        if quantizer.dtype != torch.int32 or not fitting:
            continue
        if all(reader is not None and _holds(fitting[0], [reader.zero_point]) for reader in readers):
            quantizer.update(dtype=fitting[0])
            with context.program.fake_mode:
                node.meta["val"] = torch.empty(shape_of(node), dtype=fitting[0])


def shift_codes(program: Program, quantizer: Quantize, shift: int, dtype: torch.dtype) -> None:
    """Shift a quantizer's codes and zero point alike, if they then fit `dtype` and only dequantizers read them."""
    node, limits = quantizer.node, (quantizer.low + shift, quantizer.high + shift, quantizer.zero_point + shift)
    users = [user for user in node.users if user.target is not aten.sym_size.int]
    readers = [reader for user in users if (reader := Dequantize.match(user))]
    if len(readers) < len(users) or not _holds(dtype, [*limits, *(reader.zero_point + shift for reader in readers)]):
        return
    quantizer.update(low=limits[0], high=limits[1], zero_point=limits[2], dtype=dtype)
    with program.fake_mode:
        node.meta["val"] = torch.empty(shape_of(node), dtype=dtype)
    update_checkpoints(node, shift=shift)
    for reader in readers:
        reader.update(zero_point=reader.zero_point + shift)


def _holds(dtype: torch.dtype, numbers: Iterable[int]) -> bool:
    return all(torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max for number in numbers)


def keep_codes(context: Context) -> None:
    """Move dequantizers later and quantizers earlier.

    move(dequantize(q))   ->  dequantize(move(q))       for reshapes, slices, max pools and a layer's padding
    quantize(clamp(x))    ->  quantize(x), in a narrower range
    quantize(move(x))     ->  move(quantize(x))         so that a layer meets its quantizer
    quantize(dequantize(q)) with the same parameters  ->  q, clamped if the range is narrower
    """
    program = context.program
    for node in context.nodes(*_MOVES, *_CLAMPS, *_PADS, _ops.quantize):
        if quantizer := Quantize.match(node):
            _simplify_quantize(context, quantizer)
        elif (source := Dequantize.match(source_of(node))) and _is_activation(program, source.codes):
            codes = _on_codes(program, node, source)
            if codes is not None:
                program.replace(node, program.call_on(node, source.node, codes))


def quantize_before_joining(context: Context) -> None:
    """Replace quantize(cat(a, b)) by cat(quantize(a), quantize(b)), unless all are dequantized: runtimes fuse that."""
    program = context.program
    for join in context.views(Join):
        quantizer = Quantize.match(only_user(join.node))
        if quantizer is None or quantizer.dtype != torch.uint8 or all(map(Dequantize.match, join.tensors)):
            continue
        if any(dtype_of(part) != torch.float32 or program.computed(part) is not None for part in join.tensors):
            continue
        parts = [program.call(quantizer.node, _ops.quantize, part, *quantizer.settings) for part in join.tensors]
        program.replace(quantizer.node, program.call(quantizer.node, aten.cat.default, parts, join.axis))


def _is_activation(program: Program, codes: fx.Node) -> bool:
    return program.value(codes) is None and dtype_of(codes) in (torch.uint8, torch.int8)


def _bounds(node: fx.Node) -> tuple[float, float] | None:
    """Return the bounds of a clamp between two numbers, or None for any other node."""
    if calls(node, aten.relu.default):
        return 0.0, math.inf
    if calls(node, aten.relu6.default):
        return 0.0, 6.0
    clamp = Clamp.match(node)
    if clamp is None or isinstance(clamp.low, fx.Node) or isinstance(clamp.high, fx.Node):
        return None
    low = -math.inf if clamp.low is None else clamp.low
    high = math.inf if clamp.high is None else clamp.high
    return (low, high) if low <= high else None


def _on_codes(program: Program, node: fx.Node, source: Dequantize) -> fx.Node | None:
    if node.target in _MOVES:
        return program.call_on(node, node, source.codes)
    if node.target is aten.relu.default:  # Zero is always representable. Other bounds need not be.
        return _clamp_codes(program, node, source.codes, source.zero_point, torch.iinfo(dtype_of(source.codes)).max)
    if node.target in _PADS and calls(only_user(node), *WeightedLayer.operators):
        given = named_arguments(node)
        mode = given.get("mode", "constant")
        if not given["value"]:
            code = source.zero_point if mode == "constant" else None
            return program.call(node, aten.pad.default, source.codes, given["pad"], mode, code)
    return None


def _range_of(codes: fx.Node) -> tuple[int, int]:
    while calls(codes, *_MOVES):
        codes = source_of(codes)
    if limited := Quantize.match(codes) or ClipCodes.match(codes):
        return limited.low, limited.high
    info = torch.iinfo(dtype_of(codes))
    return info.min, info.max


def _clamp_codes(program: Program, anchor: fx.Node, codes: fx.Node, low: int, high: int) -> fx.Node:
    least, most = _range_of(codes)
    if low <= least and most <= high:
        return codes
    return program.call(anchor, _ops.clip_codes, codes, low, high)


def _simplify_quantize(context: Context, quantizer: Quantize) -> None:
    program, node = context.program, quantizer.node
    while quantizer.x.target not in context.user_operators and (bounds := _bounds(quantizer.x)) is not None:
        clamp = quantizer.x
        low, high = _ops.quantize(torch.tensor(bounds), *quantizer.settings).tolist()
        quantizer = quantizer.update(x=source_of(clamp), low=low, high=high)
        program.prune(clamp)
    x, source = quantizer.x, Dequantize.match(quantizer.x)
    if source is not None and _same_qparams(source, quantizer):
        program.replace(node, _clamp_codes(program, node, source.codes, quantizer.low, quantizer.high))
    elif calls(x, *_MOVES) and x.target is not aten.expand.default and only_user(x) is node and _follows_layer(x):
        earlier = program.call(x, _ops.quantize, source_of(x), *quantizer.settings)
        program.replace(node, program.call_on(node, x, earlier))
        _simplify_quantize(context, Quantize.of(earlier))


def _same_qparams(source: Dequantize, quantizer: Quantize) -> bool:
    same_scale = np.float32(source.scale) == np.float32(quantizer.scale)
    return bool(same_scale) and source.zero_point == quantizer.zero_point and dtype_of(source.codes) == quantizer.dtype


def _follows_layer(node: fx.Node) -> bool:
    while calls(node, *_MOVES, *_CLAMPS) and only_user(node):
        node = source_of(node)
    return only_user(node) is not None and calls(node, *WeightedLayer.operators, *CONVOLUTIONS_PADDED_BY_NAME)
