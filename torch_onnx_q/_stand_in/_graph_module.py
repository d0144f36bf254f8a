"""This module runs an FX graph node by node, so that each call keeps its module path and source line."""

import inspect
from typing import Any

import torch
from torch import fx, nn

from torch_onnx_q._calls._position import Position
from torch_onnx_q._graph._fx_nodes import module_path
from torch_onnx_q._text._paths import qualified


class _Interpreter(fx.Interpreter):
    def __init__(self, owner: nn.Module, graph: fx.Graph, path: str, position: Position) -> None:
        super().__init__(owner, graph=graph)
        self.extra_traceback = False
        self._path, self._position = path, position

    def run_node(self, node: fx.Node) -> Any:
        if node.target == "_guards_fn":  # It would pin the sizes of the example that made the graph.
            return None
        inner = module_path(node)
        with self._position.at(qualified(self._path, inner) if inner else self._path, node.stack_trace or ""):
            return super().run_node(node)

    def call_function(self, target: fx.node.Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target is torch.ops.higher_order.wrap_with_set_grad_enabled:
            _, body, *inputs = args
            return body(*inputs)
        if target is torch.ops.higher_order.wrap_with_autocast:
            _, _, enabled, _, body, *inputs = args
            if not enabled:
                return body(*inputs)
        return super().call_function(target, args, kwargs)


def run_graph(
    owner: nn.Module, source: fx.GraphModule, path: str, position: Position, /, *args: object, **kwargs: object
) -> Any:
    """Run the graph of `source` on the attributes of `owner`."""
    bound = inspect.signature(source.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in bound.signature.parameters.values()):
        return type(source).forward(owner, *args, **kwargs)
    return _Interpreter(owner, source.graph, path, position).run(*bound.args)
