"""ONNX Runtime, with its own operators: packed weights, fused attention and an integer LSTM."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor, fx

from torch_onnx_q import _fx_passes, _ops
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._attention import BiasedAttention, before_head_split
from torch_onnx_q._fx_passes._recurrent import NativeWeights, dequantized_at_load_if_narrow, in_onnx_order
from torch_onnx_q._fx_passes._saturation import for_any_cpu
from torch_onnx_q._fx_passes._storage import find_weight_behind_cast
from torch_onnx_q._graph._aten_views import Embedding, WeightedLayer
from torch_onnx_q._graph._fx_nodes import aten, dtype_of, same_sizes, shape_of
from torch_onnx_q._graph._onnx_graph import RUNTIME_DOMAIN
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._affine import narrowest_bits, pack
from torch_onnx_q._ops._views import Recurrence
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets._onnxruntime_host import OnnxRuntimeHost
from torch_onnx_q._targets._onnxruntime_rewrites import avoid_slow_fusions, prevent_unfaithful_rewrites
from torch_onnx_q._targets._target import Target

_BLOCK_SIZES = (256, 128, 64, 32, 16)  # Those that its block kernels take.


class _Blocks(NamedTuple):
    """A weight in the layout of the block operators."""

    bits: int
    packed: Tensor
    scale: Tensor
    zero_point: Tensor | None


def use_block_kernels(context: Context) -> None:
    """linear(x, dequantize(w))  ->  block_matmul(x, packed w), and the same for embeddings"""
    program, exact = context.program, context.options.exact
    for node in context.nodes(aten.linear.default, aten.embedding.default):
        layer = Embedding.match(node) or WeightedLayer.of(node)
        weight = find_weight_behind_cast(program, layer.table if isinstance(layer, Embedding) else layer.weight, node)
        if weight is None or (blocks := _in_blocks(weight, is_table=isinstance(layer, Embedding))) is None:
            continue
        packed, scale = (
            program.constant(blocks.packed, weight.name),
            program.constant(blocks.scale, weight.part("scale")),
        )
        zero_point = (
            None if blocks.zero_point is None else program.constant(blocks.zero_point, weight.part("zero_point"))
        )
        if isinstance(layer, Embedding):
            result = program.call(node, _ops.block_gather, packed, layer.indices, scale, zero_point, blocks.bits)
        else:
            x = program.cast(node, layer.x, torch.float32)
            bias = None if layer.bias is None else program.cast(node, layer.bias, torch.float32)
            result = program.call(node, _ops.block_matmul, x, packed, scale, zero_point, bias, blocks.bits, exact)
            if not exact:
                context.note_inexact(node, "exact=False: MatMulNBits quantizes its input to int8.")
        program.replace(node, program.cast(node, result, dtype_of(node)))


def _in_blocks(weight: Weight, is_table: bool) -> _Blocks | None:
    if len(weight.sizes) != 2 or weight.code_type not in (torch.int8, torch.uint8) or not weight.stored.numel():
        return None
    (rows, width), (_, group) = weight.sizes, weight.block
    # ONNX Runtime 1.24 misreads a table's 4-bit zero points unless each row has an even number of them.
    in_pairs = is_table and (weight.code_type == torch.uint8 or weight.zero_point is not None)
    block = next((size for size in _BLOCK_SIZES if group % size == 0 and not (in_pairs and width // size % 2)), None)
    if block is None:
        return None

    def per_block(parameter: Tensor) -> Tensor:
        parameter = parameter.repeat_interleave(rows // parameter.shape[0], 0)
        return parameter.repeat_interleave(width // block // parameter.shape[1], 1)

    codes, scale = weight.codes, per_block(weight.scales)
    bits = max(narrowest_bits(codes), 4)
    middle = 2 ** (bits - 1)
    zero_point = torch.zeros(scale.shape) if weight.zero_point is None else per_block(weight.zero_point).float()
    if weight.code_type == torch.int8:  # `pack` moves the codes up.
        zero_point = zero_point + middle
    if weight.offset is not None:
        zero_point = zero_point - per_block(weight.offset).float() / scale.float()
    if (zero_point == middle).all():
        return _Blocks(bits, pack(codes, bits), scale, None)
    if torch.equal(zero_point, zero_point.round().clamp(0, 2**bits - 1)):
        return _Blocks(bits, pack(codes, bits), scale, pack(zero_point.to(torch.uint8), bits))
    takes_fractions = not is_table and bits == 4 and zero_point.isfinite().all()
    return _Blocks(bits, pack(codes, bits), scale, zero_point) if takes_fractions else None


def as_multi_head_attention(program: Program, call: BiasedAttention) -> fx.Node | None:
    joined = [before_head_split(part) for part in (call.query, call.key, call.value)]
    if not all(joined) or not _fits_multi_head_attention(call):
        return None
    add, heads, seen = functools.partial(program.call, call.node), shape_of(call.query)[1], call.seen
    y = add(_ops.fused_attention, *joined, call.bias, heads, call.scale)
    if seen is not None and shape_of(seen)[1] == 1:  # Applied here, it leaves the split below to cancel out.
        y, seen = add(aten.mul.Tensor, y, add(aten.squeeze.dim, seen, 1)), None
    split = add(aten.view.default, y, [program.size(call.node, y, 0), program.size(call.node, y, 1), heads, -1])
    y = add(aten.transpose.int, split, 1, 2)
    return y if seen is None else add(aten.mul.Tensor, y, seen)


def _fits_multi_head_attention(call: BiasedAttention) -> bool:
    """It broadcasts only the batch and head axes of a bias, and takes a scale of 0 for none."""
    query, key = shape_of(call.query), shape_of(call.key)
    fits_bias = call.bias is None or same_sizes(shape_of(call.bias)[2:], (query[2], key[2]))
    return call.scale != 0 and fits_bias and same_sizes(query[:2], key[:2])


def as_integer_lstm(
    context: Context, layer: Recurrence, from_input: Weight, from_hidden: Weight
) -> NativeWeights | None:
    """DynamicQuantizeLSTM, which takes symmetric weights only."""
    if layer.cell != "lstm" or from_input.zero_point is not None or from_hidden.zero_point is not None:
        return None
    program, codes, parameters = context.program, [], []
    for given in (from_input, from_hidden):
        weight = for_any_cpu(context, in_onnx_order("lstm", given), layer.node, 255)
        scale, zero_point = weight.vectors()
        zero_point = torch.zeros_like(scale, dtype=weight.code_type) if zero_point is None else zero_point
        codes.append(program.constant(weight.codes.T, weight.name))
        for vector, part in ((scale, "scale"), (zero_point, "zero_point")):
            parameters.append(program.constant(vector.expand(weight.sizes[0]).contiguous(), weight.part(part)))
    input_weight, hidden_weight = codes
    return NativeWeights(input_weight, hidden_weight, parameters)


TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.FINDING_LAYERS,
        functools.partial(
            _fx_passes.use_native_recurrences, inexact_forms=(as_integer_lstm, dequantized_at_load_if_narrow)
        ),
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        _fx_passes.use_integer_kernels,
        functools.partial(_fx_passes.lower_attention, preferred=as_multi_head_attention),
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        use_block_kernels,  # Before gathers are split and codes are packed the portable way.
        *_fx_passes.STORING,
    ),
    ir_passes=(prevent_unfaithful_rewrites, avoid_slow_fusions),
    host=OnnxRuntimeHost(),
    has_shaped=lambda model: RUNTIME_DOMAIN in model.opset_imports,
)
