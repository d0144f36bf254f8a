"""These functions replace the stacks of an architecture's experts with linear layers."""

import collections
import re
from collections.abc import Iterable

import torch
from torch import nn
from transformers.core_model_loading import WeightTransform

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._sources._mixtures import LAYER_NAMES, are_experts

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
STACKED = re.compile(r".*\bexperts\.(gate_up|gate|up|down)_proj")
SINGLE = re.compile(r"(?P<experts>.*\bexperts)\.\d+\.(?P<layer>\w+)")
# The layers of one expert in a checkpoint, in the order of the stacks. The last leads back to the model's width.
_LAYERS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)


def stacks(conversion: WeightTransform) -> bool:
    """Tell whether this step of transformers' loader makes a stack of experts."""
    return any(target.endswith(tuple(f"experts.{name}" for name in _STACKS)) for target in conversion.target_patterns)


def unstack(model: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    """Give linear layers to the experts that a checkpoint with these layers has one by one. Return their owners."""
    stored = collections.defaultdict(set)
    for match in filter(None, map(SINGLE.fullmatch, paths)):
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


def unknown_experts(path: str, experts: nn.Module) -> UnusableCheckpoint:
    return UnusableCheckpoint(
        f"'{path}' is quantized, and a {type(experts).__name__} does not have transformers' usual interface for "
        "experts. Choose a checkpoint of compressed-tensors or bitsandbytes that has them one by one."
    )


def sizes_of(experts: nn.Module) -> tuple[int, ...]:
    """Return the number of experts, the model's width, and the width inside an expert."""
    stack = experts.get_parameter("down_proj")
    return tuple(stack.mT.shape if experts.is_transposed else stack.shape)


def _add_layers(experts: nn.Module, names: tuple[str, ...]) -> None:
    parameters = _upstream.own_parameters(experts)
    count, width, inner = sizes_of(experts)
    *first, last = names
    outputs = inner * (2 if experts.has_gate else 1) // len(first)
    for number in range(count):
        layers = {name: nn.Linear(width, outputs, bool(experts.has_bias)) for name in first}
        experts.add_module(str(number), nn.ModuleDict(layers | {last: nn.Linear(inner, width, bool(experts.has_bias))}))
    vars(experts)[LAYER_NAMES] = names
    for name in _stacks_of(parameters):  # transformers still initializes them, on the meta device.
        vars(experts)[name] = parameters.pop(name)


def split_stacks(experts: nn.Module) -> None:
    """Give each expert of a float model linear layers, whose weights are views of the stacks."""
    names = ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")
    with torch.device("meta"):
        _add_layers(experts, names)
    for name in names:
        stack, biases = vars(experts)[name], vars(experts).get(f"{name}_bias")
        for number, weight in enumerate(stack.mT if experts.is_transposed else stack):
            layer = experts.get_submodule(f"{number}.{name}")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            if biases is not None:
                layer.bias = nn.Parameter(biases[number], requires_grad=False)
    drop_stacks(experts)


def drop_stacks(experts: nn.Module) -> None:
    for name in _stacks_of(vars(experts)):
        del vars(experts)[name]


def _stacks_of(attributes: Iterable[str]) -> list[str]:
    return [name for name in attributes if name.removesuffix("_bias") in _STACKS]
