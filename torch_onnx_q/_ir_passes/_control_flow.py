"""This pass moves what capture traced between markers into the subgraphs of If and Loop nodes."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from torch_onnx_q._errors import ExportError
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._onnx_graph import MARKER_DOMAIN, Builder, new_value, operands, rewrite, subgraphs, values_read

_DEEPEST = 31  # Protobuf reads 100 nested messages, and a subgraph takes three.
_SLOW_TO_LOAD = 12  # Older releases of ONNX Runtime take about a second here, and twice as long for each further level.


def nest_control_flow(model: ir.Model, findings: Findings) -> None:
    graph = model.graph
    markers = list(filter(_is_marker, graph))
    entries = {node.attributes["key"].as_int(): node for node in markers if node.op_type == "LoopEnter"}
    for node in markers:  # Inner ones come first, and move as a whole with the outer ones.
        if node.op_type == "Branch":
            _to_if(graph, node)
        elif node.op_type == "LoopExit":
            _to_loop(graph, node, entries.get(node.attributes["key"].as_int()))
    depth = _depth(graph) if markers else 0
    if depth > _DEEPEST:
        raise ExportError(
            f"The model nests data-dependent branches and loops more than {_DEEPEST} deep, which no ONNX file can "
            "hold. Each `elif` is a level: use separate `if` statements, or torch.where."
        )
    if depth > _SLOW_TO_LOAD:
        findings.note(
            f"Branches and loops nest {depth} deep. Use ONNX Runtime 1.29 or later: in earlier releases, each level "
            "doubles the time to load the file."
        )


def _is_marker(node: ir.Node) -> bool:
    return node.domain == MARKER_DOMAIN and node.op_type in ("Branch", "LoopEnter", "LoopExit")


def _depth(graph: ir.Graph) -> int:
    return max((1 + _depth(inner) for node in graph for inner in subgraphs(node)), default=0)


def _static_part(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([size if isinstance(size, int) else None for size in shape])


def _subgraph(
    graph: ir.Graph, name: str, nodes: list[ir.Node], inputs: Sequence[ir.Value], results: Iterable[ir.Value]
) -> ir.Graph:
    op = Builder()
    outputs = []
    for result in results:
        outputs.append(op.Identity(result))
        outputs[-1].type, outputs[-1].shape = result.type, _static_part(result.shape)
    for node in nodes:
        graph.remove(node)
        if node.op_type == "Resize":
            _declare_sizes(node)
    return ir.Graph(inputs, outputs, nodes=[*nodes, *op.nodes], name=name)


def _declare_sizes(resize: ir.Node) -> None:
    """Declare the shape of `sizes`. In a subgraph, ONNX's inference takes a constant from outside for empty."""
    x, sizes = resize.inputs[0], resize.inputs[3] if len(resize.inputs) > 3 else None
    if x is not None and x.shape is not None and sizes is not None and "axes" not in resize.attributes:
        sizes.dtype, sizes.shape = ir.DataType.INT64, ir.Shape([len(x.shape)])


def _readers_by_value(graph: ir.Graph) -> dict[ir.Value, set[ir.Node]]:
    """Map each value to the nodes of this graph that read it, themselves or in their subgraphs."""
    readers: dict[ir.Value, set[ir.Node]] = {}
    for node in graph:
        for value in values_read(node):
            readers.setdefault(value, set()).add(node)
    return readers


def _to_if(graph: ir.Graph, marker: ir.Node) -> None:
    condition, *results = operands(marker)
    halves = results[: len(results) // 2], results[len(results) // 2 :]
    readers, sides = _readers_by_value(graph), []
    for own, other in (halves, halves[::-1]):
        needed_elsewhere = {condition, *other, *graph.outputs}
        inside: set[ir.Node] = set()
        for node in reversed(list(graph)):
            users = {user for value in node.outputs for user in readers.get(value, ())}
            exclusive = users and users <= inside | {marker} and not needed_elsewhere & set(node.outputs)
            if exclusive and not _is_marker(node):
                inside.add(node)
        sides.append(([node for node in graph if node in inside], own))
    then, otherwise = (_subgraph(graph, name, nodes, [], own) for name, (nodes, own) in zip(("then", "else"), sides))
    rewrite(marker, lambda op: op.If(condition, then_branch=then, else_branch=otherwise, outputs=len(marker.outputs)))


def _to_loop(graph: ir.Graph, marker: ir.Node, entry: ir.Node | None) -> None:
    count = marker.attributes["carried"].as_int()
    outer, results = operands(marker)[: count + 2], operands(marker)[count + 2 :]
    flag = new_value(ir.DataType.BOOL, ir.Shape([]))
    variables = [new_value(ir.DataType.INT64, ir.Shape([])), *(new_value(value.dtype) for value in outer[2:])]
    varying, inside = set(entry.outputs if entry else ()), []
    for node in graph:
        if node is not marker and node is not entry and any(value in varying for value in values_read(node)):
            inside.append(node)
            varying.update(node.outputs)
    body = _subgraph(graph, "body", inside, [variables[0], flag, *variables[1:]], results)
    if entry is not None:
        for old, new in zip(entry.outputs, variables):
            new.shape = _static_part(old.shape)
            old.replace_all_uses_with(new)
        graph.remove(entry, safe=True)
    rewrite(marker, lambda op: op.Loop(*outer, body=body, outputs=len(marker.outputs)))
