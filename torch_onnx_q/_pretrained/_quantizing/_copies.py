"""These functions copy a float model, so that the user's own stays as it is. The copies share its large weights."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._experts._layers import split_stacks
from torch_onnx_q._pretrained._quantizing._settings import Recipe
from torch_onnx_q._sources._mixtures import are_experts, are_unstacked

Model = TypeVar("Model", bound=nn.Module)
_LARGE = 2**18  # Elements.
_PLAIN_LINEAR = ("FalconLinear",)  # They compute what `nn.Linear` does.


def _copy(model: Model) -> Model:
    """Copy the modules. Small tensors become float32, and large ones keep their type to spare memory."""

    def shared(tensor: Tensor) -> Tensor:
        own = tensor.detach().cpu()
        own = own.float() if own.is_floating_point() and own.numel() < _LARGE else own
        return nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own

    tensors = itertools.chain(model.parameters(), model.buffers())
    return copy.deepcopy(model, {id(tensor): shared(tensor) for tensor in tensors}).eval()


def with_linear_layers(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy in which each matmul with a weight is an `nn.Linear`, since torchao takes no others."""
    twin = _copy(model)
    for path, module in list(twin.named_modules()):
        if isinstance(module, Conv1D) or type(module).__name__ in _PLAIN_LINEAR:
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), module.bias
            twin.set_submodule(path, layer)
        elif are_experts(module) and not are_unstacked(module):
            split_stacks(module)
    return twin


def quantized(model: PreTrainedModel, recipe: Recipe) -> PreTrainedModel:
    """Return a quantized copy that computes in float32. Tied weights stay tied."""
    from torchao.quantization import quantize_

    twin, done = _copy(model), dict[nn.Parameter, nn.Parameter]()
    layers = dict(twin.named_modules())
    if missing := [path for path in recipe if path not in layers]:
        raise UnusableCheckpoint(f"The model has no layer '{missing[0]}'. Give the checkpoint that was exported.")
    for path, setting in recipe.items():
        layer = layers[path]
        if (weight := layer.get_parameter("weight")) not in done:
            layer.weight = nn.Parameter(weight.float().contiguous(), requires_grad=False)
            quantize_(layer, setting.config(), filter_fn=lambda module, name: not name)
            done[weight] = layer.get_parameter("weight")
        layer.weight = done[weight]
    for tensor in itertools.chain(twin.parameters(), twin.buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = tensor.data.float()
    twin.config.dtype = torch.float32
    return twin


def in_float32(model: Model) -> Model:
    """Return a copy that computes in float32. It widens each large weight only as that is read."""
    twin = _copy(model)
    for module in twin.modules():
        own = _upstream.own_parameters(module)
        names = [name for name, each in own.items() if each is not None and each.dtype.itemsize == 2]
        if properties := {name: _widening(own.pop(name)) for name in names}:
            kind = type(module)
            module.__class__ = type(kind.__name__, (kind,), {**properties, "__module__": kind.__module__})
    return twin


def _widening(weight: Tensor | None) -> property:
    return property(lambda _: None if weight is None else weight.float())
