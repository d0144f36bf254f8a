"""These passes stop OpenVINO from running the operators after a DequantizeLinear on codes, where it would err."""

import functools

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    codes_of,
    constant_array,
    insert_before,
    operands,
    producer,
    rewrite,
    settings_of,
    value_of_code,
)

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def clamp_before_quantizers(model: ir.Model) -> None:
    """Clip first: Clip(QuantizeLinear(x))  ->  QuantizeLinear(Clip(x)), which gives the same codes

    After a layer, the Clip then needs no guard, and runs in that layer's kernel.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "Clip"]:
        quantizer = producer(node.inputs[0], "QuantizeLinear")
        if quantizer is None or len(quantizer.inputs) < 3 or len(quantizer.outputs[0].uses()) > 1:
            continue
        constants = map(constant_array, (*quantizer.inputs[1:], *operands(node)[1:]))
        if all(constant is not None and constant.ndim == 0 for constant in constants):
            rewrite(node, functools.partial(_clamped_first, quantizer, node))


def _clamped_first(quantizer: ir.Node, clip: ir.Node, op: Builder) -> ir.Value:
    x, *qparams = quantizer.inputs
    scale, zero_point = map(constant_array, qparams)
    codes = map(constant_array, clip.inputs[1:])
    bounds = [None if code is None else value_of_code(code, scale, zero_point) for code in codes]
    return op.QuantizeLinear(op.Clip(x, *bounds), *qparams, **settings_of(quantizer))


def keep_codes_from_clamps_and_sums(model: ir.Model) -> None:
    """Put Max(x, x) before the last node of DequantizeLinear -> other operators -> Clip or ReduceSum.

    OpenVINO would cut a bound down to a whole code. For a sum, it would change the zero point of other quantizers too.
    """
    after_codes = _values_after_codes(model)
    for node in [node for node in all_nodes(model) if node.op_type in ("Clip", "ReduceSum")]:
        if node.inputs[0] in after_codes:
            _stop_codes_before(node)


def keep_codes_from_float_layers(model: ir.Model) -> None:
    """Put Max(x, x) before the layer of DequantizeLinear -> other operators -> layer.

    OpenVINO would carry the codes on into an int8 kernel, whose weight nothing has made safe from saturation.
    """
    after_codes = _values_after_codes(model)
    for node in [node for node in all_nodes(model) if node.op_type in _LAYERS]:
        x, weight, *_ = operands(node)
        if x in after_codes and weight not in after_codes and not producer(x, "DequantizeLinear"):
            _stop_codes_before(node)


def _values_after_codes(model: ir.Model) -> set[ir.Value]:
    """Return the dequantized activations, and what is computed from them before the next layer or quantizer."""
    found: set[ir.Value] = set()
    for node in all_nodes(model):
        is_source = node.op_type == "DequantizeLinear" and not codes_of(node).is_initializer()
        if is_source or (node.op_type not in ("QuantizeLinear", "Shape", *_LAYERS) and found.intersection(node.inputs)):
            found.update(node.outputs)
    return found


def _stop_codes_before(node: ir.Node) -> None:
    op, x = Builder(), node.inputs[0]
    node.replace_input_with(0, op.Max(x, x))
    insert_before(node, op)
