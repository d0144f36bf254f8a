"""This pass fuses a mixture of SwiGLU experts into QMoE, where that computes what the model does."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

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
from torch_onnx_q._ops._affine import narrowest_bits
from torch_onnx_q._ops._experts import swiglu
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets.onnxruntime._blocks import arithmetic_for
from torch_onnx_q._targets.onnxruntime._expert_stacks import joined, planes_of, side_by_side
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
    if layer is None or weight is None:
        raise Mismatch("its experts are not linear layers on quantized weights")
    bias = None if layer.bias is None else program.computed(layer.bias)
    if layer.bias is not None and (bias is None or bias.shape != weight.shape[:1]):
        raise Mismatch("its biases are not stored vectors")
    return _Layer(node, weight, bias)


def _likely_gates(parts: _Parts) -> Iterator[_Gate]:
    """Yield each gate whose settings are among the numbers that the expert's activation uses."""
    numbers = {float(value) for step in parts.between for value in step.args if isinstance(value, (int, float))}
    limits = [None, *(number for number in numbers if number > 0)]
    return itertools.starmap(_Gate, itertools.product((False, True), (1.0, *numbers), (0.0, *numbers), limits))


def _fuse(context: Context, experts: Sequence[Expert], parts: Sequence[_Parts], gate: _Gate) -> None:
    """Write the operator. Several planes stand side by side: the input is repeated, and the output's copies add up."""
    program, anchor, count = context.program, experts[-1].node, len(experts)
    hidden, inner = parts[0].last.weight.shape
    rows = torch.arange(count * 2 * inner)
    orders = rows if gate.is_interleaved else rows.view(count, 2, inner).mT.flatten(), torch.arange(count * hidden)
    layers = [layer for each in parts for layer in each.first], [each.last for each in parts]
    weights = [joined([layer.weight for layer in each], order, _name(each)) for each, order in zip(layers, orders)]
    # Release 1.27 takes no row of a single block.
    longest = math.gcd(*(size for weight in weights for size in (weight.block[1], weight.sizes[1] // 2)))
    if (block := next((size for size in _BLOCKS if longest % size == 0), None)) is None:
        raise Mismatch("its groups are no multiples of 16, or its rows no multiples of 32")
    exact = context.options.exact or not is_at_least(1, 32)
    takes_8_bits = not exact and all(
        each.is_affine and each.offset is None and narrowest_bits(each.stored) == 8 and not each.packed_width
        for each in weights
    )
    up, down = (planes_of(program, anchor, weight, block, takes_8_bits) for weight in weights)
    if up[0].bits != down[0].bits:
        raise Mismatch("its layers differ in their bits")
    copies = max(len(up), len(down))
    is_half = copies == 1 and all(arithmetic_for(anchor, each.scales) == torch.float16 for each in weights)
    dtype = torch.float16 if is_half else torch.float32
    stored = (
        *side_by_side(program, anchor, up, copies, count, axis=2),
        _biases(program, layers[0], orders[0].view(count, -1), 0, dtype),
        *side_by_side(program, anchor, down, copies, count, axis=1),
        _biases(program, layers[1], orders[1].view(count, -1), (copies - 1) * hidden, dtype),
    )

    add, first = functools.partial(program.call, anchor), experts[0]
    is_negative = add(aten.any.default, add(aten.lt.Scalar, first.shares, 0))
    shares = program.cast(anchor, add(_ops.stop_if, first.shares, is_negative, _NEGATIVE_SHARE), dtype)
    x = program.cast(anchor, source_of(first.input), dtype)
    x = add(aten.cat.default, [x] * copies, 1) if copies > 1 else x
    y = add(_ops.gated_experts, x, first.choices, shares, *stored, up[0].bits, *gate[1:], exact)
    y = add(aten.sum.dim_IntList, add(aten.reshape.default, y, [-1, copies, hidden]), [1]) if copies > 1 else y
    if not exact:
        context.note_inexact(anchor, _INEXACT)
    program.replace(anchor, program.cast(anchor, y, dtype_of(anchor)))


def _name(layers: Sequence[_Layer]) -> str:
    return name_of_stack(layers[0].weight.name, layers[-1].weight.name)


def _biases(
    program: Program, layers: Sequence[_Layer], order: Tensor, padding: int, dtype: torch.dtype
) -> fx.Node | None:
    if all(layer.bias is None for layer in layers):
        return None
    biases = [torch.zeros(layer.weight.shape[0]) if layer.bias is None else layer.bias for layer in layers]
    return program.constant(functional.pad(torch.cat(biases)[order].to(dtype), (0, padding)), f"{_name(layers)}_bias")
