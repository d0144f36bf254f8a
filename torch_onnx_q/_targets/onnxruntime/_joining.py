"""This pass joins layers that read one input, such as Q, K and V, into one wider layer."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence

import torch
from torch import fx

from torch_onnx_q import _ops
from torch_onnx_q._calls._position import Checkpoint
from torch_onnx_q._fx_passes._context import Context
from torch_onnx_q._graph._fx_nodes import (
    ancestry,
    aten,
    behind_casts,
    dtype_of,
    is_float_cast,
    only_user,
    shape_of,
    source_of,
)
from torch_onnx_q._graph._program import LABELS, Program
from torch_onnx_q._ops._views import named_arguments
from torch_onnx_q._targets.onnxruntime._matching import Mismatch, noting_mismatch, results_of
from torch_onnx_q._text._log import tolerated

# By kernel: its arguments that run along the outputs, each with that axis. All others must be the same.
_ALONG_OUTPUTS: dict[object, dict[str, int]] = {
    _ops.block_matmul: {"packed": 0, "scale": 0, "zero_point": 0, "bias": 0},
    _ops.integer_matmul: {"weight": 1, "weight_scale": 0, "weight_zero_point": 0, "bias": 0},
    _ops.table_matmul: {"packed": 0, "scale": 0},
}
_COUNT_OF_OUTPUTS = "outputs"
_WORTH_FREEING = 4_000_000  # Bytes. Each time takes a walk over the graph.


def join_layers(context: Context) -> None:
    """Join layers that share an input: matmul(x, a), matmul(x, b)  ->  split(matmul(x, cat(a, b)))"""
    program = context.program
    if any(program.nodes(_ops.branch, _ops.loop_exit)):
        return  # It could pull a layer out of the branch that guards it.
    siblings: dict[tuple[object, fx.Node], list[fx.Node]] = {}
    for node in context.nodes(*_ALONG_OUTPUTS):
        siblings.setdefault((node.target, source_of(node)), []).append(node)
    for layers in siblings.values():
        while len(layers) > 1:
            first, *others = layers
            alike = [other for other in others if _can_join(program, first, other)]
            layers = [other for other in others if other not in alike]
            with noting_mismatch(context, "layers that share an input", first):
                _check(program, [first, *(alike or others)])
                _join(program, [first, *alike])


def _can_join(program: Program, *layers: fx.Node) -> bool:
    with tolerated("two layers cannot be joined", Mismatch):
        _check(program, layers)
        return True
    return False


def _check(program: Program, layers: Sequence[fx.Node]) -> None:
    given, along = list(map(named_arguments, layers)), _ALONG_OUTPUTS[layers[0].target]
    for name in (name for name in given[0] if name != _COUNT_OF_OUTPUTS):
        parts = [call[name] for call in given]
        if name not in along or None in parts:
            if any(part != parts[0] for part in parts):
                raise Mismatch(f"they differ in their {name.replace('_', ' ')}")
        elif not all(map(functools.partial(_is_constant, program), parts)):
            raise Mismatch(f"their {name.replace('_', ' ')} is computed at run time")
        elif len({(dtype_of(part), _across(part, along[name])) for part in parts}) > 1:
            raise Mismatch("their weights differ in width or in the size of their groups")
    weights = [call[next(iter(along))] for call in given]
    if any(len(weight.users) > 1 for weight in weights):
        raise Mismatch("another layer shares one of their weights, which would be stored twice")
    if layers[0].target is _ops.table_matmul and shape_of(source_of(layers[0]))[-1] % given[0]["block"]:
        raise Mismatch("their groups run across rows")
    if layers[0].target is _ops.integer_matmul and not all(_label_of_output(_last_call(layer)) for layer in layers):
        raise Mismatch("verification could no longer tell their weights apart")


def _is_constant(program: Program, node: fx.Node) -> bool:
    return all(step.op != "placeholder" or program.value(step) is not None for step in ancestry(node))


def _across(node: fx.Node, axis: int) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(shape_of(node)) if index != axis)


def _last_call(layer: fx.Node) -> fx.Node:
    """Return the layer's last call. A kernel may give float32, which a 16-bit model casts."""
    user = only_user(layer)
    return user if is_float_cast(user) and not layer.meta.get(LABELS) else layer


def _label_of_output(node: fx.Node) -> Checkpoint | None:
    points = [Checkpoint.parse(json.loads(label)) for label in node.meta.get(LABELS, ())]
    return next((point for point in points if point.side == "out"), None)


def _join(program: Program, layers: Sequence[fx.Node]) -> None:
    first, widths = layers[0], [shape_of(layer)[-1] for layer in layers]
    arguments, parts = named_arguments(first), {source for layer in layers for source in layer.all_input_nodes}
    for name, axis in _ALONG_OUTPUTS[first.target].items():
        if arguments[name] is not None:
            arguments[name] = _joined(program, first, [named_arguments(layer)[name] for layer in layers], widths, axis)
    if _COUNT_OF_OUTPUTS in arguments:
        arguments[_COUNT_OF_OUTPUTS] = sum(widths)
    joined, outputs = program.call(first, first.target, *arguments.values()), list(map(_last_call, layers))
    if len(set(map(dtype_of, outputs))) > 1:
        outputs = list(layers)
    joined = program.cast(first, joined, dtype_of(outputs[0]))
    _move_labels(outputs, joined, widths)
    for output, part in zip(outputs, results_of(program, program.call(first, _ops.split_columns, joined, widths))):
        program.replace(output, part)
    if sum(tensor.nbytes for tensor in map(program.value, parts) if tensor is not None) > _WORTH_FREEING:
        program.drop_unused()  # Or all weights would be held twice.


def _joined(program: Program, anchor: fx.Node, parts: Sequence[fx.Node], widths: Sequence[int], axis: int) -> fx.Node:
    sources = list(map(behind_casts, parts))
    if any(program.value(source) is None for source in sources):  # Quantized scales stay so in the file.
        for step in (step for part in parts for step in ancestry(part) if step.op != "placeholder" and step > anchor):
            anchor.prepend(step)
        return program.call(anchor, aten.cat.default, list(parts), axis)
    tensors = [program.tensor(source) for source in sources]
    values = torch.cat([t if t.dim() else t.expand(width) for t, width in zip(tensors, widths)], axis)
    return program.cast(
        anchor, program.constant(values, _joined_name(list(map(program.name, sources)))), dtype_of(parts[0])
    )


def _joined_name(names: Sequence[str]) -> str:
    """Return one name for the parts, such as 'mlp.gate+up.weight'."""
    paths = [name.split(".") for name in names]
    if len(set(map(len, paths))) > 1:
        return "+".join(names)
    return ".".join("+".join(dict.fromkeys(level)) for level in zip(*paths))


def _move_labels(outputs: Sequence[fx.Node], joined: fx.Node, widths: Sequence[int]) -> None:
    """Move the output checkpoints to the joined layer, so that a later fusion need not keep the parts."""
    points = list(map(_label_of_output, outputs))
    if not all(points):
        return
    spans = itertools.pairwise([0, *itertools.accumulate(widths)])
    for output, point, columns in zip(outputs, filter(None, points), spans):
        output.meta[LABELS] = [label for label in output.meta[LABELS] if Checkpoint.parse(json.loads(label)) != point]
        joined.meta.setdefault(LABELS, []).append(dataclasses.replace(point, columns=columns).label())
