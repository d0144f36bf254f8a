"""This source supports layers with a `StoredWeight`. Each call gets the values, and the layer never keeps them."""

from typing import cast

import torch
from torch import Tensor, nn

from torch_onnx_q._errors import Unsupported
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._recording._trace import once_per_trace, untraced
from torch_onnx_q._recording._values import dequantize_weight
from torch_onnx_q._sources._modules import LayerSource, ReadLayer
from torch_onnx_q._sources._stored_weight import ATTRIBUTE, StoredWeight
from torch_onnx_q._stand_in._module_tree import shallow_copy


def _stored_in(layer: nn.Module) -> StoredWeight:
    return cast(StoredWeight, vars(layer)[ATTRIBUTE])


@once_per_trace
def _weight(stored: StoredWeight) -> Weight:
    with untraced():
        weight = stored.read()
        is_an_expert = ".experts." in stored.name  # Verification may route no token to it.
        if is_an_expert and not torch.allclose(weight.values(), stored.decode().float(), rtol=1e-5, atol=1e-7):
            raise Unsupported("Its library decodes its weight to other values. Check that the file is not damaged.")
    return weight


def _call_with(private: nn.Module, values: Tensor, x: Tensor) -> Tensor:
    vars(private)["weight"] = values.to(vars(private)["weight"].dtype)
    return type(private).forward(private, x)


class Stored(LayerSource):
    library, package = "the checkpoint", "torch"

    def reads(self, module: nn.Module) -> bool:
        return ATTRIBUTE in vars(module)

    def obstacle(self, module: nn.Module) -> str:
        return ""  # The `forward` of any class gets the weight.

    def run(self, private: nn.Module, x: Tensor) -> object:
        return _call_with(private, _stored_in(private).decode(), x)

    def record(self, layer: ReadLayer, x: Tensor) -> Tensor:
        with untraced():
            private = shallow_copy(layer.module)
        return _call_with(private, dequantize_weight(_weight(_stored_in(private))), x)


SOURCE = Stored()
