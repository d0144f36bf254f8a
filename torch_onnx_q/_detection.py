"""`detect()` says whether a model is quantized, and returns its evidence."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, fx, nn

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._calls._operators import Keywords, operator_name
from torch_onnx_q._custom_quantizers import may_hold_quantized_weights
from torch_onnx_q._graph._fx_nodes import holds_codes, is_float8, tensors_in
from torch_onnx_q._graph._roundings import ROUNDINGS
from torch_onnx_q._process._patches import in_onnx_export
from torch_onnx_q._runner import Runner
from torch_onnx_q._sources._source import Source
from torch_onnx_q._tensor_tools._kinds import (
    is_from,
    is_packed_object,
    is_quantized_tensor,
    is_script,
    is_script_object,
    is_untraceable,
)
from torch_onnx_q._tensor_tools._model_io import copy_inputs
from torch_onnx_q._tensor_tools._nesting import leaves
from torch_onnx_q._text._log import tolerated


def detect(request: Request) -> Evidence:
    """Return the evidence, each piece of which is gathered when it is first asked for."""
    return Evidence(request)


@dataclasses.dataclass(frozen=True)
class Evidence:
    _request: Request

    def summary(self) -> str:
        """Say what shows for certain, and without a run, that the model is quantized. It is empty if nothing does."""
        if self.in_attributes:
            return "the model holds quantized layers"
        inputs = tensors_in((self._request.args, self._request.kwargs))
        return "an input is a quantized tensor" if any(map(is_quantized_tensor, inputs)) else ""

    @functools.cached_property
    def in_attributes(self) -> bool:
        """Tell whether a module, a tensor or a graph of the model belongs to a library that quantizes."""
        model = self._request.model
        if isinstance(model, torch.export.ExportedProgram):
            if is_untraceable([*model.state_dict.values(), *model.constants.values()]):
                return True
            model = model.graph_module
        sources = _sources.of_model(model)
        modules = (each for each in _sources.python_modules(model) if isinstance(each, nn.Module) or is_script(each))
        return any(_is_quantized(cast(nn.Module, module), sources) for module in modules)

    @functools.cached_property
    def in_calls(self) -> ObservedCalls:
        """Run the model, which may quantize inside `forward` with nothing to show for it in its attributes."""
        request, listener = self._request, _Listener(self._request.model)
        with tolerated("the model fails while we listen for quantization", Exception):
            inputs = copy_inputs((request.args, request.kwargs))
            with Runner.of(request).standing_in() as stand_in, in_onnx_export(), listener:
                stand_in.run(*inputs)
        return listener.observed

    @property
    def in_arithmetic(self) -> bool:
        """Tell whether an ExportedProgram makes a weight from codes, or rounds one. Only our own trace can be sure."""
        return may_hold_quantized_weights(self._request.model)

    @property
    def has_configuration(self) -> bool:
        owners = (owner for _, module in self._modules() for owner in (module, vars(module).get("config")))
        return any(getattr(owner, "quantization_config", None) is not None for owner in owners)

    @property
    def has_own_layers(self) -> bool:
        """Tell whether a layer comes from neither PyTorch nor transformers, and so may quantize by hand."""
        kinds = {
            type(module)
            for _, module in self._modules()
            if _upstream.own_parameters(module) or _upstream.own_buffers(module)
        }
        return not all(is_from(kind, "torch.nn", "transformers") for kind in kinds)

    @property
    def suspect_modules(self) -> list[str]:
        """Return the modules that hold what looks like packed weights, or else the root if it has a configuration."""
        found = (path for path, module in self._modules() if any(map(_is_packed_weight, own_tensors(module))))
        return [path or "(root)" for path in found] or ["(root)"] * self.has_configuration

    def _modules(self) -> Iterable[tuple[str, nn.Module]]:
        return self._request.model.named_modules() if isinstance(self._request.model, nn.Module) else ()


def _is_quantized(module: nn.Module, sources: Sequence[Source]) -> bool:
    if is_script(module):
        return any(source.is_quantized(module) for source in _sources.of_model(module))
    own = [value for key, value in vars(module).items() if key != "_modules"]
    if is_untraceable(own) or any(source.is_quantized(module) for source in sources):
        return True
    nodes = module.graph.nodes if isinstance(module, fx.GraphModule) else ()
    return any(_sources.is_quantizing(operator_name(node.target)) for node in nodes if node.op == "call_function")


def own_tensors(module: nn.Module) -> Iterator[object]:
    """Yield a module's plain tensors, with subclasses taken apart, and its packed weights."""
    pending = _upstream.pytree.tree_leaves([value for name, value in vars(module).items() if name != "_modules"])
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor) and (flatten := getattr(value, "__tensor_flatten__", None)):
            pending += [getattr(value, name) for name in flatten()[0]]
        elif isinstance(value, Tensor) or is_packed_object(value) or is_script_object(value):
            yield value


def _is_packed_weight(tensor: object) -> bool:
    """Tell whether a tensor looks like packed codes, and not like a mask or a list of positions."""
    if not isinstance(tensor, Tensor) or tensor.dtype in (torch.bool, torch.int64):
        return False
    is_large = holds_codes(tensor) and tensor.dim() > 1 and tensor.numel() >= 256
    return is_large and not torch.equal(values := tensor.float(), values.clamp(0, 1))


@dataclasses.dataclass
class ObservedCalls:
    """These flags say what a model called as it ran."""

    source: bool = False  # An operator of a source.
    conversion: bool = False  # Another library's operator, between floats and 8-bit codes.
    rounded_weight: bool = False  # A rounding of as many values as one of its weights has.


class _Listener(_upstream.TorchDispatchMode):  # type: ignore[name-defined]
    """This mode notes calls at the dispatcher, which those inside a scripted function pass too."""

    def __init__(self, model: object) -> None:
        super().__init__()
        parameters = model.parameters() if isinstance(model, nn.Module) else ()
        self._weight_sizes = {p.numel() for p in parameters if not nn.parameter.is_lazy(p) and p.dim() > 1}
        self.observed = ObservedCalls()

    def __torch_dispatch__(
        self, func: _upstream.OpOverload, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        self.observed.source |= _sources.is_quantizing(operator_name(func))
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.numel() in self._weight_sizes:
            self.observed.rounded_weight |= operator_name(func) in ROUNDINGS or is_float8(result.dtype)
        if func.namespace not in ("aten", "prims"):
            tensors = [leaf for leaf in leaves([args, result]) if isinstance(leaf, Tensor)]
            has_codes = any(tensor.dtype != torch.bool and tensor.element_size() == 1 for tensor in tensors)
            self.observed.conversion |= has_codes and not all(map(holds_codes, tensors))
        return result
