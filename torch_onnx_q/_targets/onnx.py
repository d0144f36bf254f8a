"""The default target writes standard operators only, which ONNX Runtime runs faithfully and on integer kernels."""

import onnx_ir as ir

from torch_onnx_q import _fx_passes
from torch_onnx_q._fx_passes import Context, Kernels
from torch_onnx_q._fx_passes._native import is_integer
from torch_onnx_q._fx_passes._runs import BLOCK_SIZES
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import behind_casts, module_path
from torch_onnx_q._graph._mixtures import steps_of_experts
from torch_onnx_q._graph._onnx_graph import Builder, all_nodes, insert_before, operands, producer
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ops._views import Dequantize
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._targets._target import Target
from torch_onnx_q._targets.onnxruntime import CAPABILITIES, FAITHFUL_AND_FAST
from torch_onnx_q._targets.onnxruntime._host import OnnxRuntimeHost
from torch_onnx_q._targets.onnxruntime._packing import keep_matmuls_packed
from torch_onnx_q._targets.onnxruntime._saturation import choose_weights_at_load

_INEXACT = "exact=False: the weight is in blocks under DequantizeLinear, and a runtime may quantize the input to int8."
_EXPANDED = "ONNX Runtime expands these weights to float as it loads the file, so they save no memory or time there."
_PACKED = " target='onnxruntime' keeps most narrow weights packed, and so does exact=False."


def use_standard_form_if_inexact(context: Context) -> None:
    """Use the form that ONNX Runtime keeps packed. It then quantizes the input, unless the session forbids it."""
    if not context.options.exact:
        of_experts = steps_of_experts(context.program)  # Their weights are gathered, and so no runtime packs them.
        kernels = Kernels(
            lambda layer, weight: layer.node not in of_experts and _has_a_packed_kernel(layer, weight), BLOCK_SIZES
        )
        for layer in _fx_passes.use_standard_form(context, kernels):
            context.note_inexact(layer, _INEXACT)


def _has_a_packed_kernel(layer: WeightedLayer, weight: Weight) -> bool:
    """Accept integer weights, but keep static layers exact. It dequantizes float8 per call, and cannot load float4."""
    return is_integer(weight) and Dequantize.match(behind_casts(layer.x)) is None


def note_expanded_weights(context: Context) -> None:
    """Note the layers that are left with a float kernel."""
    of_experts = steps_of_experts(context.program)
    for layer in context.views(WeightedLayer):
        if layer.node not in of_experts and find_any_weight(context.program, layer.weight, layer.node) is not None:
            has_remedy = layer.is_linear and context.options.exact
            context.findings.note(_EXPANDED + _PACKED * has_remedy, module_path(layer.node))


def keep_biases_from_opencv(model: ir.Model) -> None:
    """Put an Identity after the weight of Gemm(x, DequantizeLinear(w), DequantizeLinear(b)).

    OpenCV fails as it fuses such a layer. ONNX Runtime removes the Identity first, and so still fuses it.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "Gemm" and len(operands(node)) == 3]:
        if all(producer(value, "DequantizeLinear") for value in node.inputs):
            op = Builder()
            node.replace_input_with(1, op.Identity(node.inputs[1]))
            insert_before(node, op)


TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.STAYING_ON_CODES,
        _fx_passes.use_native_recurrences,
        _fx_passes.lower_dynamic_linear,
        _fx_passes.lower_dynamic_recurrence,
        _fx_passes.split_off_offsets,
        _fx_passes.use_integer_kernels,
        use_standard_form_if_inexact,
        note_expanded_weights,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        *_fx_passes.STORING,
        _fx_passes.loop_over_experts,
    ),
    ir_passes=(*FAITHFUL_AND_FAST, keep_matmuls_packed, keep_biases_from_opencv, choose_weights_at_load),
    host=OnnxRuntimeHost(),
    capabilities=CAPABILITIES,
)
