"""This target writes QDQ at fixed sizes for Qualcomm's NPU (ONNX Runtime's QNN provider). The rest is float16."""

import functools
import pathlib

import onnx_ir as ir
import torch

from torch_onnx_q import _fx_passes, _ops
from torch_onnx_q._fx_passes import Context, _native
from torch_onnx_q._fx_passes._codes import shift_codes
from torch_onnx_q._fx_passes._layer_on_codes import LayerOnCodes
from torch_onnx_q._fx_passes._qdq_form import output_quantizer, with_integer_bias, write_qdq
from torch_onnx_q._graph._aten_views import WeightedLayer
from torch_onnx_q._graph._fx_nodes import calls, module_path
from torch_onnx_q._graph._layer_calls import constant_nodes
from torch_onnx_q._graph._onnx_graph import operands
from torch_onnx_q._graph._weights import find_any_weight
from torch_onnx_q._ir_passes import pair_quantizers
from torch_onnx_q._ir_passes._older_forms import gather_circular_padding
from torch_onnx_q._ops._views import DequantizeBlocks, Quantize, Recurrence
from torch_onnx_q._targets._target import Driver, Rules, Target, Violation, violations_of
from torch_onnx_q._targets.onnxruntime._host import ReferenceHost
from torch_onnx_q._targets.onnxruntime._rewrites import prevent_unfaithful_rewrites
from torch_onnx_q._targets.qnn._rewrites import (
    clip_codes_by_min_and_max,
    count_uneven_padding,
    keep_roundings_between_floats,
    spell_out_float_gelus,
)

_SHARE_OF_A_STEP = 1 / 8  # By which rounding a bias may move an output. The layer's only other form is float16.
_STATIC = (
    "Calibrate the activations instead, with prepare_fx and convert_fx, with PT2E or with QAT, "
    "or export for the CPU with the default target."
)
_FIXED = "Give every axis a fixed size. Export one file for each size, or pad inputs to one size."
_NARROWER = "Compute in float32 there, or keep that part of the model on the CPU in a file of its own."
_INTEGERS = "Quantize activations to integers of 8 or 16 bits."
_IN_FLOAT16 = (
    "The NPU runs a layer on integers only between two static quantizers of one type, with weights that are "
    "symmetric per channel or have one scale. It computes the others in float16."
)


def refuse_dynamic_quantization(context: Context) -> None:
    constant = constant_nodes(context.program)
    layers = [
        *context.nodes(_ops.dynamic_linear, _ops.quantize_dynamic),
        *(layer.node for layer in context.views(Recurrence) if layer.scale is not None),
        *(values.node for values in context.views(DequantizeBlocks) if _has_its_own_range(values, constant)),
    ]
    RULES.refuse([Violation("dynamic quantization", module_path(node), _STATIC) for node in layers])


def _has_its_own_range(values: DequantizeBlocks, constant: set[torch.fx.Node]) -> bool:
    return values.scale not in constant and calls(values.codes, _ops.quantize_blocks)


def use_unsigned_16_bit_codes(context: Context) -> None:
    """Shift int16 codes and their zero points to uint16, which all of the NPU's operators take."""
    for quantizer in context.views(Quantize):
        if quantizer.dtype == torch.int16:
            shift_codes(context.program, quantizer, 2**15, torch.uint16)


def as_npu_layer(context: Context, layer: LayerOnCodes) -> bool:
    """Write QDQ with an int32 bias, and with int8 weights around zero where each channel has its own scale."""
    if layer.weight.scales.numel() > 1:
        layer = LayerOnCodes(layer.call, _native.signed(layer.weight), layer.input)
        if layer.weight.zero_point is not None:
            return False
    quantizer = output_quantizer(layer)
    fitted = None if quantizer is None else with_integer_bias(context, layer, quantizer, _SHARE_OF_A_STEP)
    if fitted is not None:
        write_qdq(context.program, layer.call, *fitted)
    return fitted is not None


def note_float_layers(context: Context) -> None:
    for layer in context.views(WeightedLayer):
        if find_any_weight(context.program, layer.weight, layer.node) is not None:
            context.findings.note(_IN_FLOAT16, module_path(layer.node))


def _violations(model: ir.Model) -> list[Violation]:
    with_dynamic_axes = [value for value in model.graph.inputs if value.shape is None or not value.shape.is_static()]
    dynamic = [Violation("dynamic axes", None, _FIXED)] if with_dynamic_axes else []
    return dynamic + violations_of(model, _check)


def _check(node: ir.Node) -> tuple[str, str] | None:
    if any(value.dtype == ir.DataType.DOUBLE for value in (*operands(node), *node.outputs)):
        return "float64", _NARROWER
    is_float8 = node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).name.startswith("FLOAT8")
    if is_float8 and not operands(node)[0].is_initializer():
        return "float8 activations", _INTEGERS
    return None


RULES = Rules(_violations, "Qualcomm's NPU cannot run this model.", _STATIC)

TARGET = Target(
    fx_passes=(
        *_fx_passes.TIDYING,
        refuse_dynamic_quantization,
        _fx_passes.use_unsigned_activations,
        *_fx_passes.FINDING_LAYERS,
        use_unsigned_16_bit_codes,
        _fx_passes.use_native_recurrences,
        functools.partial(
            _fx_passes.use_integer_kernels,
            forms=(as_npu_layer,),
            input_types=(torch.uint8, torch.uint16),
        ),
        note_float_layers,
        _fx_passes.lower_attention,
        _fx_passes.cancel_head_split,
        _fx_passes.merge_repeated_calls,
        # ONNX Runtime expands a whole table for it, since it has no arithmetic on gathered codes.
        *(step for step in _fx_passes.STORING if step is not _fx_passes.gather_before_dequantizing),
    ),
    ir_passes=(
        gather_circular_padding,
        count_uneven_padding,
        prevent_unfaithful_rewrites,  # ONNX Runtime rewrites the file before the provider sees it.
        clip_codes_by_min_and_max,
        pair_quantizers,
        spell_out_float_gelus,
        keep_roundings_between_floats,
    ),
    host=ReferenceHost(),
    rules=RULES,
    driver=Driver("QNN {} (HTP)", pathlib.Path(__file__).with_name("_driver.py"), "onnxruntime-qnn", noise=2**-11),
)
