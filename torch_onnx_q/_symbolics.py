"""Runs the `symbolic` functions of PyTorch's old exporter as translations."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._onnx_graph import Builder

_ATTRIBUTE_TYPES: dict[str, Callable[..., object]] = {
    "i": int,
    "f": float,
    "s": str,
    "t": lambda tensor: ir.tensor(tensor.detach().numpy()),
}


class _Value:
    """What a `symbolic` takes and gives. The trace has set each type already, so it stands for its own."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def type(self) -> _Value:
        return self

    def _unchanged(self, *arguments: object) -> _Value:
        return self

    setType = with_sizes = with_dtype = _unchanged

    def varyingSizes(self) -> list[int | None]:
        return [size if isinstance(size, int) else None for size in self.value.shape or ()]

    def sizes(self) -> list[int | None] | None:
        return None if None in self.varyingSizes() else self.varyingSizes()

    def dim(self) -> int:
        return len(self.varyingSizes())


class _Graph:
    """The `g` of a `symbolic`. One that needs more than this fails, and the old exporter is tried."""

    def __init__(self) -> None:
        self._builder = Builder.for_translation()

    def op(self, name: str, *inputs: object, outputs: int = 1, **settings: object) -> _Value | tuple[_Value, ...]:
        domain, _, op_type = name.rpartition("::")
        attributes = dict(_attribute(key, value) for key, value in settings.items() if value is not None)
        add = getattr(self._builder, op_type)
        results = add(*map(_operand, inputs), outputs=outputs, domain=domain.removeprefix("onnx"), **attributes)
        return _Value(results) if outputs == 1 else tuple(map(_Value, results))


def _attribute(key: str, value: object) -> tuple[str, object]:
    match = re.fullmatch(r"(.+)_([ifst])s?", key)
    if match is None:
        raise ValueError(f"The attribute '{key}' must end in its type, such as _i or _f")
    convert = _ATTRIBUTE_TYPES[match[2]]
    return match[1], list(map(convert, value)) if isinstance(value, (list, tuple)) else convert(value)


def _operand(value: object) -> object:
    if isinstance(value, _Value):
        return value.value
    if isinstance(value, torch.Tensor):
        return value.detach().numpy()
    return np.float32(value) if isinstance(value, float) else value


def _call(symbolic: Callable[..., object], arguments: Sequence[object]) -> list[ir.Value]:
    wrapped = _upstream.pytree.tree_map_only(ir.Value, _Value, list(arguments))
    return [result.value for result in _upstream.pytree.tree_leaves(symbolic(_Graph(), *wrapped))]


def once(symbolic: Callable[..., object]) -> Callable[..., ir.Value]:
    """`translate(index, *arguments)` gives one output of one call, whose nodes are added the first time."""
    outputs: list[ir.Value] = []

    def translate(index: int, *arguments: object) -> ir.Value:
        outputs[:] = outputs or _call(symbolic, arguments)
        return outputs[index]

    return translate


def registered(opset: int) -> dict[object, Callable[..., object]]:
    """What `register_custom_op_symbolic` was given, as a translation table."""
    table = {}
    for name, group in _upstream.symbolic_registry._registry.items():
        symbolic = group.get(opset) if group._functions._overrides else None
        if symbolic is None:
            continue
        # torchvision registers its operators on import. PyTorch's new translations have them too.
        if symbolic not in group._functions._overrides.values() or _home(symbolic) in ("torch", "torchvision"):
            continue
        namespace, _, short = name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), short, None)
        for overload in [getattr(packet, each) for each in packet.overloads()] if packet is not None else ():
            table[overload] = _translation(symbolic, overload)
    return table


def _home(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _translation(symbolic: Callable[..., object], overload: _upstream.OpOverload) -> Callable[..., object]:
    @functools.wraps(symbolic, assigned=("__name__",), updated=())
    def translate(*args: object, **kwargs: object) -> ir.Value | list[ir.Value]:
        rest = overload._schema.arguments[len(args) :]
        results = _call(symbolic, [*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest)])
        return results[0] if len(results) == 1 else results

    del translate.__wrapped__  # Its signature is not the symbolic's.
    return translate
