"""These passes place the labels by which verification compares layers and quantizers with PyTorch's."""

import dataclasses
import json

import torch
from torch import Tensor, fx

from torch_onnx_q import _ops
from torch_onnx_q._calls._position import MODULE_CALL, NOTED_CALL, ROUNDING, Checkpoint
from torch_onnx_q._graph._fx_nodes import behind_casts, holds_codes, is_float_cast, only_user, source_of
from torch_onnx_q._graph._layer_calls import constant_nodes, layer_calls
from torch_onnx_q._graph._program import Program
from torch_onnx_q._graph._roundings import rounds
from torch_onnx_q._ops._views import Dequantize, Labelled, Quantize
from torch_onnx_q._tensor_tools._kinds import is_float_input


def noted_call(node: fx.Node) -> Checkpoint | None:
    """Return the call of the model that made this node, if the trace counted it."""
    label = node.meta.get("custom", {}).get(NOTED_CALL)
    return label and Checkpoint.parse(json.loads(label))


def forget_noted_calls(program: Program) -> None:
    for node in program.nodes():
        node.meta.get("custom", {}).pop(NOTED_CALL, None)


def on_codes(call: Checkpoint, role: str, scale: float, zero_point: int, quantizer: Quantize) -> Checkpoint:
    """Return a label for codes that are `round(PyTorch's value / scale) + zero_point`, in the quantizer's limits."""
    grid = (scale, zero_point, quantizer.dtype != torch.uint8)
    return dataclasses.replace(call, role=role, grid=grid, limits=(quantizer.low, quantizer.high))


def _label_input(program: Program, node: fx.Node, x: fx.Node, call: Checkpoint) -> None:
    if is_float_input(x.meta.get("val")):
        label = dataclasses.replace(call, role="in0").label()
        node.replace_input_with(x, program.call(node, _ops.checkpoint, x, label))


def label_layers(program: Program, after_static_inputs: bool) -> None:
    """Label the inputs and outputs of quantized layers."""
    # A label between a quantizer and its layer would make verification run other kernels than the file does.
    for layer in layer_calls(program):  # One at a time, since a label may have become the next layer's input.
        node, call = layer.node, noted_call(layer.node)
        if call is None or not isinstance(layer.x, fx.Node) or not any(map(holds_codes, layer.stored.values())):
            continue
        operands = node.all_input_nodes
        if layer.kind != "embedding" and operands.index(layer.x) > operands.index(layer.weight):
            continue  # The recorder would take the weight for the input.
        source = _last_dequantizer(layer.x)
        if source is None:
            _label_input(program, node, layer.x, call)
        if source is not _ops.dequantize or after_static_inputs:  # Otherwise the next quantizer has the label.
            marked = program.call(node.next, _ops.checkpoint, node, dataclasses.replace(call, role="out0").label())
            marked.meta["nn_module_stack"] = node.meta.get("nn_module_stack")
            program.replace(node, marked)


def _last_dequantizer(node: fx.Node) -> object:
    """Return the dequantizing primitive that a value comes from through operators of one tensor, or None."""
    while node.target not in (_ops.dequantize, _ops.dequantize_blocks):
        sources = [source for source in node.all_input_nodes if isinstance(source.meta.get("val"), Tensor)]
        if len(sources) != 1 or node.target is _ops.checkpoint:
            return None
        (node,) = sources
    return node.target


def label_roundings(program: Program) -> None:
    """Label the input of each rounding that stays as written. It then gets PyTorch's input, and no code flips."""
    constant = constant_nodes(program)
    for node in program.nodes():
        call = noted_call(node)
        if call is not None and call.operator == ROUNDING and node not in constant and rounds(program, node):
            _label_input(program, node, source_of(node), call)


def move_labels_onto_codes(program: Program) -> None:
    """Move the label of a module's input or output onto the codes of its static quantizer, which every pass keeps."""
    for marker in program.views(Labelled):
        marker = Labelled.of(marker.node)
        call = Checkpoint.parse(json.loads(marker.label))
        if call.operator != MODULE_CALL or call.grid is not None:
            continue
        quantizer = _quantizer_after(marker.node) if call.side == "in" else _quantizer_before(marker.x)
        if quantizer is None:
            continue
        point = on_codes(call, call.role, quantizer.scale, quantizer.zero_point, quantizer)
        program.replace(marker.node, marker.x)
        program.replace(
            quantizer.node, program.call(quantizer.node.next, _ops.checkpoint, quantizer.node, point.label())
        )


def _quantizer_after(node: fx.Node) -> Quantize | None:
    user = only_user(node)
    while is_float_cast(user):
        user = only_user(user)
    return Quantize.match(user)


def _quantizer_before(node: fx.Node) -> Quantize | None:
    dequantizer = Dequantize.match(behind_casts(node))
    codes = dequantizer and dequantizer.codes
    while marker := Labelled.match(codes):
        codes = marker.x
    return Quantize.match(codes)
