"""A log lists the calls that a model makes, so that the path of a trace can be compared with that of a real run."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_onnx_q._calls._operators import Function, Keywords, operator_name
from torch_onnx_q._calls._position import Position
from torch_onnx_q._graph._fx_nodes import SYMBOLS, example_size
from torch_onnx_q._graph._source_lines import user_frame
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass, wraps_tensors
from torch_onnx_q._tensor_tools._nesting import leaves


@dataclasses.dataclass(frozen=True)
class LoggedCall:
    operator: str
    numbers: tuple[object, ...]  # Among its arguments.
    module: str
    source: str = dataclasses.field(compare=False)
    has_failed: bool = False


class CallLog:
    def __init__(self, position: Position) -> None:
        self._position = position
        self.calls: list[LoggedCall] = []
        self.may_round_to_16_bits = False

    def add(self, operator: str, arguments: object, result: object) -> None:
        """Log a call that computes or writes a tensor, or that has raised `result`."""
        tensors = [leaf for leaf in leaves([result]) if isinstance(leaf, Tensor)]
        has_failed = isinstance(result, Exception)
        if not (tensors or has_failed or operator == "aten::__setitem__"):
            return
        values = list(leaves([arguments]))
        numbers = tuple(example_size(value) for value in values if isinstance(value, (int, float, str, *SYMBOLS)))
        source = self._position.source or user_frame()
        self.calls.append(LoggedCall(operator, numbers, self._position.module, source, has_failed))
        self.may_round_to_16_bits |= any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
        self.may_round_to_16_bits |= any(isinstance(value, Tensor) and is_tensor_subclass(value) for value in values)

    def first_difference(self, other: CallLog, without: Collection[str]) -> LoggedCall | None:
        """Return the call at which the two part, outside the modules `without`. A caught error comes first."""
        mine, theirs = ([call for call in log.calls if call.module not in without] for log in (self, other))
        caught = (call for call in mine if call.has_failed and call not in theirs)
        differing = (a or b for a, b in itertools.zip_longest(mine, theirs) if a != b)
        return next(itertools.chain(caught, differing), None)


class Logging(TorchFunctionMode):
    """This mode fills a log from a real run."""

    def __init__(self, log: CallLog) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # The model compiles a part of itself, and this method with it.
            return func(*args, **(kwargs or {}))
        if wraps_tensors(types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        self._log.add(operator_name(func), (args, kwargs), result)
        return result
