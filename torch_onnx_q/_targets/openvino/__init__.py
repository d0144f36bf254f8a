"""This target writes QDQ throughout, in forms that OpenVINO's low-precision rewrites leave faithful."""

import dataclasses
import functools
import pathlib

import torch
from torch import fx

from torch_onnx_q import _fx_passes
from torch_onnx_q._fx_passes import Context, Kernels
from torch_onnx_q._fx_passes._integer_forms import as_requantizing_conv
from torch_onnx_q._fx_passes._layer_on_codes import LayerOnCodes
from torch_onnx_q._fx_passes._qdq_form import dequantized_by_channel
from torch_onnx_q._fx_passes._recurrent import dequantized_at_load
from torch_onnx_q._fx_passes._saturation import for_any_cpu
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import is_float8, module_path
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ir_passes import pair_quantizers
from torch_onnx_q._ir_passes._older_forms import gather_circular_padding
from torch_onnx_q._ops._views import Dequantize
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets._target import Capabilities, Driver, Target
from torch_onnx_q._targets.onnxruntime._host import ReferenceHost
from torch_onnx_q._targets.openvino._carried_codes import (
    clamp_before_quantizers,
    keep_codes_from_clamps_and_sums,
    keep_codes_from_float_layers,
)
from torch_onnx_q._targets.openvino._float_inputs import keep_inputs_in_float
from torch_onnx_q._targets.openvino._rewrites import (
    clip_before_16_bit_quantizers,
    hide_masks,
    hide_unfit_weights,
    keep_padding_out_of_averages,
    round_before_float8_casts,
    spell_out_tiny_scales,
)
from torch_onnx_q._targets.openvino._saturation import can_be_halved, halve_saturating_weights

_EXPANDED = "OpenVINO has no kernel for {} here. It expands such a weight to float as it loads the file."
# Each is one sentence, so that the summary shows the settings whatever its next step is.
_USES_BFLOAT16 = (
    'On some CPUs, OpenVINO computes these layers in bfloat16, unless you compile with INFERENCE_PRECISION_HINT="f32".'
)
_ROUNDS_INPUTS = (
    "On some CPUs, OpenVINO rounds the inputs of these layers to int8 or bfloat16, "
    'unless you compile with INFERENCE_PRECISION_HINT="f32" and DYNAMIC_QUANTIZATION_GROUP_SIZE=0.'
)


def _note_roundings(context: Context, layer: fx.Node) -> None:
    context.findings.note(_USES_BFLOAT16 if context.options.exact else _ROUNDS_INPUTS, module_path(layer))


def with_qdq_weight(context: Context, layer: LayerOnCodes) -> bool:
    """Put the weight in QDQ form. OpenVINO fuses any static QDQ layer, whatever its bias and whatever follows it."""
    if not isinstance(layer.input, Dequantize):
        return False
    if can_be_halved(layer):
        context = dataclasses.replace(context, guards_at_load=True)
    is_compressed = layer.call.is_linear and not can_be_halved(layer)  # It runs in float, and so cannot saturate.
    weight = layer.weight if is_compressed else for_any_cpu(context, layer.weight, layer.node, layer.highest_code)
    if is_compressed or (layer.call.is_linear and weight.code_type == torch.uint8):
        _note_roundings(context, layer.node)
    layer.call.update(weight=dequantized_by_channel(context.program, layer.node, weight, layer.call.output_axis))
    return True


def _has_a_kernel(layer: WeightedLayer, weight: Weight) -> bool:
    """Tell whether OpenVINO's kernel fits. It would take a scale for each input as one for each output."""
    return not is_float8(weight.code_type) and weight.block[1] > 1


def keep_weights_compressed(context: Context) -> None:
    """Store integers and float4 in their native types, which OpenVINO's kernel decompresses. A lookup needs bytes."""
    program = context.program
    # Its VNNI kernel takes no signed codes with zero points.
    kernels = Kernels(_has_a_kernel, zero_points_are_unsigned=True)
    for matmul in _fx_passes.use_standard_form(context, kernels):
        _note_roundings(context, matmul)
    for layer in context.views(WeightedLayer):
        weight = find_any_weight(program, layer.weight, layer.node)
        if weight is not None:
            context.findings.note(_EXPANDED.format(weight.scheme()), module_path(layer.node))


TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.FINDING_LAYERS,
        # OpenVINO miscomputes one of two recurrent operators that read the same input.
        functools.partial(
            _fx_passes.use_native_recurrences, inexact_forms=(dequantized_at_load,), may_share_an_input=False
        ),
        # OpenVINO runs MatMulInteger in int32. Its kernel for compressed weights can quantize activations.
        _fx_passes.dynamic_linear_on_floats,
        _fx_passes.lower_dynamic_recurrence,
        functools.partial(_fx_passes.use_integer_kernels, forms=(with_qdq_weight, as_requantizing_conv)),
        keep_weights_compressed,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        *_fx_passes.STORING,
    ),
    ir_passes=(
        gather_circular_padding,
        clamp_before_quantizers,
        pair_quantizers,
        keep_padding_out_of_averages,
        spell_out_tiny_scales,
        hide_masks,
        clip_before_16_bit_quantizers,
        round_before_float8_casts,
        keep_codes_from_clamps_and_sums,
        keep_codes_from_float_layers,
        halve_saturating_weights,
        hide_unfit_weights,
        keep_inputs_in_float,  # After that, which would hide the form that it writes.
    ),
    host=ReferenceHost(),
    capabilities=Capabilities(stops_on_reshapes=True, runs_on_this_cpu=True),
    driver=Driver("OpenVINO {}", pathlib.Path(__file__).with_name("_driver.py"), "openvino"),
)
