"""Loads a model from whatever the user names. Files are told apart by their content."""

from __future__ import annotations

import functools
import importlib
import importlib.util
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
from collections.abc import Callable, Iterable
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
_PACKED = {b"PK": "zip", b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_NO_MODEL = "Write a function that builds the model and loads these weights, and pass file.py:function."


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


def refuse_if_packed(path: pathlib.Path, start: bytes) -> None:
    """For a file that has none of our formats."""
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise Failure(f"{path}: this is an ordinary {kind} file. Unpack it, and give the file that it holds.")


def load_model(source: str, allow_pickle: bool) -> Any:
    if not os.path.exists(source) and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", source):
        return _from_function(source)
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


def _import_file(file: str) -> types.ModuleType:
    """Its neighbours can be imported, as when it is run. It is not `__main__`."""
    path = pathlib.Path(file).resolve()
    sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_from_file"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_function(source: str) -> Any:
    module, _, name = source.rpartition(":")
    _import_from_here()
    is_file = module.endswith(".py") and not os.path.isdir(module.removesuffix(".py"))
    if is_file or os.path.isfile(module):
        read_start(pathlib.Path(module))
    try:
        found: Any = _import_file(module) if os.path.isfile(module) else importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (Exception, SystemExit) as error:
        raise Failure(f"{source}: it cannot be imported ({summarize(error)}). Check the name and PYTHONPATH.") from None
    try:
        model = found if isinstance(found, torch.nn.Module) else found()
    except Exception as error:
        raise Failure(f"{source}: calling it failed ({summarize(error)}). It must work without arguments.") from None
    if not isinstance(model, (torch.nn.Module, torch.export.ExportedProgram)) and not is_script(model):
        raise Failure(f"{source}: it returned a {type(model).__name__}. It must return a model.")
    return model


def _register(path: pathlib.Path, operators: Iterable[str]) -> None:
    """Imports the libraries that define them. Only those that we know: the file must not choose what runs."""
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
    """A .pt2 file may hold pickles and compiled code too, and PyTorch loads them without asking."""
    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if not allow_pickle and (member := _first_unsafe_member(archive)) is not None:
            raise Failure(f"{path}: '{member}' in this .pt2 file is not plain data. It may be a pickle, {_RUNS_CODE}")
    _register(path, _operators_in(texts.values()))
    try:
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
