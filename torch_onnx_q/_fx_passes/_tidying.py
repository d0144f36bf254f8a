"""These passes take away what would hide a pattern."""

import operator
import sys

from torch import fx

from torch_onnx_q import _ops, _upstream
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._aten_views import Slice
from torch_onnx_q._graph._fx_nodes import (
    RESHAPES,
    ancestry,
    aten,
    calls,
    dtype_of,
    fake_values,
    is_random,
    same_sizes,
    shape_of,
    source_of,
)
from torch_onnx_q._graph._program import LABELS
from torch_onnx_q._graph._weights import find_weight
from torch_onnx_q._ops._views import Labelled

_CONTROL_FLOW = (_ops.branch, _ops.loop_exit)
_SHAPE_CHANGES = (*RESHAPES, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten._to_copy.default)


def absorb_checkpoints(context: Context) -> None:
    """Replace checkpoint(x, label) by x, with the label in its metadata."""
    for marker in context.program.views(Labelled):
        marker.node.meta[LABELS] = [*marker.node.meta.get(LABELS, ()), marker.label]
        context.program.replace(marker.node, marker.x)


def remove_no_ops(context: Context) -> None:
    """Remove clone(x), x[:], and a cast or reshape to what x is. Turn view into reshape, which needs no copy first."""
    for node in context.nodes(aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    no_ops = (aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default)
    for node in context.nodes(*no_ops, aten._to_copy.default):
        if dtype_of(source_of(node)) == dtype_of(node):
            context.program.replace(node, source_of(node))
    for piece in context.views(Slice):
        ends = (sys.maxsize, shape_of(piece.x)[piece.axis])
        is_to_the_end = piece.end is None or any(same_sizes(fake_values([piece.end]), [end]) for end in ends)
        if not piece.start and is_to_the_end and piece.step == 1:
            context.program.replace(piece.node, piece.x)
    for node in context.nodes(aten.reshape.default):
        if same_sizes(shape_of(node), shape_of(source_of(node))):
            context.program.replace(node, source_of(node))


def fold_weight_arithmetic(context: Context) -> None:
    """Fold reshapes and casts of constants. dequantize(codes, reshape(scale))  ->  dequantize(codes, scale')"""
    program = context.program

    def changes_shape(call: fx.Node) -> bool:
        return calls(call, *_SHAPE_CHANGES) and len(call.all_input_nodes) == 1

    for node in context.nodes(_ops.dequantize_blocks, _ops.quantize_blocks):
        for source in filter(changes_shape, node.all_input_nodes):
            if (value := program.computed(source, changes_shape)) is not None:
                stored = next(ancestry(source))
                if source is source_of(node) and value.nbytes > program.tensor(stored).nbytes:
                    continue  # The codes must stay as small as the model has them.
                node.replace_input_with(source, program.constant(value, program.name(stored)))
                program.prune(source)
    for node in context.nodes(_ops.dequantize_blocks):  # Compact parameters, and a name after the module.
        if node.users and (weight := find_weight(program, node, next(iter(node.users)))) is not None:
            node.args = weight.stored_by(program.constant)


def merge_repeated_calls(context: Context) -> None:
    """Merge calls of one operator with the same arguments."""
    if any(context.program.nodes(*_CONTROL_FLOW)):
        return  # It could pull a call out of the branch that guards it.
    seen: dict[tuple[object, str, str], fx.Node] = {}
    for node in context.nodes():
        pure = node.target is operator.getitem or _upstream.has_schema(node.target)
        if not pure or node.is_impure() or is_random(node):
            continue
        first = seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if first is not node and not _upstream.is_erased(first):
            context.program.replace(node, first)
