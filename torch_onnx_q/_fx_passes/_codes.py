"""Passes that keep activations as integer codes between the layers that compute."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import RESHAPES, arguments, calls, only_user
from torch_onnx_q._graph._program import Program

aten = torch.ops.aten
# These give the same values whether they run before or after dequantization.
_MOVES = (
    *(*RESHAPES, aten.permute.default, aten.t.default),
    *(aten.transpose.int, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.expand.default),
    *(aten.slice.Tensor, aten.select.int, aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default),
)
_CLAMPS = (aten.relu.default, aten.relu6.default, aten.hardtanh.default, aten.clamp.default)


def use_unsigned_activations(context: Context) -> None:
    """quantize(x, z, int8) -> dequantize(z)  ->  quantize(x, z + 128, uint8) -> dequantize(z + 128)

    The values are the same, and x86 runtimes have fast kernels for unsigned activations only.
    """
    program = context.program
    if context.options.target == "tensorrt":
        return
    for node in context.nodes(_ops.quantize, _ops.quantize_blocks):
        x, scale, zero_point, low, high, dtype = arguments(node)
        inverse = _ops.dequantize if node.target is _ops.quantize else _ops.dequantize_blocks
        users = [user for user in node.users if user.target is not aten.sym_size.int]
        if dtype != torch.int8 or not all(user.target is inverse and user.args[0] is node for user in users):
            continue
        if _may_be_fractional(zero_point):  # Its sum is truncated towards zero, which a shift would move.
            continue
        node.args = (x, scale, _shifted(program, node, zero_point), low + 128, high + 128, torch.uint8)
        with program.fake_mode:
            node.meta["val"] = torch.empty(node.meta["val"].shape, dtype=torch.uint8)
        for user in users:
            user.update_arg(2, node.args[2] if user.args[2] is zero_point else _shifted(program, user, user.args[2]))


def _shifted(program: Program, anchor: fx.Node, zero_point: Any) -> Any:
    if isinstance(zero_point, int):
        return zero_point + 128
    if zero_point is None:
        return program.constant(torch.tensor(128, dtype=torch.uint8), "zero_point_128")
    wide = program.cast(anchor, zero_point, torch.float32 if _may_be_fractional(zero_point) else torch.int32)
    return program.call(anchor, aten.add.Tensor, wide, 128)


def _may_be_fractional(zero_point: object) -> bool:
    return isinstance(zero_point, fx.Node) and zero_point.meta["val"].is_floating_point()


def keep_codes(context: Context) -> None:
    """move(dequantize(q))  ->  dequantize(move(q))       for reshapes, slices and max pools
    quantize(clamp(x))    ->  quantize(x), in a narrower range
    quantize(move(x))     ->  move(quantize(x))         so that a layer meets its quantizer
    quantize(dequantize(q)) with the same parameters  ->  q, clamped if the range is narrower
    """
    program = context.program
    for node in context.nodes(*_MOVES, *_CLAMPS, _ops.quantize):
        if node.target is _ops.quantize:
            _simplify_quantize(context, node)
        elif calls(source := node.args[0], _ops.dequantize) and _is_activation(program, source):
            codes = _on_codes(program, node, *source.args)  # type: ignore[union-attr]
            if codes is not None:
                program.replace(node, program.call(node, _ops.dequantize, codes, *source.args[1:]))  # type: ignore


def _is_activation(program: Program, dequantize: Any) -> bool:
    codes = dequantize.args[0]
    return program.value(codes) is None and codes.meta["val"].dtype in (torch.uint8, torch.int8)


def _bounds(clamp: fx.Node) -> tuple[float, float] | None:
    if clamp.target in (aten.relu.default, aten.relu6.default):
        return 0.0, 6.0 if clamp.target is aten.relu6.default else math.inf
    _, low, high = arguments(clamp)
    if isinstance(low, fx.Node) or isinstance(high, fx.Node):
        return None
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return (low, high) if low <= high else None


def _on_codes(program: Program, node: fx.Node, codes: Any, scale: Any, zero_point: Any) -> fx.Node | None:
    if node.target in _MOVES:
        return program.call(node, node.target, codes, *node.args[1:], **node.kwargs)
    if node.target is aten.relu.default:  # Zero is always on the grid. Other bounds need not be.
        return _clamp_codes(program, node, codes, zero_point, torch.iinfo(codes.meta["val"].dtype).max)
    return None


def _known_range(codes: Any) -> tuple[int, int]:
    while calls(codes, *_MOVES):
        codes = codes.args[0]
    if calls(codes, _ops.quantize, _ops.clip_codes):
        return codes.args[3:5] if codes.target is _ops.quantize else codes.args[1:]
    info = torch.iinfo(codes.meta["val"].dtype)
    return info.min, info.max


def _clamp_codes(program: Program, anchor: fx.Node, codes: fx.Node, low: int, high: int) -> fx.Node:
    least, most = _known_range(codes)
    if low <= least and most <= high:
        return codes
    return program.call(anchor, _ops.clip_codes, codes, low, high)


def _simplify_quantize(context: Context, node: fx.Node) -> None:
    program = context.program
    x, scale, zero_point, low, high, dtype = arguments(node)
    while calls(x, *_CLAMPS) and x.target not in context.user_operators and (bounds := _bounds(x)) is not None:
        low, high = _ops.quantize(torch.tensor(bounds), scale, zero_point, low, high, dtype).tolist()
        clamp, x = x, x.args[0]
        node.args = (x, scale, zero_point, low, high, dtype)
        program.prune(clamp)
    if (
        calls(x, _ops.dequantize)
        and x.args[0].meta["val"].dtype == dtype
        and _same_grid(x.args[1:], (scale, zero_point))
    ):
        program.replace(node, _clamp_codes(program, node, x.args[0], low, high))
    elif calls(x, *_MOVES) and x.target is not aten.expand.default and only_user(x) is node and _follows_layer(x):
        earlier = program.call(x, _ops.quantize, x.args[0], scale, zero_point, low, high, dtype)
        program.replace(node, program.call(node, x.target, earlier, *x.args[1:], **x.kwargs))
        _simplify_quantize(context, earlier)


def _same_grid(a: Any, b: Any) -> bool:
    return a[1] == b[1] and bool(torch.tensor(a[0]) == torch.tensor(b[0]))  # Scales are float32.


def _follows_layer(node: Any) -> bool:
    while calls(node, *_MOVES, *_CLAMPS) and only_user(node):
        node = node.args[0]
    return only_user(node) is not None and any(word in str(node.target) for word in ("aten.conv", "aten.linear"))
