"""A trace runs on the CPU, on copies of what lies elsewhere. The user's model stays on its device."""

import torch
from torch import Tensor, nn

from torch_onnx_q._tensor_tools._nesting import Values, map_leaves


def on_cpu(values: Values) -> Values:
    """Move each tensor or device among the values to the CPU."""

    def move(value: object) -> object:
        if isinstance(value, torch.device) and value.type != "meta":
            return torch.device("cpu")
        if not isinstance(value, Tensor) or value.device.type in ("cpu", "meta"):
            return value
        copy = value.detach().cpu()
        return nn.Parameter(copy, value.requires_grad) if type(value) is nn.Parameter else copy

    return map_leaves(move, values)
