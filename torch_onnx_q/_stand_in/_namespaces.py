"""This module finds the outside variables that a model's own code can change: class attributes, globals, closures."""

import functools
import sys
import types
from collections.abc import Iterable, Iterator, MutableMapping

from torch import nn

_MISSING = object()


class Variables(MutableMapping[str, object]):
    """This table joins some of a class's attributes, a module's globals or a function's cells."""

    def __init__(self) -> None:
        self.homes: dict[str, type | dict[str, object] | types.CellType] = {}

    def _read(self, name: str) -> object:
        home = self.homes[name]
        if isinstance(home, types.CellType):
            return _MISSING if home == types.CellType() else home.cell_contents
        return (vars(home) if isinstance(home, type) else home).get(name, _MISSING)

    def __getitem__(self, name: str) -> object:
        if (value := self._read(name)) is _MISSING:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: object) -> None:
        if isinstance(home := self.homes[name], dict):
            home[name] = value
        else:
            setattr(home, name if isinstance(home, type) else "cell_contents", value)

    def __delitem__(self, name: str) -> None:
        if isinstance(home := self.homes[name], dict):
            del home[name]
        else:
            delattr(home, name if isinstance(home, type) else "cell_contents")

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.homes if self._read(name) is not _MISSING)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Search:
    """This search follows the names in a model's own code to functions, classes and objects, but not into libraries."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tables: dict[str, Variables] = {}
        self.functions: list[types.FunctionType] = []
        self._seen: set[int] = set()
        for module in modules:
            self._visit(module)
            for value in (value for value in vars(module).values() if isinstance(value, types.FunctionType)):
                self._visit(value)

    def _visit(self, value: object) -> None:
        if isinstance(value, types.FunctionType):
            if self._is_new(value):
                self._visit_function(value)
        else:
            for kind in filter(self._is_new, (value if isinstance(value, type) else type(value)).__mro__):
                self._visit_class(kind)

    def _is_new(self, code: type | types.FunctionType) -> bool:
        is_new = id(code) not in self._seen
        self._seen.add(id(code))
        return is_new and _is_users(code.__module__)

    def _visit_class(self, kind: type) -> None:
        for name, value in list(vars(kind).items()):
            function = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
            if isinstance(function, types.FunctionType):
                if name != "__init__":
                    self._visit(function)
            elif not name.startswith("__"):
                self.tables.setdefault(f"<{kind.__name__}>", Variables()).homes[name] = kind

    def _visit_function(self, function: types.FunctionType) -> None:
        self.functions.append(function)
        for owner, name, home in _variables_named_by(function):
            table = self.tables.setdefault(f"<{owner}>", Variables())
            table.homes[name] = home
            self._visit(table.get(name))


def variables_of(modules: Iterable[nn.Module]) -> dict[str, Variables]:
    """Return the variables that the modules' code names, by the name of their class, module or function."""
    return _Search(modules).tables


def own_functions(modules: Iterable[nn.Module]) -> list[types.FunctionType]:
    """Return the functions that the modules may call, and that are in no installed library."""
    return _Search(modules).functions


def _variables_named_by(function: types.FunctionType) -> Iterator[tuple[str, str, dict[str, object] | types.CellType]]:
    for name in function.__code__.co_names:
        if name in function.__globals__:
            yield function.__module__, name, function.__globals__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        yield function.__name__, name, cell
    defaults = {f"default_{number}": value for number, value in enumerate(function.__defaults__ or ())}
    for name in (name for name, value in defaults.items() if isinstance(value, (list, dict))):
        yield function.__name__, name, defaults


@functools.lru_cache(maxsize=1024)
def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_installed = "-packages" in (getattr(sys.modules.get(str(module)), "__file__", None) or "")
    return not is_installed and package not in sys.stdlib_module_names and package not in ("torch", "torch_onnx_q")
