"""A log lists the calls that a model makes, so that the path of a trace can be compared with that of a real run."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_onnx_q._calls._interceptor import Interceptor
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._calls._position import Position
from torch_onnx_q._graph._fx_nodes import SYMBOLS, example_size, tensors_in
from torch_onnx_q._graph._source_lines import user_frame
from torch_onnx_q._tensor_tools._identity import ByIdentity
from torch_onnx_q._tensor_tools._kinds import is_tensor_subclass
from torch_onnx_q._tensor_tools._model_io import flatten_outputs
from torch_onnx_q._tensor_tools._nesting import leaves

ASKS_FOR_LAYOUT = "aten::is_contiguous"
_INPUT = "<input>"
_NO_OPERANDS = (int, float, str, type(None), torch.dtype, torch.device)


class Origin(NamedTuple):
    """An `Origin` says where an operand comes from: a call in a module, or else an input or an attribute."""

    module: str | None = None
    name: str = ""
    position: int = 0


@dataclasses.dataclass(frozen=True)
class LoggedCall:
    operator: str
    numbers: tuple[object, ...]  # Among its arguments.
    operands: tuple[Origin, ...]
    module: str
    source: str = dataclasses.field(compare=False)
    has_failed: bool = False
    # For each operand: a hash of how it is computed from attributes and numbers, or None if it depends on an input.
    recipes: tuple[int | None, ...] = dataclasses.field(default=(), compare=False)


class CallLog:
    def __init__(self, position: Position) -> None:
        self._position = position
        self.calls: list[LoggedCall] = []
        self.may_round_to_16_bits = self.asks_for_layout = False
        self._given: ByIdentity[Origin] = ByIdentity()
        self._made: MutableMapping[Tensor, tuple[Origin, int | None]] = WeakIdKeyDictionary()
        self._counts: collections.Counter[str] = collections.Counter()

    def start(self, inputs: object, attributes: Mapping[str, object]) -> None:
        """Name the tensors and packed weights that a run begins with."""
        for name, value in sorted({**attributes, _INPUT: tensors_in(inputs)}.items()):
            for index, leaf in enumerate(leaves([value])):
                if not isinstance(leaf, _NO_OPERANDS):
                    self._given.setdefault(leaf, Origin(None, name, index))

    def finish(self, outputs: object) -> None:
        """Log which values the model returns."""
        self.add("return", tensors := tensors_in(flatten_outputs(outputs)), tensors)

    def add(self, operator: str, arguments: object, result: object) -> None:
        """Log a call that computes or writes a tensor, or that has raised `result`."""
        tensors = [leaf for leaf in leaves([result]) if isinstance(leaf, Tensor)]
        has_failed = isinstance(result, Exception)
        self.asks_for_layout |= operator == ASKS_FOR_LAYOUT
        if not (tensors or has_failed or operator == "aten::__setitem__"):
            return
        values = list(leaves(_bounds_if_a_slice(value) for value in leaves([arguments])))
        numbers = tuple(example_size(value) for value in values if isinstance(value, (int, float, str, *SYMBOLS)))
        known = [self._known(value) for value in values if isinstance(value, Tensor) or value in self._given]
        operands, recipes = tuple(origin for origin, _ in known), tuple(recipe for _, recipe in known)
        module, source = self._position.module, self._position.source or user_frame()
        self.calls.append(LoggedCall(operator, numbers, operands, module, source, has_failed, recipes))
        self._counts[module] += 1
        for position, tensor in enumerate(tensors):
            recipe = None if None in recipes else hash((operator, repr(numbers), recipes, position))
            self._made[tensor] = Origin(module, str(self._counts[module]), position), recipe
        self.may_round_to_16_bits |= any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
        self.may_round_to_16_bits |= any(isinstance(value, Tensor) and is_tensor_subclass(value) for value in values)

    def _known(self, operand: object) -> tuple[Origin, int | None]:
        if (given := self._given.get(operand)) is not None:
            return given, None if given.name == _INPUT else hash(given)
        return self._made.get(cast(Tensor, operand), (Origin(), None))

    def outside(self, modules: Collection[str]) -> list[LoggedCall]:
        """Return the calls, but for those of these modules. What they have made has no known origin."""

        def known(call: LoggedCall) -> tuple[Origin, ...]:
            return tuple(Origin() if operand.module in modules else operand for operand in call.operands)

        return [dataclasses.replace(call, operands=known(call)) for call in self.calls if call.module not in modules]

    def settings_in(self, modules: Collection[str]) -> list[object]:
        """Return all that decides the calls of these modules, but for the values that depend on an input."""
        return [
            (call.module, call.operator, call.numbers, call.recipes) for call in self.calls if call.module in modules
        ]

    def first_difference(self, other: CallLog, without: Collection[str]) -> LoggedCall | None:
        """Return the call at which the two part, outside the modules `without`. A caught error comes first."""
        mine, theirs = self.outside(without), other.outside(without)
        caught = (call for call in mine if call.has_failed and call not in theirs)
        differing = (a or b for a, b in itertools.zip_longest(mine, theirs) if a != b)
        return next(itertools.chain(caught, differing), None)


def _bounds_if_a_slice(value: object) -> object:
    return (value.start, value.stop, value.step) if isinstance(value, slice) else value


class Logging(Interceptor):
    """This mode fills a log from a real run."""

    def __init__(self, log: CallLog) -> None:
        super().__init__()
        self._log = log

    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        result = func(*args, **kwargs)
        self._log.add(name, (args, kwargs), result)
        return result
