"""This pass hands a recurrent layer to the runtime's own kernel, where that is exact or is allowed not to be."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._fx_passes._dynamic import INEXACT_NOTE
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, calls, module_path, shape_of, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import dynamic_weight, store_weight
from torch_onnx_q._ops._recurrent import ONNX_GATE_ORDER
from torch_onnx_q._ops._views import DynamicLinear, Recurrence
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._text._paths import qualified

_WIDE = 192  # A Scan has a cost per step. From this width on, its integer matmul wins that back from a float kernel.


class NativeWeights(NamedTuple):
    """`NativeWeights` holds the arguments of `fused_recurrence` of the same names."""

    input_weight: fx.Node
    hidden_weight: fx.Node
    parameters: Sequence[fx.Node] = ()


# For `exact=False`. It gets the two weights as `[gates, inputs]`, and may decline.
InexactForm = Callable[[Context, Recurrence, Weight, Weight], NativeWeights | None]


def dequantized_at_load(context: Context, layer: Recurrence, from_input: Weight, from_hidden: Weight) -> NativeWeights:
    def stored(weight: Weight) -> fx.Node:
        return store_weight(context.program, layer.node, in_onnx_order(layer.cell, weight))

    return NativeWeights(stored(from_input), stored(from_hidden))


def dequantized_at_load_if_narrow(
    context: Context, layer: Recurrence, from_input: Weight, from_hidden: Weight
) -> NativeWeights | None:
    is_narrow = shape_of(layer.state[0])[-1] < _WIDE
    return dequantized_at_load(context, layer, from_input, from_hidden) if is_narrow else None


def use_native_recurrences(
    context: Context,
    inexact_forms: Sequence[InexactForm] = (dequantized_at_load_if_narrow,),
    may_share_an_input: bool = True,
) -> None:
    """Replace recurrence(linear(x)) by fused_recurrence(x), with the gates in ONNX's order."""
    program, inputs_read = context.program, set()
    for layer in context.views(Recurrence):
        if layer.cell not in ONNX_GATE_ORDER:
            continue
        projection = WeightedLayer.match(layer.projected) or DynamicLinear.match(layer.projected)
        if layer.active is not None or projection is None or (projection.x in inputs_read and not may_share_an_input):
            continue
        if isinstance(projection, DynamicLinear):
            weights = None if context.options.exact else _inexact_weights(context, layer, projection, inexact_forms)
        else:
            weights = _float_weights(program, layer, projection) if layer.scale is None else None
        if weights is None or (bias := _joined_bias(program, layer, projection.bias)) is None:
            continue
        inputs_read.add(projection.x)
        arguments = (weights.input_weight, weights.hidden_weight, bias, list(weights.parameters), layer.reverse)
        fused = program.call(layer.node, _ops.fused_recurrence, layer.cell, projection.x, layer.state, *arguments)
        program.replace(layer.node, fused)


def _inexact_weights(
    context: Context, layer: Recurrence, projection: DynamicLinear, forms: Sequence[InexactForm]
) -> NativeWeights | None:
    from_input = dynamic_weight(context.program, projection)
    from_hidden = dynamic_weight(context.program, layer).permute((1, 0))
    for form in forms:
        if (weights := form(context, layer, from_input, from_hidden)) is not None:
            context.note_inexact(layer.node, INEXACT_NOTE)
            return weights
    return None


def _float_weights(program: Program, layer: Recurrence, projection: WeightedLayer) -> NativeWeights | None:
    def stored(node: fx.Node, is_transposed: bool) -> fx.Node | None:
        while calls(node, aten._to_copy.default, aten.t.default):
            is_transposed ^= node.target is aten.t.default
            node = source_of(node)
        if (value := program.value(node)) is None:
            return None
        constant = program.constant(_reorder(layer.cell, value.T if is_transposed else value), program.name(node))
        return program.call(layer.node, aten._to_copy.default, constant, dtype=torch.float32)

    from_input, from_hidden = stored(projection.weight, False), stored(layer.weight, True)
    return None if from_input is None or from_hidden is None else NativeWeights(from_input, from_hidden)


def _joined_bias(program: Program, layer: Recurrence, input_bias: fx.Node | None) -> fx.Node | None:
    """Join the input's bias and the hidden state's. Return None if either is computed."""
    halves = []
    for node in (input_bias, layer.bias):
        half = torch.zeros(shape_of(layer.projected)[-1]) if node is None else program.value(node)
        if half is None:
            return None
        halves.append(_reorder(layer.cell, half))
    name = program.name(input_bias).replace("_ih", "") if input_bias else qualified(module_path(layer.node), "bias")
    return program.constant(torch.cat(halves), name)


def in_onnx_order(cell: str, weight: Weight) -> Weight:
    return weight.map(lambda tensor: _reorder(cell, tensor))


def _reorder(cell: str, tensor: Tensor) -> Tensor:
    order = list(ONNX_GATE_ORDER[cell])
    return tensor if len(tensor) == 1 else tensor.unflatten(0, (len(order), -1))[order].flatten(0, 1)
