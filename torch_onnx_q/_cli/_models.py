"""These functions load a model from whatever the user names. Files are told apart by their content."""

import os
import pathlib
import pickle
import re
import types
import zipfile
import zlib
from collections.abc import Iterable
from typing import Any

import torch

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._calls._operators import packet_of
from torch_onnx_q._cli import _unpickling
from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._cli._files import read_start, refuse_if_packed
from torch_onnx_q._cli._functions import from_function, import_from_here
from torch_onnx_q._cli._plain_data import first_unsafe_member, is_plain_data, starts_with_a_dict
from torch_onnx_q._errors import summarize
from torch_onnx_q._text._log import tolerated

_RUNS_CODE = "and loading one runs its code. If you trust it, add --allow-pickle."
_NO_MODEL = "Write a function that builds the model and loads these weights, and pass file.py:function."


def load_model(source: str, allow_pickle: bool) -> Any:
    if not os.path.exists(source) and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", source):
        return from_function(source)
    path = pathlib.Path(source)
    start = read_start(path)
    members = []
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            members = [name.partition("/")[2] for name in archive.namelist()]
    if "constants.pkl" in members:
        return _from_script(path)
    if "archive_format" in members or (".data/version" in members and any(n.startswith("models/") for n in members)):
        return _from_exported_program(path, allow_pickle)
    if "data.pkl" in members or start.startswith(b"\x80"):
        return _from_pickle(path, allow_pickle)
    if start.startswith(b"\x08"):
        raise Failure(
            f"{path}: this is an ONNX file already. Give the PyTorch model; 'verify' takes the ONNX file second."
        )
    if start[8:9] == b"{":
        raise Failure(f"{path}: this is a safetensors file, which has weights but no model. {_NO_MODEL}")
    if path.suffix == ".py":
        raise Failure(f"{path}: name the function in it that builds the model, as in {path}:build.")
    refuse_if_packed(path, start)
    raise Failure(f"{path}: this is not a PyTorch model. Give a TorchScript archive, a .pt2 file or a torch.save file.")


def _register(path: pathlib.Path, operators: Iterable[str]) -> None:
    """Import the libraries that define the operators, but only known ones: the file must not choose what runs."""
    for operator in sorted(operator for operator in operators if packet_of(operator) is None):
        try:
            for source in _sources.of_operator(operator):
                source.register_operators()
        except (ImportError, RuntimeError) as error:
            raise Failure(
                f"{path}: it calls {operator}, whose library cannot be imported ({summarize(error)}). "
                "Install the release of it that fits this torch."
            ) from None


def _from_script(path: pathlib.Path) -> Any:
    called = _operators_in_script(path)
    _register(path, called)
    try:
        with path.open("rb") as file:
            return _upstream.load_script(file, map_location="cpu")
    except Exception as error:
        missing = sorted(operator for operator in called if packet_of(operator) is None)
        if any(operator.startswith("prepacked::") for operator in missing):
            raise Failure(
                f"{path}: this archive was optimized for mobile, and torch {torch.__version__} lacks its XNNPACK "
                "operators. It needs torch 2.12: pip install 'torch==2.12.*'."
            ) from None
        if custom := [operator for operator in missing if not operator.startswith("prim::")]:
            raise Failure(
                f"{path}: it calls {custom[0]}, which this torch lacks. Write a function that imports its library "
                "and loads the archive, and pass file.py:function."
            ) from None
        raise Failure(
            f"{path}: PyTorch cannot load this archive ({summarize(error)}). "
            "If the file is whole, try another --engine or the torch release that saved it."
        ) from None


def _operators_in_script(path: pathlib.Path) -> set[str]:
    with (
        tolerated("the archive's code cannot be read", zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(path) as archive,
    ):
        return _operators_in(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    return set()


def _operators_in(texts: Iterable[bytes]) -> set[str]:
    return {b"::".join(parts).decode() for text in texts for parts in re.findall(rb"\bops\.(\w+)\.(\w+)", text)}


def _from_exported_program(path: pathlib.Path, allow_pickle: bool) -> Any:
    """Load a .pt2 file. It may hold pickles and compiled code too, which PyTorch loads without asking."""
    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if not allow_pickle and (member := first_unsafe_member(archive)) is not None:
            raise Failure(f"{path}: '{member}' in this .pt2 file is not plain data. It may be a pickle, {_RUNS_CODE}")
    _register(path, _operators_in(texts.values()))
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise Failure(
            f"{path}: PyTorch cannot load this .pt2 file ({summarize(error)}). Use the torch release that saved it."
        ) from None


def _from_pickle(path: pathlib.Path, allow_pickle: bool) -> Any:
    weights_only = f"{path}: this is a state_dict or a training checkpoint, which has weights but no model. {_NO_MODEL}"
    try:
        if not allow_pickle:
            if starts_with_a_dict(path) or is_plain_data(path):
                raise Failure(weights_only)
            raise Failure(f"{path}: this is a pickle, {_RUNS_CODE}")
        import_from_here()
        model = torch.load(path, map_location="cpu", pickle_module=_unpickling, weights_only=False)
    except Failure:
        raise
    except Exception as error:
        raise Failure(f"{path}: {_explain_pickle(error)}") from None
    if isinstance(model, dict):
        raise Failure(weights_only)
    if not isinstance(model, torch.nn.Module):
        raise Failure(f"{path}: it holds a {type(model).__name__}, not a model. Save the model itself with torch.save.")
    if any("_modules" not in vars(module) for module in _modules_of(model)):
        raise Failure(f"{path}: {_NOT_RELOADABLE}")
    return model


_NOT_RELOADABLE = (
    "PyTorch cannot reload a pickle of a statically quantized convolution. "
    "Save the model as TorchScript, or pass file.py:function."
)


def _modules_of(module: object) -> list[Any]:
    children = (child for child in vars(module).get("_modules", {}).values() if child is not None)
    return [module, *(inner for child in children for inner in _modules_of(child))]


def _explain_pickle(error: Exception) -> str:
    owner = error.obj if isinstance(error, AttributeError) else None
    if isinstance(error, ImportError) or isinstance(owner, types.ModuleType):
        return f"a class in it cannot be imported ({summarize(error)}). Put its module on PYTHONPATH."
    if isinstance(owner, torch.nn.Module) and "_modules" not in vars(owner):
        return _NOT_RELOADABLE
    if isinstance(error, (EOFError, pickle.UnpicklingError, ValueError, zipfile.BadZipFile)):
        return f"the file is truncated or damaged ({summarize(error)}). Copy or download it again."
    return (
        f"PyTorch cannot load it ({summarize(error)}). Use the torch release that saved it, or save it as TorchScript."
    )
