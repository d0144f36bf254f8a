"""This module holds the one table of repairs."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, fx

from torch_onnx_q import _upstream
from torch_onnx_q._graph._fx_nodes import fake_values

Size = int  # It may be symbolic, which PyTorch's annotations call int too.


class Call(types.SimpleNamespace):
    """A `Call` is one operator call, with each argument of the schema as an attribute. The first is `x` too."""

    def __init__(self, operator: _upstream.OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        parameters = _upstream.schema_of(operator).arguments
        given = dict(zip((parameter.name for parameter in parameters), args)) | dict(kwargs)
        super().__init__(**{p.name: given.get(p.name, p.default_value) for p in parameters})
        self.operator, self.given = operator, given
        self.x = cast(Tensor, given.get(parameters[0].name) if parameters else None)
        self.node: fx.Node  # Set while it is decided whether a repair applies.

    @property
    def result(self) -> Tensor:
        return self.node.meta["val"]

    def again(self, operator: Callable[..., Tensor] | None = None, /, **changes: object) -> Tensor:
        """Repeat the call with these arguments changed, or with another operator."""
        first = _upstream.schema_of(self.operator).arguments[0].name
        given = self.given | {first if name == "x" else name: value for name, value in changes.items()}
        return (operator or self.operator)(given.pop(first), **given)


@dataclasses.dataclass(frozen=True)
class Repair:
    fault: str
    applies: Callable[[Call], object]
    rewrite: Callable[[Call], object]  # It may raise Unsupported.

    def for_tracing(self, operator: _upstream.OpOverload) -> Callable[..., object]:
        return lambda *args, **kwargs: self.rewrite(Call(operator, args, kwargs))


REPAIRS: dict[str, list[Repair]] = {}  # By the name of an aten operator, for all its overloads.
Rewrite = Callable[[Call], object]


def repairs(names: str, fault: str, when: Callable[[Call], object]) -> Callable[[Rewrite], Rewrite]:
    """Register a rewrite. `when` must be false for the calls that it makes, and must not compare symbolic sizes."""

    def register(rewrite: Rewrite) -> Rewrite:
        for name in names.split():
            REPAIRS.setdefault(f"aten::{name}", []).append(Repair(fault, when, rewrite))
        return rewrite

    return register


def find_repair(node: fx.Node) -> Repair | None:
    schema = _upstream.schema_if_any(node.target)
    if node.op != "call_function" or schema is None or schema.name not in REPAIRS or schema.is_mutable:
        return None
    call = Call(node.target, *fake_values((node.args, node.kwargs)))
    call.node = node
    return next((repair for repair in REPAIRS[schema.name] if repair.applies(call)), None)


def always(call: Call) -> bool:
    return True


def is_static(*sizes: object) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_empty(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and any(isinstance(size, int) and size == 0 for size in tensor.shape)


def per_axis(setting: Size | Sequence[Size], rank: int) -> list[Size]:
    """Return one value per axis for a window, stride or padding, which may be given once for all axes."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * (rank // len(values))


def size_as_tensor(size: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.scalar_tensor(size, dtype=dtype)
