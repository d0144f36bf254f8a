"""Tells what is quantized from a look at a model, without running it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_onnx_q import _upstream
from torch_onnx_q._capture_strategies._calls import is_tensor_subclass
from torch_onnx_q._capture_strategies._packed import is_packed_object
from torch_onnx_q._capture_strategies._position import Position
from torch_onnx_q._capture_strategies._script import ScriptRunner, is_script


def is_fake_quantizer(module: nn.Module) -> bool:
    return "fake_quant_enabled" in module._buffers


def waits_for_convert(module: nn.Module) -> bool:
    """An observer that gathers statistics. Those that only mark a value as float do not."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    return "ObserverBase" in kinds and kinds.isdisjoint({"NoopObserver", "ReuseInputObserver"})


def is_untraceable(value: Any) -> bool:
    """torch.export cannot make a fake copy of these, so it must not find them."""
    if isinstance(value, (list, tuple)):
        return any(map(is_untraceable, value))
    if isinstance(value, dict):
        return any(map(is_untraceable, value.values()))
    return is_packed_object(value) or is_tensor_subclass(value) or (isinstance(value, Tensor) and value.is_quantized)


def holds_quantization(model: Any) -> bool:
    """Whether a look at the model's attributes and graphs, without running it, finds anything quantized."""
    if isinstance(model, torch.export.ExportedProgram):
        tensors = [*model.state_dict.values(), *model.constants.values()]
        return is_untraceable(tensors) or holds_quantization(model.graph_module)
    if is_script(model):
        return ScriptRunner(model, "", Position()).is_quantized()
    if not isinstance(model, nn.Module):
        return False
    own = [value for key, value in vars(model).items() if key != "_modules"]
    return (
        is_fake_quantizer(model)
        or waits_for_convert(model)
        or type(model).__name__ == "UnwrapTensorSubclass"
        or _is_quantized_layer(type(model))
        or is_untraceable(own)
        or (isinstance(model, fx.GraphModule) and any(map(_is_quantizing_node, model.graph.nodes)))
        or any(map(holds_quantization, model.children()))
    )


def _is_quantized_layer(kind: type) -> bool:
    """A float model may hold FloatFunctional, which waits to be converted."""
    homes = (f"{base.__module__}." for base in kind.__mro__)
    is_from_quantization = any(".nn.quantized." in home or home.startswith("torchao.quantization") for home in homes)
    return is_from_quantization and "FloatFunctional" not in kind.__name__


def _is_quantizing_node(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    name = str(node.target) if isinstance(node.target, _upstream.OpOverload) else getattr(node.target, "__name__", "")
    return any(word in name for word in ("quantiz", "fake_quant", "torchao.", "torch_onnx_q.", "_int_mm", "pack_mm"))


def has_quantized_input(inputs: Any) -> bool:
    return any(getattr(leaf, "is_quantized", False) for leaf in _upstream.pytree.tree_leaves(inputs))
