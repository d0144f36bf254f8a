"""These functions load a model that the user's own function builds."""

import importlib
import importlib.util
import os
import pathlib
import sys
import types
from typing import Any

import torch

from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._cli._files import read_start
from torch_onnx_q._errors import summarize
from torch_onnx_q._tensor_tools._kinds import is_script


def import_from_here() -> None:
    """Let the installed command import modules from the current folder, as `python -m` does."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def source_files(source: str) -> list[str]:
    """Return the files that a model comes from, once it is loaded. A function may import further ones."""
    if os.path.exists(source):
        return [source]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _import_file(file: str) -> types.ModuleType:
    """Import a file so that it can import its neighbours, as when it is run. It is not `__main__`."""
    path = pathlib.Path(file).resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_from_file"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def from_function(source: str) -> Any:
    module, _, name = source.rpartition(":")
    import_from_here()
    is_file = module.endswith(".py") and not os.path.isdir(module.removesuffix(".py"))
    if is_file or os.path.isfile(module):
        read_start(pathlib.Path(module))
    try:
        found: Any = _import_file(module) if os.path.isfile(module) else importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (Exception, SystemExit) as error:
        raise Failure(
            f"{source}: it cannot be imported ({summarize(error)}). Check the name, and that Python can import it."
        ) from None
    try:
        model = found if isinstance(found, torch.nn.Module) else found()
    except Exception as error:
        raise Failure(f"{source}: calling it failed ({summarize(error)}). It must work without arguments.") from None
    if not isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)) and not is_script(model):
        raise Failure(f"{source}: its result has the type {type(model).__name__}. It must return a model.")
    return model
