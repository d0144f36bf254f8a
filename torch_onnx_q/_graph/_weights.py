"""These helpers convert between a `Weight` and the nodes that hold it.

An affine weight on whole bytes is a `dequantize_blocks` node, and any other is one `decode_weight` node. Passes rewrite
affine weights, packed or not, and leave the others to their translation. Codes that a library packs stay packed, except
in an embedding table or on an integer kernel: those are unpacked for the passes, and packed again by the last one.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import cast

from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._graph._fx_nodes import aten, behind_casts, calls, module_path, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._elements import read_element
from torch_onnx_q._ops._views import (
    DecodeWeight,
    Dequantize,
    DequantizeBlocks,
    DynamicLinear,
    Recurrence,
    dequantizer_of,
)
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._text._paths import qualified

DEQUANTIZERS = (_ops.dequantize, _ops.dequantize_blocks, _ops.dequantize_channels, _ops.decode_weight)
_TRANSPOSES = (aten.t.default, aten.permute.default, aten.transpose.int)
# The names that PT2E, torch.export and frozen archives make up. They would tell a reader of the file nothing.
_MADE_UP_NAME = re.compile(r"_frozen_param|constant|lifted_tensor")

ValueOf = Callable[[fx.Node], Tensor | None]


def store_weight(program: Program, anchor: fx.Node, weight: Weight) -> fx.Node:
    """Store a weight in the program, and return a node with its values."""
    return weight.dequantized(program.constant, functools.partial(program.call, anchor))


def find_weight(program: Program, node: fx.Node, user: fx.Node) -> Weight | None:
    """Return the affine weight that `node` dequantizes from stored tensors, through any transposes."""
    if calls(node, *_TRANSPOSES):
        weight = find_weight(program, source_of(node), user)
        _, *axes = node.args
        return weight and weight.map(lambda tensor: cast(Callable[..., Tensor], node.target)(tensor, *axes))
    view = dequantizer_of(node) or DecodeWeight.match(node)
    if view is None or program.value(view.codes) is None:
        return None
    weight = read_weight(node, name_after_module(program.name(view.codes), user), program.value)
    return weight if weight is not None and weight.is_affine else None


def find_decoded_weight(program: Program, node: fx.Node) -> Weight | None:
    """Return the stored weight of any kind that `node` decodes, or None."""
    view = DecodeWeight.match(node)
    if view is None or program.value(view.codes) is None:
        return None
    return read_weight(node, program.name(view.codes), program.value)


def find_any_weight(program: Program, node: fx.Node, user: fx.Node) -> Weight | None:
    """Return the affine or decoded weight behind `node`, through casts."""
    source = behind_casts(node)
    return find_weight(program, source, user) or find_decoded_weight(program, source)


def name_after_module(name: str, user: fx.Node) -> str:
    """Return a weight's own name, or one after its user's module if that was made up."""
    return qualified(module_path(user), "weight") if _MADE_UP_NAME.search(name) else name


def read_weight(node: fx.Node, name: str, value_of: ValueOf) -> Weight | None:
    """Return the weight of any kind that `node` dequantizes, if `value_of` knows each operand."""
    view = dequantizer_of(node) or DecodeWeight.match(node)
    if view is None:
        return None
    nested: dict[fx.Node | None, Weight | None] = {}
    if isinstance(view, DecodeWeight):
        parts = ((view.scale, "scale"), (view.offset, "offset"))
        nested = {part: read_weight(part, f"{name}_{suffix}", value_of) for part, suffix in parts if part is not None}
    values: dict[fx.Node | None, Tensor] = {}
    for operand in node.all_input_nodes:
        if nested.get(operand) is not None:
            continue
        if (value := value_of(operand)) is None:
            return None
        values[operand] = value
    codes = values[view.codes]
    if isinstance(view, Dequantize):
        return Weight.of(name, codes, view.scale, view.zero_point)
    zero_point, offset = values.get(view.zero_point), values.get(view.offset)
    if isinstance(view, DequantizeBlocks):
        return Weight.of(name, codes, values[view.scale], zero_point, offset)
    element = read_element(view.element, values.get(view.levels), codes.dtype)
    scale, order = nested[view.scale] or values[view.scale], values.get(view.order)
    shift = nested.get(view.offset) or offset
    weight = Weight(name, codes, element, tuple(view.block), scale, zero_point, shift, order, view.packed_width)
    return weight if weight.sizes == tuple(view.shape) else dataclasses.replace(weight, reshaped_to=tuple(view.shape))


def dynamic_weight(program: Program, layer: DynamicLinear | Recurrence) -> Weight:
    """Return the weight as the layer has it: `[N, K]` for a linear layer, and `[K, N]` for a recurrence."""
    assert layer.scale is not None
    shape = (-1, 1) if isinstance(layer, DynamicLinear) else (1, -1)
    scale = program.tensor(layer.scale).reshape(shape)
    zero_point = None if layer.zero_point is None else program.tensor(layer.zero_point).reshape(shape)
    return Weight.of(program.name(layer.weight), program.tensor(layer.weight), scale, zero_point)
