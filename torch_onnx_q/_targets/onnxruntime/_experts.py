"""This pass fuses a mixture of SwiGLU experts into QMoE, where that computes what the model does."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._experts import name_of_stack
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    aten,
    behind_casts,
    call_on_values,
    dtype_of,
    is_float_cast,
    source_of,
)
from torch_onnx_q._graph._mixtures import Expert, mixtures_in
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ops._affine import pack
from torch_onnx_q._ops._experts import swiglu
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets.onnxruntime._blocks import Blocks, arithmetic_for, in_blocks
from torch_onnx_q._targets.onnxruntime._host import is_at_least
from torch_onnx_q._targets.onnxruntime._matching import Mismatch, noting_mismatch

_BLOCKS = (128, 64, 32, 16)
_NEGATIVE_SHARE = "an expert has a negative share, which QMoE would take for none"
_INEXACT = "exact=False: QMoE quantizes its input to int8, which takes ONNX Runtime 1.32 or later."


class _Layer(NamedTuple):
    node: fx.Node
    weight: Weight
    bias: Tensor | None


class _Gate(NamedTuple):
    """A `_Gate` says how the outputs of an expert's first layers, side by side, make the input of its last."""

    is_interleaved: bool  # If not, the gate is the first half.
    alpha: float
    beta: float
    limit: float | None

    def apply(self, x: Tensor) -> Tensor:
        gate, value = (x[:, ::2], x[:, 1::2]) if self.is_interleaved else x.chunk(2, 1)
        return swiglu(gate, value, self.alpha, self.beta, self.limit)


@dataclasses.dataclass(frozen=True)
class _Parts:
    """These are the parts of one expert."""

    first: Sequence[_Layer]
    between: Sequence[fx.Node]
    last: _Layer

    def has(self, gate: _Gate) -> bool:
        probe, result = self._probed
        return probe.shape[1] == 2 * result.shape[1] and torch.allclose(gate.apply(probe), result, 1e-5, 1e-6)

    @functools.cached_property
    def _probed(self) -> tuple[Tensor, Tensor]:
        """Run what lies between the layers in float32, on values from small to beyond any limit."""
        widths = [layer.weight.shape[0] for layer in self.first]
        sizes = torch.tensor([[0.1], [1], [5], [30], [1e4]])
        probe = torch.randn(len(sizes), sum(widths), generator=torch.Generator().manual_seed(0)) * sizes
        values = dict(zip((layer.node for layer in self.first), probe.split(widths, 1)))
        for step in self.between:
            values[step] = values[source_of(step)] if is_float_cast(step) else call_on_values(step, values)
        return probe, values[self.between[-1]]


def fuse_experts(context: Context) -> None:
    """Fuse each mixture: the sum of share * down(swiglu(up(x))) over its experts  ->  gated_experts"""
    for experts in mixtures_in(context.program):
        with noting_mismatch(context, "a mixture of experts", experts[0].node):
            parts = [_parts_of(context.program, expert) for expert in experts]
            gate = next((gate for gate in _likely_gates(parts[0]) if all(each.has(gate) for each in parts)), None)
            if gate is None:
                raise Mismatch("its activation is not SwiGLU")
            _fuse(context, experts, parts, gate)
            context.program.drop_unused()


def _parts_of(program: Program, expert: Expert) -> _Parts:
    last, x = _layer(program, behind_casts(expert.result)), expert.input
    steps = list(ancestry(source_of(last.node), lambda node: node is x or WeightedLayer.match(node) is not None))
    first = sorted(node for node in steps if WeightedLayer.match(node))
    between = [node for node in steps if node not in first]
    if any(behind_casts(source_of(node)) is not x for node in first) or x in between:
        raise Mismatch("its experts are more than two layers on float inputs")
    if not between or any(node.op != "call_function" for node in between):
        raise Mismatch("its activation is not SwiGLU")
    return _Parts([_layer(program, node) for node in first], between, last)


def _layer(program: Program, node: fx.Node) -> _Layer:
    layer = WeightedLayer.match(node)
    weight = find_any_weight(program, layer.weight, node) if layer is not None and layer.is_linear else None
    if layer is None or weight is None or not weight.is_affine:
        raise Mismatch("its experts are not linear layers on integer weights in plain groups")
    bias = None if layer.bias is None else program.computed(layer.bias)
    if layer.bias is not None and (bias is None or bias.shape != weight.shape[:1]):
        raise Mismatch("its biases are not stored vectors")
    return _Layer(node, weight, bias)


def _likely_gates(parts: _Parts) -> Iterator[_Gate]:
    """Yield each gate whose settings are among the numbers that the expert's activation uses."""
    numbers = {float(value) for step in parts.between for value in step.args[1:] if isinstance(value, (int, float))}
    limits = [None, *(number for number in numbers if number > 0)]
    return itertools.starmap(_Gate, itertools.product((False, True), (1.0, *numbers), (0.0, *numbers), limits))


def _fuse(context: Context, experts: Sequence[Expert], parts: Sequence[_Parts], gate: _Gate) -> None:
    program, anchor = context.program, experts[-1].node
    weights = [layer.weight for each in parts for layer in (*each.first, each.last)]
    # Release 1.27 takes no row of a single block.
    longest = math.gcd(*(size for weight in weights for size in (weight.block[1], weight.sizes[1] // 2)))
    block = next((size for size in _BLOCKS if longest % size == 0), None)
    exact = context.options.exact or not is_at_least(1, 32)
    up = [[_in_blocks(layer, block, exact) for layer in each.first] for each in parts]
    down = [[_in_blocks(each.last, block, exact)] for each in parts]
    if len({blocks.bits for each in (*up, *down) for blocks in each}) > 1:
        raise Mismatch("its weights differ in their bits")
    is_half = all(arithmetic_for(anchor, blocks.scale) == torch.float16 for each in (*up, *down) for blocks in each)
    dtype, rows = torch.float16 if is_half else torch.float32, torch.arange(2 * parts[0].last.weight.shape[1])
    order = rows if gate.is_interleaved else rows.view(2, -1).T.flatten()
    stored = (
        *_stacks(program, [each.first for each in parts], up, order, dtype),
        *_stacks(program, [[each.last] for each in parts], down, slice(None), dtype),
    )
    add, first = functools.partial(program.call, anchor), experts[0]
    is_negative = add(aten.any.default, add(aten.lt.Scalar, first.shares, 0))
    shares = program.cast(anchor, add(_ops.stop_if, first.shares, is_negative, _NEGATIVE_SHARE), dtype)
    x = program.cast(anchor, source_of(first.input), dtype)
    y = add(_ops.gated_experts, x, first.choices, shares, *stored, up[0][0].bits, *gate[1:], exact)
    if not exact:
        context.note_inexact(anchor, _INEXACT)
    program.replace(anchor, program.cast(anchor, y, dtype_of(anchor)))


def _in_blocks(layer: _Layer, block: int | None, exact: bool) -> Blocks:
    blocks = None if block is None else in_blocks(layer.weight, is_table=False, block=block)
    if blocks is None or (blocks.zero_point is not None and blocks.zero_point.is_floating_point()):
        raise Mismatch("its weights are not integers with whole zero points, in groups of a multiple of 16")
    if blocks.bits not in ((4,) if exact else (4, 8)):
        raise Mismatch("QMoE is exact only for 4 bits")
    return blocks


def _stacks(
    program: Program,
    layers: Sequence[Sequence[_Layer]],
    blocks: Sequence[Sequence[Blocks]],
    order: Tensor | slice,
    dtype: torch.dtype,
) -> list[fx.Node | None]:
    """Store the codes, scales, zero points and biases of one place in all experts, with their rows in this order."""
    name = name_of_stack(layers[0][0].weight.name, layers[-1][0].weight.name)

    def stack(tensors: Sequence[Sequence[Tensor]], suffix: str = "") -> fx.Node:
        return program.constant(torch.stack([torch.cat(list(each))[order] for each in tensors]), name + suffix)

    def zero_point(part: Blocks) -> Tensor:
        middle = torch.full(part.scale.shape, 2 ** (part.bits - 1), dtype=torch.uint8)
        return pack(middle, part.bits) if part.zero_point is None else part.zero_point

    def bias(layer: _Layer) -> Tensor:
        return (torch.zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias).to(dtype)

    has_zero_points = any(part.zero_point is not None for each in blocks for part in each)
    has_biases = any(layer.bias is not None for each in layers for layer in each)
    return [
        stack([[part.packed for part in each] for each in blocks]),
        stack([[part.scale for part in each] for each in blocks], "_scale"),
        stack([list(map(zero_point, each)) for each in blocks], "_zero_point") if has_zero_points else None,
        stack([list(map(bias, each)) for each in layers], "_bias") if has_biases else None,
    ]
