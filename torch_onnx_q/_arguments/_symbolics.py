"""This module runs the `symbolic` functions of PyTorch's old exporter as translations."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters

from torch_onnx_q import _upstream
from torch_onnx_q._graph._onnx_graph import Builder, new_value

_ATTRIBUTE_TYPES: dict[str, Callable[..., object]] = {
    "i": int,
    "f": float,
    "s": str,
    "t": lambda tensor: ir.tensor(tensor.detach().numpy()),
}


class _Value:
    """A `symbolic` takes and gives these values. The trace has set each type already, so a value is its own type."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def type(self) -> _Value:
        return self

    def _unchanged(self, *arguments: object) -> _Value:
        return self

    setType = with_sizes = with_dtype = _unchanged

    def isSubtypeOf(self, kind: object) -> bool:
        return isinstance(kind, torch.TensorType)

    def dtype(self) -> torch.dtype | None:
        return None if self.value.dtype is None else tensor_adapters.to_torch_dtype(self.value.dtype)

    def scalarType(self) -> str | None:
        dtype = self.dtype()
        return (
            None if dtype is None else torch.empty(0, dtype=dtype).type().removeprefix("torch.").removesuffix("Tensor")
        )

    def varyingSizes(self) -> list[int | None] | None:
        shape = self.value.shape
        return None if shape is None else [size if isinstance(size, int) else None for size in shape]

    def sizes(self) -> list[int | None] | None:
        sizes = self.varyingSizes()
        return None if sizes is None or None in sizes else sizes

    def dim(self) -> int | None:
        return None if self.value.shape is None else len(self.value.shape)


class _Graph:
    """This is the `g` of a `symbolic`. One that needs more than this fails."""

    def __init__(self, builder: Builder, opset: int) -> None:
        self._builder, self.opset = builder, opset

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


def _call(symbolic: Callable[..., object], graph: _Graph, arguments: Sequence[object]) -> list[ir.Value]:
    wrapped = _upstream.pytree.tree_map_only(ir.Value, _Value, list(arguments))
    return [result.value for result in _upstream.pytree.tree_leaves(symbolic(graph, *wrapped))]


def run_once(symbolic: Callable[..., object], arguments: Sequence[object], opset: int) -> None:
    """Run a `symbolic` to raise what its translation would, while the trace can still take another way."""

    def as_value(tensor: torch.Tensor) -> ir.Value:
        shape = ir.Shape([size if isinstance(size, int) else None for size in tensor.shape])
        return new_value(tensor_adapters.from_torch_dtype(tensor.dtype), shape)

    values = _upstream.pytree.tree_map_only(torch.Tensor, as_value, arguments)
    with _upstream.disable_dispatch_modes():  # Its constants are real tensors, and no part of the trace.
        _call(symbolic, _Graph(Builder(), opset), values)


def once(symbolic: Callable[..., object], opset: int) -> Callable[..., ir.Value]:
    """Return `translate(index, *arguments)`, which gives one output of one call and adds its nodes the first time."""
    outputs: list[ir.Value] = []

    def translate(index: int, *arguments: object) -> ir.Value:
        outputs[:] = outputs or _call(symbolic, _Graph(Builder.for_translation(), opset), arguments)
        return outputs[index]

    return translate


def registered(opset: int) -> dict[object, Callable[..., object]]:
    """Return what `register_custom_op_symbolic` was given, as a translation table."""
    table = {}
    for name, symbolic in _upstream.custom_symbolics(opset):
        # torchvision registers its operators on import. PyTorch's new translations have them too.
        if str(getattr(symbolic, "__module__", "")).partition(".")[0] in ("torch", "torchvision"):
            continue
        namespace, _, short = name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), short, None)
        for overload in [getattr(packet, each) for each in packet.overloads()] if packet is not None else ():
            table[overload] = _translation(symbolic, overload, opset)
    return table


def _translation(symbolic: Callable[..., object], overload: _upstream.OpOverload, opset: int) -> Callable[..., object]:
    @functools.wraps(symbolic, assigned=("__name__",), updated=())
    def translate(*args: object, **kwargs: object) -> ir.Value | list[ir.Value]:
        rest = _upstream.schema_of(overload).arguments[len(args) :]
        arguments = [*args, *(kwargs.get(parameter.name, parameter.default_value) for parameter in rest)]
        results = _call(symbolic, _Graph(Builder.for_translation(), opset), arguments)
        return results[0] if len(results) == 1 else results

    del translate.__wrapped__  # Its signature is not the symbolic's.
    return translate
