"""This module reads the attributes of a TorchScript module, whose Python source may be gone."""

from __future__ import annotations

import dataclasses
from typing import Protocol, cast

import torch
from torch import Tensor

from torch_onnx_q import _upstream
from torch_onnx_q._tensor_tools._nesting import leaves


class ScriptType(Protocol):
    def kind(self) -> str: ...
    def qualified_name(self) -> str: ...
    def containedTypes(self) -> list[ScriptType]: ...


class ArchiveModule(Protocol):
    def getattr(self, name: str) -> object: ...
    def setattr(self, name: str, value: object) -> None: ...
    def _type(self) -> ScriptType: ...


def children_of(module: ArchiveModule) -> list[tuple[str, ArchiveModule]]:
    return _upstream.ScriptChildren(module).items()


def plain_attributes(module: ArchiveModule) -> dict[str, object]:
    """Return the attributes that hold tensors and plain values."""
    kinds = _upstream.ConcreteModuleType.from_jit_type(module._type()).get_attributes()
    values = {name: module.getattr(name) for name in sorted(kinds) if not _holds_instances(kinds[name][0])}
    plain = (Tensor, int, float, str, type(None))
    return {name: value for name, value in values.items() if all(isinstance(leaf, plain) for leaf in leaves([value]))}


def attribute_of(owner: ArchiveModule | Instance, name: str, kind: ScriptType | None = None) -> object:
    """Return an attribute. Without `kind`, it must hold no instance."""
    if isinstance(owner, Instance):
        assert kind is not None
        return _read(owner.then("prim::GetAttr", kind, attribute=name))
    if kind is None or not _holds_instances(kind) or _upstream.ScriptChildren(owner).contains(name):
        return owner.getattr(name)
    return attribute_of(Instance(owner), name, kind)


@dataclasses.dataclass(frozen=True)
class _Step:
    operator: str
    result: ScriptType
    constants: tuple[object, ...]
    attribute: str


@dataclasses.dataclass(frozen=True, eq=False)
class Instance:
    """An `Instance` stands for an object of a scripted class, as the way to it from its module.

    PyTorch hands such an object to Python only where its class is defined. So a small graph fetches each member.
    """

    module: ArchiveModule
    steps: tuple[_Step, ...] = ()

    def then(self, operator: str, result: ScriptType, *constants: object, attribute: str = "") -> Instance:
        return Instance(self.module, (*self.steps, _Step(operator, result, constants, attribute)))


def _fetch(place: Instance) -> object:
    graph = _upstream.ScriptGraph()
    value = graph.addInput().setType(place.module._type())
    for step in place.steps:
        node = graph.create(step.operator, [value, *map(graph.insertConstant, step.constants)])
        if step.attribute:
            node.s_("name", step.attribute)
        value = graph.insertNode(node).output().setType(step.result)
    graph.registerOutput(value)
    return _upstream.run_script_graph(graph, (place.module,))


def _read(place: Instance) -> object:
    kind = place.steps[-1].result
    if not _holds_instances(kind):
        return _fetch(place)
    parts, ask = kind.containedTypes(), lambda *step: _fetch(place.then(*step))
    match kind.kind():
        case "OptionalType":
            is_none = ask("aten::__is__", torch.BoolType.get(), None)
            return None if is_none else _read(place.then("prim::unchecked_cast", parts[0]))
        case "TupleType":
            return tuple(_read(place.then("prim::TupleIndex", part, n)) for n, part in enumerate(parts))
        case "ListType":
            count = cast(int, ask("aten::len", torch.IntType.get()))
            return [_read(place.then("aten::__getitem__", parts[0], n)) for n in range(count)]
        case "DictType":
            keys = cast(list[object], ask("aten::keys", torch.ListType(parts[0])))  # type: ignore[arg-type]
            return {key: _read(place.then("aten::__getitem__", parts[1], key)) for key in keys}
    return place


def is_scripted_class(kind: ScriptType) -> bool:
    """Tell a scripted class from a class of C++, such as that of packed weights."""
    return ".torch.classes." not in kind.qualified_name()


def _holds_instances(kind: ScriptType) -> bool:
    if kind.kind() == "ClassType":
        return is_scripted_class(kind)
    return any(map(_holds_instances, kind.containedTypes()))
