"""These passes keep Qualcomm's compiler from changing the model, or failing on it."""

import functools
import math

import onnx_ir as ir

from torch_onnx_q._graph._onnx_graph import (
    Builder,
    all_nodes,
    constant_array,
    described,
    insert_after,
    operands,
    producer,
    rewrite,
    settings_of,
    type_of,
)

# GELU is x * sigmoid(x * p(x * x)), and these are the coefficients of p, lowest first.
_TANH_FORM = [2 * math.sqrt(2 / math.pi) * term for term in (1, 0.044715)]
_ERF_FORM = [1.5956563, 0.072937582, -0.00024972329, -6.116201e-05, 2.2381642e-06]  # A minimax fit, within 4e-6.
_SHRINK = 16  # The square is divided by this, so that no coefficient is too small for float16.


def clip_codes_by_min_and_max(model: ir.Model) -> None:
    """Replace Clip(codes) with Min(Max(codes)). The compiler would drop some Clips between two equal quantizers."""
    for node in [node for node in all_nodes(model) if node.op_type == "Clip" and len(operands(node)) == 3]:
        if node.outputs[0].dtype == ir.DataType.UINT8:
            rewrite(node, functools.partial(_between, node))


def _between(clip: ir.Node, op: Builder) -> ir.Value:
    codes, low, high = operands(clip)
    codes = codes if constant_array(low) == 0 else described(op.Max(codes, low), ir.DataType.UINT8)
    return codes if constant_array(high) == 255 else op.Min(codes, high)


def count_uneven_padding(model: ir.Model) -> None:
    """Make an average count its padding, if uneven and on both sides, and divide it by each window's own share.

    It would divide by other counts. `ceil_mode` gives such padding.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "AveragePool"]:
        pads = list(node.attributes.get_ints("pads", ()))
        before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
        is_on_both_sides = any(before) or producer(node.inputs[0], "Pad")
        if before != after and is_on_both_sides and not node.attributes.get_int("count_include_pad"):
            rewrite(node, functools.partial(_counting_padding, node))


def _counting_padding(pool: ir.Node, op: Builder) -> ir.Value:
    (x,), counting = operands(pool), settings_of(pool) | {"count_include_pad": 1}
    ones = op.Expand(type_of(pool.outputs[0]).numpy().type(1), op.Concat([1, 1], op.Shape(x, start=2), axis=0))
    return op.Mul(op.AveragePool(x, **counting), op.Reciprocal(op.AveragePool(ones, **counting)))


def _is_quantized(node: ir.Node | None) -> bool:
    """Tell whether the compiler takes a node together with its quantizers, as one operator on integers."""
    if node is None:
        return False
    floats = [value for value in operands(node) if value.dtype is None or value.dtype.is_floating_point()]
    reads_codes = all(producer(value, "DequantizeLinear") for value in floats)
    writes_codes = {user.op_type for user in node.successors()} == {"QuantizeLinear"}
    return reads_codes and writes_codes and not any(value.is_graph_output() for value in node.outputs)


def keep_roundings_between_floats(model: ir.Model) -> None:
    """Repeat a pair between float operators: Q -> DQ  ->  Q -> DQ -> LeakyRelu with a slope of 1 -> Q -> DQ

    The compiler would take such a pair for two casts, and only clip.
    """
    for node in [node for node in all_nodes(model) if node.op_type == "QuantizeLinear"]:
        (x, *qparams), (codes,) = operands(node), node.outputs
        readers = [user for user in codes.consumers() if user.op_type == "DequantizeLinear"]
        is_kept = all(map(_is_read_as_codes, readers)) or _is_quantized(x.producer())
        if is_kept or codes.is_graph_output():
            continue
        op = Builder()
        again = op.QuantizeLinear(op.LeakyRelu(op.DequantizeLinear(codes, *qparams), alpha=1.0), *qparams)
        again.type, again.shape = codes.type, codes.shape
        for added in op.nodes:
            added.metadata_props.update(node.metadata_props)
        for reader in readers:
            reader.replace_input_with(0, again)
        insert_after(node, op)


def _is_read_as_codes(dequantizer: ir.Node) -> bool:
    return not dequantizer.outputs[0].is_graph_output() and all(map(_is_quantized, dequantizer.successors()))


def spell_out_float_gelus(model: ir.Model) -> None:
    """Replace a float GELU with x * Sigmoid(a polynomial). By default the compiler has none, nor an Erf."""
    for node in [node for node in all_nodes(model) if node.op_type == "Gelu" and not _is_quantized(node)]:
        rewrite(node, functools.partial(_by_sigmoid, node))


def _by_sigmoid(gelu: ir.Node, op: Builder) -> ir.Value:
    (x,), is_tanh = operands(gelu), gelu.attributes.get_string("approximate") == "tanh"
    number = type_of(x).numpy().type
    *lower, highest = (number(term * _SHRINK**power) for power, term in enumerate(_TANH_FORM if is_tanh else _ERF_FORM))
    square, total = op.Mul(op.Mul(x, number(1 / _SHRINK)), x), highest
    for term in reversed(lower):
        total = op.Add(op.Mul(square, total), term)
    return op.Mul(x, op.Sigmoid(op.Mul(x, total)))
