"""An `Interceptor` sees each call that a model makes on tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_onnx_q._calls._operators import Function, Keywords, operator_name


class Interceptor(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches, and this method with them.
            return func(*args, **(kwargs or {}))
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A wrapper, such as Brevitas's QuantTensor, then makes calls that we see.
        return self.intercept(operator_name(func), func, args, kwargs or {})

    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        raise NotImplementedError
