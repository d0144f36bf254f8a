"""Writes a file so that, whenever the process stops, its path holds a whole model: the old one or the new."""

from __future__ import annotations

import contextlib
import os
import pathlib
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch

from torch_onnx_q._errors import ExportError

_PROTOBUF_LIMIT = 2**31


def check_destination(destination: Any) -> None:
    """Fail before the work, not after it."""
    if destination is None or hasattr(destination, "write"):
        return
    if not isinstance(destination, (str, os.PathLike)):
        raise ExportError(f"f must be a path, a binary file object or None, not {type(destination).__name__}.")
    path = pathlib.Path(os.path.realpath(destination))
    if path.is_dir():
        raise ExportError(f"'{destination}' is a folder. Give the name of a file in it.")
    if not path.parent.is_dir():
        raise ExportError(f"The folder of '{destination}' does not exist. Create it first.")
    if not _is_special(path):
        with _explained(destination), tempfile.TemporaryFile(dir=path.parent):
            pass


def _is_special(path: pathlib.Path) -> bool:
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def _explained(destination: Any) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"'{destination}' cannot be written: {error.strerror or error}. Free some space, or choose another place."
        ) from error


def save(
    program: torch.onnx.ONNXProgram, file: Any, *, external_data: bool, with_weights: bool, weights_as_inputs: bool
) -> None:
    settings = {"include_initializers": with_weights, "keep_initializers_as_inputs": weights_as_inputs}
    if hasattr(file, "write") or _is_special(pathlib.Path(file)):
        return _save_to_stream(program, file, settings)
    path = pathlib.Path(os.path.realpath(file))
    with _explained(file), tempfile.TemporaryDirectory(prefix=".torch_onnx_q-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, path.name)
        program.save(draft, external_data=external_data and with_weights, **settings)
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        _publish(draft, path)


def _save_to_stream(program: torch.onnx.ONNXProgram, destination: Any, settings: dict[str, Any]) -> None:
    with _explained(destination), tempfile.TemporaryDirectory() as folder:
        draft = pathlib.Path(folder, "model.onnx")
        program.save(draft, external_data=False, **settings)
        if _data_of(draft).exists():
            stored = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())  # type: ignore
            if stored >= _PROTOBUF_LIMIT:
                raise ExportError("A model above 2 GB needs external data, and so a path instead of a file object.")
            ir.save(program.model, draft)
        with draft.open("rb") as source, contextlib.ExitStack() as stack:
            stream = destination if hasattr(destination, "write") else stack.enter_context(open(destination, "wb"))
            shutil.copyfileobj(source, stream)


def _data_of(path: pathlib.Path) -> pathlib.Path:
    return path.with_name(f"{path.name}.data")


def _move(source: pathlib.Path, destination: pathlib.Path) -> None:
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(source, destination)


def _publish(draft: pathlib.Path, path: pathlib.Path) -> None:
    """Two files cannot be replaced at once. So the new model first reads its data under a second name."""
    data = _data_of(path)
    if not _data_of(draft).exists():
        return _move(draft, path)
    if not (path.exists() and data.exists()):
        _move(_data_of(draft), data)
        return _move(draft, path)
    spare = path.with_name(f"{path.name}{draft.parent.name}.data")
    bridge, copy = draft.with_name(f"bridge-{draft.name}"), draft.with_name(f"copy-{draft.name}.data")
    shutil.copyfile(_data_of(draft), copy)  # Not a hard link: ONNX refuses to read data through one.
    _save_reading_from(draft, bridge, spare.name)
    shutil.copymode(draft, bridge)
    try:
        _move(copy, spare)
        _move(bridge, path)
        _move(_data_of(draft), data)
        _move(draft, path)
    finally:
        if bridge.exists() or not draft.exists():  # The model at the path does not read it.
            spare.unlink(missing_ok=True)


def _save_reading_from(draft: pathlib.Path, copy: pathlib.Path, location: str) -> None:
    model = onnx.load(draft, load_external_data=False)
    for tensor in onnx.external_data_helper._get_all_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    onnx.save(model, copy)
