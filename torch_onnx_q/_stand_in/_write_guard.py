"""This module undoes writes to the values of a model's parameters, which are too large to copy in advance."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_onnx_q._calls._interceptor import Interceptor
from torch_onnx_q._calls._operators import Function, Keywords, is_in_place
from torch_onnx_q._graph._fx_nodes import storage_of
from torch_onnx_q._stand_in._restoring import has_own_storage
from torch_onnx_q._tensor_tools._nesting import leaves

_AUGMENTED = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "and", "or", "xor")
_WRITING_METHODS = {"aten::__setitem__", *(f"aten::__i{name}__" for name in _AUGMENTED)}


class WriteGuard(Interceptor):
    """This mode copies a parameter just before the first write to it."""

    def __init__(self, model: object) -> None:
        super().__init__()
        tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
        self._storages = {storage_of(tensor): tensor.untyped_storage() for tensor in filter(has_own_storage, tensors)}
        self._copies: dict[int, torch.UntypedStorage] = {}

    def restore(self) -> None:
        for key, copy in self._copies.items():
            self._storages[key].copy_(copy)

    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        writes_first = is_in_place(name, kwargs) or name in _WRITING_METHODS
        written = [args[:1] if writes_first else (), kwargs.get("out"), kwargs.get("tensor")]
        for tensor in leaves(written):
            key = storage_of(tensor) if isinstance(tensor, Tensor) and has_own_storage(tensor) else None
            if key in self._storages and key not in self._copies:
                self._copies[key] = self._storages[key].clone()
        return func(*args, **kwargs)
