"""These functions cut a graph at its checkpoints, so that each piece can be given PyTorch's values."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from torch_onnx_q._calls._position import Checkpoint
from torch_onnx_q._graph._onnx_graph import (
    CHECKPOINTS,
    MODULE,
    Builder,
    insert_after,
    is_from_the_model,
    producer,
    sizes_of,
    type_of,
    values_read,
    with_inner_nodes,
)
from torch_onnx_q._graph._onnx_layers import is_heavy

_READS_CODES = ("MatMulInteger", "DequantizeLinear", "QLinearConv")


@dataclasses.dataclass
class Segment:
    """A `Segment` holds the nodes that compute one checkpoint, or one output, from earlier checkpoints."""

    value: ir.Value
    checkpoints: list[Checkpoint]  # Empty for an output that is no checkpoint.
    nodes: list[ir.Node]
    fed_as: str = ""

    @property
    def columns(self) -> slice:
        """Return its part of the value's last axis. Joined layers share a value."""
        bounds = self.checkpoints[0].columns if self.checkpoints else None
        return slice(*bounds) if bounds else slice(None)

    @property
    def tolerance(self) -> int:
        return max((point.leeway or 0 for point in self.checkpoints), default=0)

    def has_share(self, share: float) -> bool:
        """Tell whether the column that lies this far along the value is its own."""
        return self.columns == slice(None) or self.columns.start <= share * sizes_of(self.value)[-1] < self.columns.stop

    def own_part(self, array: np.ndarray) -> np.ndarray:
        return array if self.columns == slice(None) else array[..., self.columns]

    def all_nodes(self) -> list[ir.Node]:
        return with_inner_nodes(self.nodes)

    def has(self, *op_types: str) -> bool:
        return any(node.op_type in op_types for node in self.all_nodes())

    def hides_checkpoints(self) -> bool:
        """Tell whether it has labelled layers that no cut reaches: in an If or a Loop, or in conditional calls."""
        return any(
            node.graph is not self.value.graph or (point.is_conditional and point.side == "out")
            for node in self.all_nodes()
            for value in node.outputs
            for point in _checkpoints_of(value)
        )

    def heavy_nodes(self) -> list[ir.Node]:
        return list(filter(is_heavy, self.all_nodes()))

    def weights(self) -> list[ir.Value]:
        """Return the 8-bit weights that its integer operators read as they are stored."""
        read = (value for node in self.all_nodes() if node.op_type in _READS_CODES for value in node.inputs)
        read = (_before_moving_up(value) for value in read)
        stored = (value for value in read if value is not None and value.is_initializer() and value.shape is not None)
        return [v for v in stored if v.dtype in (ir.DataType.INT8, ir.DataType.UINT8) and len(sizes_of(v)) > 1]

    def module(self) -> str | None:
        """Return its last module that has stored tensors, which is where a wrong one would be."""
        owners = [
            node
            for node in self.nodes
            if any(value.is_initializer() and is_from_the_model(value) for value in values_read(node))
        ]
        heavy = self.heavy_nodes()
        chosen = heavy if heavy and (self.weights() or not owners) else owners
        return chosen[-1].metadata_props.get(MODULE) if chosen else None


def _before_moving_up(codes: ir.Value | None) -> ir.Value | None:
    """Return the signed codes that a file makes unsigned ones of, as it loads."""
    add = producer(codes, "Add")
    cast = producer(add.inputs[0], "Cast") if add is not None and add.outputs[0].dtype == ir.DataType.UINT8 else None
    return codes if cast is None else cast.inputs[0]


def _checkpoints_of(value: ir.Value) -> list[Checkpoint]:
    return [Checkpoint.parse(json.loads(line)) for line in value.metadata_props.get(CHECKPOINTS, "").splitlines()]


def find_segments(model: ir.Model) -> list[Segment]:
    graph = model.graph
    order = {node: index for index, node in enumerate(graph)}
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    marked = {
        value: points
        for value in values
        if value.dtype is not None and (points := [each for each in _checkpoints_of(value) if not each.is_conditional])
    }

    def nodes_behind(value: ir.Value) -> list[ir.Node]:
        found, pending = set(), [value]
        while pending:
            node = pending.pop().producer()
            if node in order and node not in found:
                found.add(node)
                pending += [] if node.op_type == "Shape" else [v for v in values_read(node) if v not in marked]
        return sorted(found, key=order.__getitem__)

    results = [*marked, *(value for value in graph.outputs if value not in marked)]
    return [
        Segment(value, points, nodes_behind(value)) for value in results for points in _by_layer(marked.get(value, []))
    ]


def _by_layer(points: list[Checkpoint]) -> list[list[Checkpoint]]:
    return [[point] for point in points if point.columns] or [points]


def cut(model: ir.Model, segments: list[Segment]) -> None:
    """Make each checkpoint an output, and let what follows it read a new input instead."""
    for segment in segments:
        if segment.checkpoints and type_of(segment.value).name.startswith("FLOAT8"):
            segment.value = _through_float32(segment.value)
    read = {segment.value for segment in segments if segment.value.uses()}
    for segment in segments:
        if not segment.checkpoints:
            continue
        value = segment.value
        segment.fed_as = f"{value.name}.from_pytorch" if value in read else ""
        if value.uses():
            fed = ir.Value(name=segment.fed_as, type=value.type, shape=value.shape)
            for node, position in list(value.uses()):
                node.replace_input_with(position, fed)
            model.graph.inputs.append(fed)
        if not value.is_graph_output() and not value.is_graph_input():
            model.graph.outputs.append(value)


def _through_float32(value: ir.Value) -> ir.Value:
    """Return a float32 copy that all readers of a float8 value then read. ONNX Runtime takes no float8 arrays."""
    source, readers, op = value.producer(), list(value.uses()), Builder()
    if source is None:
        return value
    wide = op.cast(value, ir.DataType.FLOAT)
    narrow = op.cast(wide, type_of(value))
    wide.name, narrow.name = f"{value.name}.wide", f"{value.name}.narrow"
    insert_after(source, op)
    for node, position in readers:
        node.replace_input_with(position, narrow)
    return wide


def as_in_file(
    segment: Segment, values: Mapping[Checkpoint, np.ndarray], side: str
) -> tuple[Checkpoint, np.ndarray] | None:
    """Return PyTorch's value for a segment, in the file's type. `side` chooses if it is both an output and an input."""
    recorded = [point for point in segment.checkpoints if point in values]
    if not recorded:
        return None
    point = next((point for point in recorded if point.side == side), recorded[0])
    array: Any = values[point]
    dtype, signed = type_of(segment.value).numpy(), array.dtype == np.int8
    if point.grid is not None:
        scale, zero_point, signed = point.grid
        array = np.rint(array.astype(np.float64) / np.float32(scale)) + zero_point
    if point.limits is not None:
        array = np.clip(array, *point.limits)
    if point.shift is not None:
        array = array.astype(np.int64) + point.shift
    elif signed and dtype == np.uint8:
        array = array.astype(np.int32) + 128
    elif not signed and dtype == np.int8:
        array = array.astype(np.int32) - 128
    return point, np.asarray(array).astype(dtype, copy=False)
