"""Tells whether a model is quantized: from a look at it, or from the calls that it makes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, fx, nn

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._execution._calls import Keywords, operator_name
from torch_onnx_q._execution._ends import copy_inputs
from torch_onnx_q._execution._kinds import is_quantized_tensor, is_script, is_untraceable
from torch_onnx_q._execution._nesting import leaves
from torch_onnx_q._execution._restoring import restored
from torch_onnx_q._execution._stand_in import StandIn
from torch_onnx_q._execution._write_guard import WriteGuard
from torch_onnx_q._findings import Findings
from torch_onnx_q._graph._fx_nodes import holds_codes, is_float8
from torch_onnx_q._graph._roundings import ROUNDINGS
from torch_onnx_q._process._isolation import in_onnx_export
from torch_onnx_q._sources._source import Source
from torch_onnx_q._text._log import tolerated


def holds_quantization(model: object) -> bool:
    """Whether a look at the model's attributes and graphs, without running it, finds anything quantized."""
    if isinstance(model, torch.export.ExportedProgram):
        tensors = [*model.state_dict.values(), *model.constants.values()]
        return is_untraceable(tensors) or holds_quantization(model.graph_module)
    sources = _sources.of_model(model)
    modules = (
        module for module in _sources.python_modules(model) if isinstance(module, nn.Module) or is_script(module)
    )
    return any(_is_quantized(cast(nn.Module, module), sources) for module in modules)


def _is_quantized(module: nn.Module, sources: Sequence[Source]) -> bool:
    if is_script(module):
        return any(source.is_quantized(module) for source in _sources.of_model(module))
    own = [value for key, value in vars(module).items() if key != "_modules"]
    if is_untraceable(own) or any(source.is_quantized(module) for source in sources):
        return True
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any(_sources.is_quantizing(operator_name(node.target)) for node in nodes if node.op == "call_function")


def has_quantized_input(inputs: object) -> bool:
    return any(map(is_quantized_tensor, _upstream.pytree.tree_leaves(inputs)))


@dataclasses.dataclass
class Heard:
    """What a model called as it ran."""

    source: bool = False  # An operator of a source.
    conversion: bool = False  # Another library's operator, between floats and 8-bit codes.
    rounded_weight: bool = False  # A rounding of as many values as one of its weights has.


class _Listener(_upstream.TorchDispatchMode):  # type: ignore[name-defined]
    """At the dispatcher, which the calls inside a scripted function pass too."""

    def __init__(self, model: object) -> None:
        super().__init__()
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        self._weight_sizes = {p.numel() for p in parameters if not nn.parameter.is_lazy(p) and p.dim() > 1}
        self.heard = Heard()

    def __torch_dispatch__(
        self, func: _upstream.OpOverload, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        self.heard.source |= _sources.is_quantizing(operator_name(func))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() in self._weight_sizes:
            self.heard.rounded_weight |= operator_name(func) in ROUNDINGS or is_float8(result.dtype)
        if func.namespace not in ("aten", "prims"):
            tensors = [leaf for leaf in leaves([args, result]) if isinstance(leaf, Tensor)]
            has_codes = any(tensor.dtype != torch.bool and tensor.element_size() == 1 for tensor in tensors)
            self.heard.conversion |= has_codes and not all(map(holds_codes, tensors))
        return result


def listen_for_quantization(request: Request) -> Heard:
    """Runs the model, which may quantize inside `forward` with nothing to show for it in its attributes."""
    listener, model = _Listener(request.model), request.model
    with tolerated("the model fails while we listen for quantization", Exception):
        stand_in = StandIn(model, _sources.of_model(model), Findings(), tracing=False, evaluate=request.evaluate)
        args, kwargs = copy_inputs((request.args, request.kwargs))
        with restored(model), WriteGuard(model).watching(), in_onnx_export(), listener:
            stand_in.run(args, kwargs)
    return listener.heard
