"""These passes write Hardswish and SiLU between two quantizers as an 8-bit gate times the input.

Either is a table of 256 entries. ONNX Runtime looks a table up more slowly than it computes one in float, but its
integer Add, Sigmoid and Mul are faster than both. So this looks for a gate that gives the same table.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._tolerance import is_large, update_checkpoints
from torch_onnx_q._graph._aten_views import Mean
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, only_user, source_of
from torch_onnx_q._graph._program import LABELS
from torch_onnx_q._ops._views import Dequantize, Quantize

Value = TypeVar("Value")  # A tensor while a gate is tried, and a node once it is written.
_LEVELS = range(255, 127, -1)
_EVERY_CODE = torch.arange(256, dtype=torch.uint8)
_ONE = torch.ones(1, dtype=torch.uint8)
_ROUNDED_GATE = "exact=False: Hardswish or SiLU multiplies by a gate of 8 bits, which moves some codes by a step."
_MEAN_OF_CODES = "exact=False: a mean reads the quantized copy of its input."


def _gated(call: Callable[..., Value], activation: object, x: Value, one: Value, levels: int) -> Value:
    if activation is aten.hardswish.default:  # The quantizer's range clips the gate.
        opening, span = call(aten.add.Tensor, x, call(_ops.dequantize, one, 3.0, 0)), 6
        gate = call(_ops.quantize, opening, span / levels, 0, 0, levels, torch.uint8)
    else:
        gate = call(_ops.quantize, call(aten.sigmoid.default, x), 1 / levels, 0, 0, 255, torch.uint8)
    return call(aten.mul.Tensor, x, call(_ops.dequantize, gate, 1 / levels, 0))


def _best_gate(activation: fx.Node, source: Dequantize, quantizer: Quantize) -> tuple[int, Tensor]:
    """Return the best gate's number of levels, and by how many steps it moves each entry of the table."""
    x = _ops.dequantize(_EVERY_CODE, source.scale, source.zero_point).double()  # So that each CPU chooses alike.
    table = _ops.quantize(activation.target(x), *quantizer.settings).int()  # type: ignore[operator]
    tried = []
    for levels in _LEVELS:
        y = _gated(operator.call, activation.target, x, _ONE, levels)
        tried.append((levels, (_ops.quantize(y, *quantizer.settings).int() - table).abs()))
        if not tried[-1][1].any():
            break
    return min(tried, key=lambda pair: int(pair[1].sum()))


def gate_on_codes(context: Context) -> None:
    """Quantize the gate of a SiLU or Hardswish on codes. silu(x)  ->  x * dequantize(quantize(sigmoid(x)))"""
    program = context.program
    for node in context.nodes(aten.hardswish.default, aten.silu.default):
        source, quantizer = Dequantize.match(source_of(node)), Quantize.match(only_user(node))
        if source is None or quantizer is None or not is_large(node):
            continue
        if not dtype_of(source.codes) == quantizer.dtype == torch.uint8:
            continue
        levels, moves = _best_gate(node, source, quantizer)
        if moves.max() > (1 if context.may_change_roundings else 0):
            continue
        if moves.any():
            update_checkpoints(quantizer.node, leeway=2)
            context.note_inexact(node, _ROUNDED_GATE)
        one = program.constant(_ONE, "one")
        quantizer.update(x=_gated(functools.partial(program.call, node), node.target, source.node, one, levels))
        program.prune(node)


def average_codes(context: Context) -> None:
    """Replace quantize(mean(x)), beside q = quantize(x), by quantize(mean(dequantize(q))). It needs `exact=False`.

    In a squeeze-excite block, the mean is all that keeps `x` in float.
    """
    program = context.program
    for mean in context.views(Mean) if context.may_change_roundings else ():
        others = [user for user in mean.x.users if user is not mean.node and user.target is not aten.sym_size.int]
        copy = Quantize.match(others[0]) if len(others) == 1 else None
        after = Quantize.match(only_user(mean.node))
        if copy is None or after is None or not is_large(mean.x) or not copy.dtype == after.dtype == torch.uint8:
            continue
        if copy.high - copy.low < 127:
            continue
        mean.x.append(copy.node)
        mean.update(x=program.call(mean.node, _ops.dequantize, copy.node, copy.scale, copy.zero_point))
        mean.node.meta.pop(LABELS, None)  # PyTorch has no such value.
        update_checkpoints(after.node, leeway=int(copy.scale / 2 / after.scale) + 2)
        context.note_inexact(mean.node, _MEAN_OF_CODES)
