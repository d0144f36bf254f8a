"""These functions give each quantized expert linear layers of its own, which any library can then load.

transformers stacks a layer's experts into one float tensor.
"""

import collections
import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from transformers.core_model_loading import WeightTransform

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._graph._fx_nodes import holds_codes
from torch_onnx_q._sources._mixtures import LAYER_NAMES, are_experts

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_STACKED = re.compile(r"(?P<experts>.*\bexperts)\.(?P<layer>(gate_up|gate|up|down)_proj)(?P<part>[._].+)?")
_SINGLE = re.compile(r"(?P<experts>.*\bexperts)\.\d+\.(?P<layer>\w+)\..+")
# The layers of one expert in a checkpoint, in the order of the stacks. The last leads back to the model's width.
_LAYERS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)


def one_by_one(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split the stacks of quantized experts: experts.down_proj_scales  ->  experts.0.down_proj.weight_scales, ..."""
    stacked = {name: match for name in tensors if (match := _STACKED.fullmatch(name)) and tensors[name].dim()}
    quantized = {match["experts"] for name, match in stacked.items() if holds_codes(tensors[name])}
    result = {}
    for name, tensor in tensors.items():
        if (match := stacked.get(name)) is None or match["experts"] not in quantized:
            result[name] = tensor
            continue
        suffix = match["part"] or ""
        part = ".bias" if suffix == "_bias" else suffix if suffix.startswith(".") else f".weight{suffix}"
        result |= {f"{match['experts']}.{n}.{match['layer']}{part}": each for n, each in enumerate(tensor)}
    return result


def need_own_layers(tensors: Mapping[str, Tensor], method: str) -> bool:
    """Tell whether there are quantized experts. For compressed-tensors, transformers cannot stack float ones either."""
    singles = (tensor for name, tensor in tensors.items() if _SINGLE.fullmatch(name))
    return any(method == "compressed-tensors" or holds_codes(tensor) for tensor in singles)


def stacks(conversion: WeightTransform) -> bool:
    """Tell whether this step of transformers' loader makes a stack of experts."""
    return any(target.endswith(tuple(f"experts.{name}" for name in _STACKS)) for target in conversion.target_patterns)


def unstack(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    """Give linear layers to the experts that a checkpoint with these tensors has one by one. Return their owners."""
    stored = collections.defaultdict(set)
    for match in filter(None, map(_SINGLE.fullmatch, names)):
        stored[match["experts"]].add(match["layer"])
    found = {path: module for path, module in model.named_modules() if are_experts(module) and path in stored}
    for path, experts in found.items():
        layers = next((each for each in _LAYERS if set(each) == stored[path]), None)
        if layers is None or (len(layers) == 3 and not experts.is_concatenated):
            raise UnusableCheckpoint(
                f"The experts in '{path}' have the layers {sorted(stored[path])}, which is not a known layout. "
                "Choose a checkpoint in another format."
            )
        _add_layers(experts, layers)
    return list(found.values())


def _add_layers(experts: nn.Module, names: tuple[str, ...]) -> None:
    parameters = _upstream.own_parameters(experts)
    stack = experts.get_parameter("down_proj")
    count, width, inner = stack.mT.shape if experts.is_transposed else stack.shape
    *first, last = names
    outputs = inner * (2 if experts.has_gate else 1) // len(first)
    for number in range(count):
        layers = {name: nn.Linear(width, outputs, bool(experts.has_bias)) for name in first}
        experts.add_module(str(number), nn.ModuleDict(layers | {last: nn.Linear(inner, width, bool(experts.has_bias))}))
    vars(experts)[LAYER_NAMES] = names
    for name in _stacks_of(parameters):  # transformers still initializes them, on the meta device.
        vars(experts)[name] = parameters.pop(name)


def drop_stacks(experts: nn.Module) -> None:
    for name in _stacks_of(vars(experts)):
        del vars(experts)[name]


def _stacks_of(attributes: Iterable[str]) -> list[str]:
    return [name for name in attributes if name.removesuffix("_bias") in _STACKS]
