"""Loads a model from whatever the user names. Files are told apart by their content."""

from __future__ import annotations

import functools
import importlib
import io
import json
import os
import pathlib
import pickle
import pickletools
import re
import sys
import types
import zipfile
import zlib
from collections.abc import Callable
from typing import Any

import torch

from torch_onnx_q import _sources, _upstream
from torch_onnx_q._cli import _unpickling
from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._errors import summarize
from torch_onnx_q._execution._calls import packet_of
from torch_onnx_q._execution._kinds import is_script
from torch_onnx_q._text._log import log_fallback, tolerated

_RUNS_CODE = "and loading one runs its code. If you trust it, add --allow-pickle."
_RAW_TENSOR = r"(weight|tensor)_\d+"
_RAW_MEMBERS = re.compile(
    rf"archive_format|archive_version|byteorder|version|\.data/\w+|models/[^/]+\.json|extra/.+|.*/|"
    rf"data/(weights|constants)/{_RAW_TENSOR}"
)
_NO_MODEL = "Write a function that builds the model and loads these weights, and pass package.module:function."


def read_start(path: pathlib.Path) -> bytes:
    """The first bytes of a file, after the checks that every kind of file needs."""
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except FileNotFoundError:
        raise Failure(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise Failure(f"{path}: it cannot be read ({error.strerror}). Give the path of a readable file.") from None
    if not start:
        raise Failure(f"{path}: the file is empty. Save or download it again.")
    if b"version https://git-lfs" in start[:32]:
        raise Failure(f"{path}: this is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")
    if start.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise Failure(f"{path}: the file is truncated or damaged. Copy or download it again.")
    return start


def load_model(source: str, allow_pickle: bool) -> Any:
    if not os.path.exists(source) and re.fullmatch(r"[\w.]+:[\w.]+", source):
        return _from_function(source)
    path = pathlib.Path(source)
    start = read_start(path)
    members = []
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            members = [name.partition("/")[2] for name in archive.namelist()]
    if "constants.pkl" in members:
        return _from_script(path)
    if "archive_format" in members or any(name.startswith("models/") for name in members):
        return _from_exported_program(path, allow_pickle)
    if "data.pkl" in members or start.startswith(b"\x80"):
        return _from_pickle(path, allow_pickle)
    if start.startswith(b"\x08"):
        raise Failure(
            f"{path}: this is an ONNX file already. Give the PyTorch model; 'verify' takes the ONNX file second."
        )
    if start[8:9] == b"{":
        raise Failure(f"{path}: this is a safetensors file, which has weights but no model. {_NO_MODEL}")
    raise Failure(f"{path}: this is not a PyTorch model. Give a TorchScript archive, a .pt2 file or a torch.save file.")


def _import_from_here() -> None:
    """`python -m` finds modules in the current folder, and the installed command should too."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())


def source_files(source: str) -> list[str]:
    """The files that a model comes from, once it is loaded. A function may import further ones."""
    if os.path.exists(source):
        return [source]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def _from_function(source: str) -> Any:
    module, _, name = source.partition(":")
    _import_from_here()
    try:
        found: Any = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:
        raise Failure(f"{source}: it cannot be imported ({summarize(error)}). Check the name and PYTHONPATH.") from None
    try:
        model = found if isinstance(found, torch.nn.Module) else found()
    except Exception as error:
        raise Failure(f"{source}: calling it failed ({summarize(error)}). It must work without arguments.") from None
    if not isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)) and not is_script(model):
        raise Failure(f"{source}: it returned a {type(model).__name__}. It must return a model.")
    return model


def _from_script(path: pathlib.Path) -> Any:
    try:
        with path.open("rb") as file:
            return _upstream.load_script(file, map_location="cpu")
    except Exception as error:
        if not hasattr(torch.ops.prepacked, "linear_clamp_run") and _calls_xnnpack(path):
            raise Failure(
                f"{path}: this archive was optimized for mobile, and torch {torch.__version__} lacks its XNNPACK "
                "operators. It needs torch 2.12: pip install 'torch==2.12.*'."
            ) from None
        raise Failure(
            f"{path}: PyTorch cannot load this archive ({summarize(error)}). "
            "If the file is whole, try another --engine or the torch release that saved it."
        ) from None


def _calls_xnnpack(path: pathlib.Path) -> bool:
    with (
        tolerated("the archive's code cannot be read", zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(path) as archive,
    ):
        return any(b"ops.prepacked." in archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    return False


def _from_exported_program(path: pathlib.Path, allow_pickle: bool) -> Any:
    """A .pt2 file may hold pickles and compiled code too, and PyTorch loads them without asking."""
    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if not allow_pickle and (member := _first_unsafe_member(archive)) is not None:
            raise Failure(f"{path}: '{member}' in this .pt2 file is not plain data. It may be a pickle, {_RUNS_CODE}")
    called = {match for text in texts.values() for match in re.findall(rb"torch\.ops\.(\w+)\.(\w+)", text)}
    try:
        for operator in (b"::".join(parts).decode() for parts in called):
            for source in _sources.of_operator(operator) if packet_of(operator) is None else ():
                source.register_operators()
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise Failure(
            f"{path}: PyTorch cannot load this .pt2 file ({summarize(error)}). Use the torch release that saved it."
        ) from None


def _first_unsafe_member(archive: zipfile.ZipFile) -> str | None:
    """Allows only what is known to be read as data."""
    seen = set()
    for member in archive.infolist():
        name = member.filename.partition("/")[2]
        is_repeated = name.lower() in seen  # PyTorch may read the one that we do not.
        seen.add(name.lower())
        if is_repeated or not _is_safe(name, functools.partial(archive.read, member)):
            return member.filename
    return None


def _is_safe(name: str, read: Callable[[], bytes]) -> bool:
    if _RAW_MEMBERS.fullmatch(name):
        return True
    if re.fullmatch(r"data/sample_inputs/[^/]+\.pt", name):
        return not read() or _is_plain_data(io.BytesIO(read()))
    if not re.fullmatch(r"data/(weights|constants)/[^/]+_config\.json", name):
        return False
    try:
        entries = json.loads(read())["config"].values()
        return all(entry["use_pickle"] is False and re.fullmatch(_RAW_TENSOR, entry["path_name"]) for entry in entries)
    except (ValueError, LookupError, TypeError, AttributeError):
        log_fallback(f"{name} is not the usual list of tensors")
        return False


def _is_plain_data(file: pathlib.Path | io.BytesIO) -> bool:
    try:
        torch.load(file, map_location="cpu", weights_only=True)
    except Exception:
        log_fallback("a file is not plain data")
        return False
    return True


def _starts_with_a_dict(path: pathlib.Path) -> bool:
    """Read from the pickle's instructions, without running them."""
    if not zipfile.is_zipfile(path):
        return False
    with (
        zipfile.ZipFile(path) as archive,
        archive.open(next(n for n in archive.namelist() if n.endswith("data.pkl"))) as file,
    ):
        first = next(
            (opcode.name, argument)
            for opcode, argument, _ in pickletools.genops(file)
            if opcode.name not in ("PROTO", "FRAME")
        )
    return first in (("EMPTY_DICT", None), ("GLOBAL", "collections OrderedDict"))


def _from_pickle(path: pathlib.Path, allow_pickle: bool) -> Any:
    weights_only = f"{path}: this is a state_dict or a training checkpoint, which has weights but no model. {_NO_MODEL}"
    try:
        if not allow_pickle:
            if _starts_with_a_dict(path) or _is_plain_data(path):
                raise Failure(weights_only)
            raise Failure(f"{path}: this is a pickle, {_RUNS_CODE}")
        _import_from_here()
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
    "Save the model as TorchScript, or pass package.module:function."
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
