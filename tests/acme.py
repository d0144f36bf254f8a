"""A made-up library, whose tensor subclass keeps any fields and a function that gives its values."""

import torch
from torch import nn
from torch.nn import functional as F


class AcmeTensor(torch.Tensor):
    def __new__(cls, values, **fields):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.dense, tensor.fields = values, fields
        return tensor

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (F.linear, F.embedding):
            return func(*(arg.dense if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func is torch.ops.aten.detach.default, func
        return cls(args[0].dense, **args[0].fields)

    def __tensor_flatten__(self):
        return [], None


def linear(values, **fields):
    layer = nn.Linear(values.shape[1], values.shape[0])
    layer.weight = nn.Parameter(AcmeTensor(values, **fields), requires_grad=False)
    return nn.Sequential(layer).eval()
