"""This target uses ONNX Runtime's own operators for packed weights, fused attention and an integer LSTM."""

import dataclasses
import functools

import torch
from torch import fx

from torch_onnx_q import _fx_passes, _ops
from torch_onnx_q._fx_passes import Context
from torch_onnx_q._fx_passes._attention import BiasedAttention, before_head_split
from torch_onnx_q._fx_passes._recurrent import NativeWeights, dequantized_at_load_if_narrow, in_onnx_order
from torch_onnx_q._fx_passes._saturation import for_any_cpu
from torch_onnx_q._graph._fx_nodes import aten, same_sizes, shape_of
from torch_onnx_q._graph._program import Program
from torch_onnx_q._ops._views import Recurrence
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets._target import Capabilities, Target
from torch_onnx_q._targets.onnxruntime._blocks import use_block_kernels
from torch_onnx_q._targets.onnxruntime._cache import fuse_cached_attention
from torch_onnx_q._targets.onnxruntime._experts import fuse_experts
from torch_onnx_q._targets.onnxruntime._host import OnnxRuntimeHost
from torch_onnx_q._targets.onnxruntime._joining import join_layers
from torch_onnx_q._targets.onnxruntime._norms import fuse_rms_norms
from torch_onnx_q._targets.onnxruntime._plain_steps import shorten_plain_steps
from torch_onnx_q._targets.onnxruntime._planes import use_four_bit_planes
from torch_onnx_q._targets.onnxruntime._rewrites import prevent_unfaithful_rewrites
from torch_onnx_q._targets.onnxruntime._rotary import fuse_rotations
from torch_onnx_q._targets.onnxruntime._saturation import choose_weights_at_load
from torch_onnx_q._targets.onnxruntime._shapes import compute_fewer_shapes
from torch_onnx_q._targets.onnxruntime._speed import (
    avoid_slow_fusions,
    pool_in_place_of_means,
    reshape_codes_before_casting,
)
from torch_onnx_q._targets.onnxruntime._translations import RUNTIME_DOMAIN, TRANSLATIONS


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
    """Tell whether the operator fits. It broadcasts only a bias's batch and heads, and takes a scale of 0 for none."""
    query, key = shape_of(call.query), shape_of(call.key)
    fits_bias = call.bias is None or same_sizes(shape_of(call.bias)[2:], (query[2], key[2]))
    return call.scale != 0 and fits_bias and same_sizes(query[:2], key[:2])


def as_integer_lstm(
    context: Context, layer: Recurrence, from_input: Weight, from_hidden: Weight
) -> NativeWeights | None:
    """Store the weights for DynamicQuantizeLSTM, which takes symmetric ones only."""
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


FAITHFUL_AND_FAST = (
    pool_in_place_of_means,
    reshape_codes_before_casting,
    prevent_unfaithful_rewrites,
    avoid_slow_fusions,
)
CAPABILITIES = Capabilities(
    stops_on_checks=True,
    chooses_weights_at_load=True,
    loads_merged_graphs=True,
    runs_on_this_cpu=True,
    has_dynamic_kernels=True,
)
TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.STAYING_ON_CODES,
        functools.partial(
            _fx_passes.use_native_recurrences, inexact_forms=(as_integer_lstm, dequantized_at_load_if_narrow)
        ),
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        _fx_passes.split_off_offsets,
        _fx_passes.use_integer_kernels,
        _fx_passes.keep_float16,
        fuse_experts,
        use_four_bit_planes,
        use_block_kernels,  # Before gathers are split and codes are packed the portable way.
        fuse_rms_norms,
        fuse_rotations,
        _fx_passes.merge_repeated_calls,
        join_layers,
        fuse_cached_attention,
        functools.partial(_fx_passes.lower_attention, preferred=as_multi_head_attention),
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        shorten_plain_steps,  # After the last merge, which leaves a graph with branches alone.
        *_fx_passes.STORING,
        _fx_passes.loop_over_experts,
    ),
    ir_passes=(compute_fewer_shapes, *FAITHFUL_AND_FAST, choose_weights_at_load),
    host=OnnxRuntimeHost(),
    capabilities=dataclasses.replace(CAPABILITIES, gives_last_logits=True),
    translations=TRANSLATIONS,
    has_shaped=lambda model: RUNTIME_DOMAIN in model.opset_imports,
)
