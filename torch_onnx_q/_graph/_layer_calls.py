"""These helpers find the calls of a program that are layers: those with a weight."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._graph._aten_views import CONVOLUTIONS, CONVOLUTIONS_PADDED_BY_NAME
from torch_onnx_q._graph._fx_nodes import ancestry, aten, example_size, holds_codes, is_of_a_library, source_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._ops._views import DecodeWeight, named_arguments

# By operator: the kind of layer, and where its input and its weight stand. A matmul may have them either way round.
_LAYERS: dict[object, tuple[str, int, int]] = {
    **dict.fromkeys((aten.linear.default, _ops.dynamic_linear, aten._int_mm.default), ("linear", 0, 1)),
    **dict.fromkeys(
        (aten.matmul.default, aten.mm.default, aten.bmm.default, aten._scaled_mm.default), ("linear", 0, 1)
    ),
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default), ("linear", 1, 2)),
    **dict.fromkeys((*CONVOLUTIONS, *CONVOLUTIONS_PADDED_BY_NAME), ("convolution", 0, 1)),
    **dict.fromkeys((aten.embedding.default, aten.embedding_bag.padding_idx), ("embedding", 1, 0)),
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), ("recurrent", 0, 2)),
    _ops.recurrence: ("recurrent", 1, 3),
}


@dataclasses.dataclass(frozen=True)
class LayerCall:
    node: fx.Node
    kind: str
    x: object  # Its first operand that is no constant.
    steps: list[fx.Node]  # All that its weight is computed from. The last is the weight.
    stored: dict[fx.Node, Tensor]  # Those of them that the program holds.

    @property
    def weight(self) -> fx.Node:
        return self.steps[-1]

    @property
    def largest(self) -> fx.Node:
        """Return the largest stored source. Packed codes count as the weights they hold, a table of levels as none."""
        sizes = {source: tensor.numel() for source, tensor in self.stored.items()}
        for weight in filter(None, map(DecodeWeight.match, self.steps)):
            sizes[weight.codes] = math.prod(weight.shape)
            if weight.levels is not None:
                sizes[weight.levels] = 0
        return max(self.stored, key=sizes.__getitem__)


def layer_calls(program: Program) -> Iterator[LayerCall]:
    constant = constant_nodes(program)
    for node in program.nodes():
        if node in constant or (found := _operands(node, constant)) is None:
            continue
        kind, x, weight = found
        steps = list(ancestry(weight))
        stored = {step: tensor for step in steps if (tensor := program.value(step)) is not None}
        if stored:
            yield LayerCall(node, kind, x, steps, stored)


def constant_nodes(program: Program) -> set[fx.Node]:
    constant: set[fx.Node] = set()
    for node in program.graph.nodes:
        is_computed = node.op == "call_function" and all(source in constant for source in node.all_input_nodes)
        if is_computed or program.value(node) is not None:
            constant.add(node)
    return constant


def _operands(node: fx.Node, constant: set[fx.Node]) -> tuple[str, object, fx.Node] | None:
    """Return the kind of layer, its input and its weight, or its largest weight."""
    if node.target in _LAYERS:
        kind, *positions = _LAYERS[node.target]
        candidates = _upstream.pytree.tree_leaves([node.args[position] for position in positions])
    elif node.target is aten.einsum.default:
        kind, candidates = "linear", list(named_arguments(node)["tensors"])
    elif is_of_a_library(node):
        # A library's own operator is a layer if it is given a packed weight.
        kind = str(node.target)
        candidates = [source for source in node.all_input_nodes if source not in constant or _is_packed(source)]
    else:
        return None
    weights = [source for source in candidates if source in constant and isinstance(source.meta.get("val"), Tensor)]
    inputs = [source for source in candidates if source not in constant]
    if not weights or (kind == "embedding" and source_of(node) not in constant):
        return None
    return kind, inputs[0] if inputs else None, max(weights, key=elements_of)


def elements_of(node: fx.Node) -> int:
    return math.prod(map(example_size, node.meta["val"].shape))


def _is_packed(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and holds_codes(value) and value.dtype != torch.int64 and elements_of(node) >= 64


def packed_source(call: LayerCall) -> Tensor | None:
    """Return the stored codes behind a weight. Ignore a pruning mask or a permutation, which has floats beside it."""
    size, stored = elements_of(call.weight), call.stored.values()
    if any(not holds_codes(tensor) and tensor.numel() >= size for tensor in stored):
        return None
    packed = [tensor for tensor in stored if holds_codes(tensor) and tensor.nbytes * 8 >= size > 1]
    return max(packed, key=Tensor.numel, default=None)


def rounds_its_weight(program: Program, call: LayerCall) -> bool:
    tensor_steps = (step for step in call.steps if isinstance(step.meta.get("val"), Tensor))
    return any(elements_of(step) >= elements_of(call.weight) and rounds(program, step) for step in tensor_steps)
