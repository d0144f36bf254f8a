"""The registry finds the sources that a model or a call needs, and loads only those."""

import functools
import importlib
import pathlib
import pkgutil
import sys
import traceback
import types
from collections.abc import Iterator
from typing import cast

from torch import Tensor, nn

from torch_onnx_q import _upstream
from torch_onnx_q._recording._table import full_names
from torch_onnx_q._recording._trace import untraced
from torch_onnx_q._sources._evidence import LibraryEvidence, evidence_of
from torch_onnx_q._sources._source import Source, ValueSource
from torch_onnx_q._tensor_tools._kinds import is_from, is_script
from torch_onnx_q._text._log import log

_PACKAGE = __name__.rpartition(".")[0]


@functools.cache
def names() -> list[str]:
    """Return the names of all sources, which are the modules here with a public name."""
    modules = pkgutil.iter_modules(sys.modules[_PACKAGE].__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


@functools.cache
def load(name: str) -> Source:
    log.debug("Loading the source %s", name)
    with untraced():  # A call in the middle of a trace may be the first to need it.
        return importlib.import_module(f"{_PACKAGE}.{name}").SOURCE


def of_quantized_values() -> ValueSource:
    return cast(ValueSource, load("torch_ao"))


@functools.lru_cache(maxsize=4096)
def of_operator(operator: str) -> list[Source]:
    namespace = operator.partition("::")[0]

    def is_shown(evidence: LibraryEvidence) -> bool:
        return namespace in evidence.namespaces or operator in full_names(evidence.operators)

    return [load(name) for name in names() if is_shown(evidence_of(name))]


def of_defining_package(kind: type) -> list[Source]:
    """Return the sources of this class's package, and not of its bases: a user's own subclass may compute anything."""
    return [load(name) for name in names() if is_from(kind, *evidence_of(name).packages)]


def of_model(model: object) -> list[Source]:
    """Return the sources that the model's modules need. Its calls may ask for more."""
    kinds: set[type] = set()
    attributes: set[str] = set()
    for module in python_modules(model):
        kinds.add(type(module))
        if isinstance(module, nn.Module) and not is_script(module):
            for table in (vars(module), _upstream.own_parameters(module), _upstream.own_buffers(module)):
                attributes.update(table)
                kinds.update(map(type, table.values()))
    bases = {base for kind in kinds for base in kind.__mro__}

    def is_shown(evidence: LibraryEvidence) -> bool:
        return any(is_from(base, *evidence.packages) for base in bases) or not attributes.isdisjoint(
            evidence.attributes
        )

    return [load(name) for name in names() if is_shown(evidence_of(name))]


def python_modules(model: object) -> Iterator[object]:
    """Yield the model and each module in it, down to those that are TorchScript and no further."""
    seen, pending = set(), [model]
    while pending:
        module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            if isinstance(module, nn.Module) and not is_script(module):
                pending += module.children()


def general_side(file: str) -> bool | None:
    """Return the side to take at a branch on a run-time size in this file, if its library's source knows one."""
    rows = (row for source in _of_file(file) for row in source.general_sides.items())
    return next((side for end, side in rows if pathlib.PurePath(file).as_posix().endswith(end)), None)


def general_branch(code: types.CodeType) -> bool | None:
    """Return the side to take at a branch on a dynamic axis in this function, if its library's source knows one."""
    tables = (source.general_branches for source in _of_file(code.co_filename))
    return next((table[code.co_name] for table in tables if code.co_name in table), None)


def _of_file(file: str) -> list[Source]:
    return [load(name) for name in names() if name in pathlib.PurePath(file).parts]


def is_quantizing(operator: str) -> bool:
    is_ours = operator.partition("::")[0] == "torch_onnx_q"
    return is_ours or any(source.quantizes for source in of_operator(operator))


def is_activation(tensor: Tensor) -> bool:
    """Tell whether an instance of a tensor subclass is an activation, and not a weight."""
    return any(type(tensor).__name__ in source.activations for source in of_defining_package(type(tensor)))


def is_called_by_a_toolkit() -> bool:
    """Tell whether a library that has an exporter of its own is among the callers."""
    packages = tuple(
        f"{package}." for name in names() if evidence_of(name).exports for package in evidence_of(name).packages
    )
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(f"{module}.".startswith(packages) for module in modules)
