"""These passes put stored codes in the only form that TensorRT reads: DequantizeLinear with no zero point."""

import functools

import onnx_ir as ir
import torch
from torch import fx

from torch_onnx_q import _fx_passes, _ops
from torch_onnx_q._fx_passes import Context, Kernels, _native
from torch_onnx_q._fx_passes._qdq_form import dequantized_by_channel
from torch_onnx_q._fx_passes._standard_form import block_of
from torch_onnx_q._graph._aten_views import Embedding, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, is_float8, module_path
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._weights import DEQUANTIZERS, find_any_weight, find_weight
from torch_onnx_q._ops._views import DecodeWeight, Dequantize, DequantizeBlocks, SparseLinear
from torch_onnx_q._ops._weight import Weight

_IN_PLAIN_OPERATORS = "TensorRT has no kernel for {} here. It computes the weight's values from the stored codes."


def _has_valid_scales(weight: Weight) -> bool:
    """Tell whether TensorRT takes the scales. Only those of a block may be zero or negative."""
    is_blocked = any(1 < step < size for step, size in zip(weight.block, weight.sizes))
    return is_blocked or bool((weight.scales > 0).all())


_KERNELS = Kernels(
    lambda layer, weight: _has_valid_scales(weight),
    int4_block_sizes=(128, 64),
    has_zero_points=False,
    reads_tables=True,
)


def _directly(weight: Weight | None) -> Weight | None:
    """Return the weight in a form that DequantizeLinear alone can read, if there is one."""
    if weight is None or not _native.has_native_codes(weight) or not _has_valid_scales(weight):
        return None
    weight = _native.signed(weight)
    return weight if _native.is_symmetric(weight) and block_of(weight, _KERNELS) is not None else None


def dequantize_weights_by_channel(context: Context) -> None:
    """Use int8 kernels: layer(dequantize(q), dequantize_blocks(w))  ->  layer(dequantize(q), dequantize_channels(w))"""
    program = context.program
    for layer in context.views(WeightedLayer):
        source = Dequantize.match(layer.x)
        if source is None or dtype_of(source.codes) not in (torch.int8, torch.uint8):
            continue
        weight = _directly(find_weight(program, layer.weight, layer.node))
        if weight is not None and weight.fits_integer_kernels(layer.output_axis):
            layer.update(weight=dequantized_by_channel(program, layer.node, weight, layer.output_axis))


def use_native_weights(context: Context) -> None:
    """Replace dequantize(w) with dequantize_native(w), for linear layers and for any other symmetric weight."""
    program = context.program
    _fx_passes.use_standard_form(context, _KERNELS)
    for node in reversed(list(context.nodes(*DEQUANTIZERS))):  # A weight comes before its quantized scales.
        weight = None if not node.users else find_any_weight(program, node, next(iter(node.users)))
        if (direct := _directly(weight)) is not None:
            program.replace(node, _stored_for_its_readers(program, node, direct))
        elif weight is not None and not any(user.target is _ops.dequantize_native for user in node.users):
            context.findings.note(_IN_PLAIN_OPERATORS.format(weight.scheme()), module_path(next(iter(node.users))))


def _stored_for_its_readers(program: Program, node: fx.Node, weight: Weight) -> fx.Node:
    """Store the weight natively. Where its readers cast it to float16, DequantizeLinear gives that itself."""
    casts = [user for user in node.users if user.target is aten._to_copy.default]
    if len(casts) == len(node.users) and {weight.scales.dtype, *map(dtype_of, casts)} == {torch.float16}:
        values = _native.store_natively(program, node, weight, torch.float16, block_of(weight, _KERNELS))
        for cast in casts:
            cast.replace_all_uses_with(values)
        return values
    return _native.store_natively(program, node, weight, torch.float32, block_of(weight, _KERNELS))


def dequantize_other_codes(context: Context) -> None:
    """Put dequantize_native, with a scale of 1, between stored codes and the plain operators that read them."""
    program = context.program

    def as_numbers(anchor: fx.Node, stored: fx.Node, codes: torch.Tensor | None = None) -> fx.Node:
        codes = program.value(stored) if codes is None else codes
        if codes is None or not (codes.dtype in (torch.int8, torch.uint8) or is_float8(codes.dtype)):
            return stored
        return _native.as_plain_numbers(program, anchor, codes, program.name(stored))

    def zero_points_of(weight: DequantizeBlocks | DecodeWeight) -> fx.Node | None:
        return weight.zero_point and as_numbers(weight.node, weight.zero_point)

    for lookup in context.views(Embedding):
        if all(DequantizeBlocks.match(user) for user in lookup.node.users):
            table = as_numbers(lookup.node, lookup.table)
            program.replace(lookup.node, program.call(lookup.node, aten.embedding.default, table, lookup.indices))
    for blocks in context.views(DequantizeBlocks):
        if program.value(blocks.codes) is not None:
            blocks.update(codes=as_numbers(blocks.node, blocks.codes), zero_point=zero_points_of(blocks))
    for sparse in context.views(SparseLinear):
        program.replace(sparse.node, _as_dense_matmul(program, sparse, as_numbers(sparse.node, sparse.weight)))
    # All are read first, because a weight can no longer be read once its quantized scales have changed.
    weights = [(view, find_any_weight(program, view.node, view.node)) for view in context.views(DecodeWeight)]
    for decoded, weight in weights:
        if weight is not None:
            codes = as_numbers(decoded.node, decoded.codes, weight.codes)
            decoded.update(codes=codes, zero_point=zero_points_of(decoded), packed_width=None)


def _as_dense_matmul(program: Program, sparse: SparseLinear, codes: fx.Node) -> fx.Node:
    """Write a dense matmul, with zeros for the other inputs. TensorRT for RTX has no sizes that depend on values."""
    add = functools.partial(program.call, sparse.node)
    codes = add(aten.t.default, codes) if sparse.axis else codes
    if sparse.zero_point is not None:
        codes = add(aten.sub.Tensor, codes, program.cast(sparse.node, sparse.zero_point, torch.float32))
    chosen = program.cast(sparse.node, add(aten.ne.Scalar, sparse.columns, 0), torch.float32)
    return add(aten.matmul.default, add(aten.mul.Tensor, sparse.x, chosen), add(aten.mul.Tensor, codes, sparse.scale))


def dequantize_shared_weights_outside_branches(model: ir.Model) -> None:
    """Hoist a DequantizeLinear(w) that is on several sides of an If. The builder lets no codes into a second side."""
    for stored in model.graph.initializers.values():
        readers = [
            node for node in stored.consumers() if node.op_type == "DequantizeLinear" and node.inputs[0] is stored
        ]
        if len({node.graph for node in readers}) > 1:
            for node in readers:
                _move_before(model.graph[0], node)


def _move_before(first: ir.Node, node: ir.Node) -> None:
    """Move a node before `first`, with the constant arithmetic that it reads."""
    if node is first or node.graph is None or first.graph is None:
        return
    node.graph.remove(node)
    first.graph.insert_before(first, node)
    for source in node.predecessors():
        _move_before(node, source)
