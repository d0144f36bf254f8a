"""These helpers put the calls that a function makes in the place of one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import fake_values, index_of
from torch_onnx_q._graph._program import Decompositions, Program


def inline(program: Program, node: fx.Node, graph: fx.GraphModule, inputs: list[fx.Node]) -> list[fx.Node]:
    """Put the calls of a traced graph in the place of `node`, and return them."""
    copies: dict[fx.Node, Any] = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
    added = []
    for inner in graph.graph.nodes:
        if inner.op == "get_attr":
            copies[inner] = program.constant(getattr(graph, str(inner.target)), f"{node.name}_constant")
        elif inner.op == "call_function":
            args, kwargs = fx.node.map_arg((inner.args, inner.kwargs), copies.__getitem__)
            copies[inner] = program.insert(node, inner.target, args, kwargs)
            copies[inner].meta.update({key: inner.meta[key] for key in ("val", "custom") if key in inner.meta})
            added.append(copies[inner])
    result = fx.node.map_arg(graph.graph.output_node().args[0], copies.__getitem__)
    if isinstance(result, fx.Node):
        program.replace(node, result)
    else:
        for item in list(node.users):
            program.replace(item, result[index_of(item)])  # type: ignore[index, arg-type]
        program.prune(node)
    return added


def trace_call(
    program: Program, node: fx.Node, function: Callable[..., object], decompositions: Decompositions
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Trace `function` on the fake arguments of `node`. Return the graph and the nodes that feed it."""
    inputs = node.all_input_nodes

    def call(*values: fx.node.Argument) -> object:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return function(*args, **kwargs)

    with program.fake_mode, _upstream.python_dispatcher():
        # Each input gets a tensor of its own, because the tracer tells them apart by identity.
        values = [value.detach() if isinstance(value, torch.Tensor) else value for value in fake_values(inputs)]
        return make_fx(call, decomposition_table=decompositions)(*values), inputs
