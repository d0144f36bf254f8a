"""Layers are ranked by the loss of the float model with just one of them quantized."""

from collections.abc import Callable, Iterator, Mapping

from torch import nn

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import ExportError
from torch_onnx_q._loss._measures import Figure, Figures
from torch_onnx_q._loss._result import LayerLoss
from torch_onnx_q._sources._mixtures import are_experts
from torch_onnx_q._stand_in._module_tree import shallow_copy
from torch_onnx_q._tensor_tools._kinds import is_script
from torch_onnx_q._text._log import tolerated
from torch_onnx_q._text._paths import qualified

_ALIKE = 3  # The ratio of two errors.


def rank_layers(reference: nn.Module, quantized: nn.Module, measure: Callable[[nn.Module], Figures]) -> list[LayerLoss]:
    """Return the layers, the worst first. There are none if they cannot take the place of their float twins."""

    def error_of(model: nn.Module) -> float:
        return float(measure(model)[Figure.ERROR].mean())

    if is_script(reference) or is_script(quantized):
        return []
    layers = dict(_quantized_layers(reference, quantized, ""))
    with tolerated("the quantized layers do not run in the float model", ExportError):
        # They must make up the quantized model. A layer with a batch norm folded in does not.
        whole, together = error_of(quantized), error_of(_with_layers(reference, layers))
        if whole / _ALIKE < together < whole * _ALIKE:
            errors = {path: error_of(_with_layers(reference, {path: layer})) for path, layer in layers.items()}
            ranked, total = sorted(errors, key=errors.__getitem__, reverse=True), sum(errors.values())
            return [LayerLoss(path, errors[path] / total) for path in ranked if total > 0]
    return []


def _quantized_layers(reference: nn.Module, quantized: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    twins = dict(quantized.named_children())
    for name, child in reference.named_children():
        if (twin := twins.get(name)) is None:
            continue
        if any(True for _ in child.children()) and not are_experts(twin):
            yield from _quantized_layers(child, twin, qualified(path, name))
        elif (evidence := detect(Request(twin))).in_attributes or (
            evidence.has_own_layers and type(twin) is not type(child)
        ):
            yield qualified(path, name), twin


def _with_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> nn.Module:
    """Return a copy that shares all with the model but for these layers and their parents."""
    root = shallow_copy(model)
    for path, layer in layers.items():
        parent, (*parents, last) = root, path.split(".")
        for name in parents:
            _upstream.own_modules(parent)[name] = child = shallow_copy(parent.get_submodule(name))
            parent = child
        _upstream.own_modules(parent)[last] = layer
    return root
