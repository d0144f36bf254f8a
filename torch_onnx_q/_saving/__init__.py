"""This package writes a file so that, whenever the process stops, its path holds a whole model, old or new."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeGuard, cast

import onnx
import onnx_ir as ir
import torch

from torch_onnx_q import _upstream
from torch_onnx_q._errors import ExportError
from torch_onnx_q._saving._transaction import explained, move, transaction

PathLike = str | os.PathLike[str]
FileLike = PathLike | BinaryIO | None

_PROTOBUF_LIMIT = 2**31


def check_destination(destination: FileLike) -> None:
    """Raise if the destination cannot be written, so that an export fails before the work."""
    if destination is None or hasattr(destination, "write"):
        return
    if not isinstance(destination, (str, os.PathLike)):
        raise ExportError(f"f must be a path, a binary file object or None, not {type(destination).__name__}.")
    path = pathlib.Path(os.path.realpath(destination))
    if path.is_dir():
        raise ExportError(f"'{destination}' is a folder. Give the name of a file in it.")
    if not path.parent.is_dir():
        raise ExportError(f"The folder of '{destination}' does not exist. Create it first.")
    if is_replaceable(destination):
        with explained(destination), tempfile.TemporaryFile(dir=path.parent):
            pass


def save(
    program: torch.onnx.ONNXProgram, file: FileLike, *, external_data: bool, with_weights: bool, weights_as_inputs: bool
) -> None:
    settings = {"include_initializers": with_weights, "keep_initializers_as_inputs": weights_as_inputs}
    if not is_replaceable(file):
        return _save_to_stream(program, file, settings)
    with drafted(file) as draft:
        program.save(draft, external_data=external_data and with_weights and not _links_elsewhere(file), **settings)


def is_replaceable(file: FileLike) -> TypeGuard[PathLike]:
    """Tell whether it is a path to an ordinary file or to none, and no file object, pipe, device or bare descriptor."""
    if not isinstance(file, (str, os.PathLike)):
        return False
    return os.path.isfile(os.path.realpath(file)) or not os.path.exists(file)


def _links_elsewhere(file: PathLike) -> bool:
    """Tell whether the path links to another folder. Runtimes look for data beside whichever path they are given."""
    return pathlib.Path(file).parent.resolve() != pathlib.Path(file).resolve().parent


@contextlib.contextmanager
def drafted(file: PathLike) -> Iterator[pathlib.Path]:
    """Give a path to write to instead. Once the block succeeds, that model and its data take the place of `file`."""
    path = pathlib.Path(file).resolve()

    def commit(folder: pathlib.Path) -> None:
        draft = folder / path.name
        data = sorted(set(folder.iterdir()) - {draft})
        if data and _links_elsewhere(file):
            raise ExportError(f"'{file}' links to another folder, and this model needs external data. Give '{path}'.")
        for written in (draft, *data) if path.exists() else ():
            shutil.copymode(path, written)
        (_fill if path.exists() and not path.stat().st_size else _publish)(draft, data, path)

    with transaction(file, path.parent, commit) as folder:
        yield folder / path.name


def _save_to_stream(program: torch.onnx.ONNXProgram, destination: FileLike, settings: dict[str, Any]) -> None:
    with explained(destination), tempfile.TemporaryDirectory() as folder:
        draft = pathlib.Path(folder, "model.onnx")
        program.save(draft, external_data=False, **settings)
        if draft.with_suffix(".onnx.data").exists():
            stored = sum(value.const_value.nbytes for value in program.model.graph.initializers.values())  # type: ignore
            if stored >= _PROTOBUF_LIMIT:
                raise ExportError("A model above 2 GB needs external data, and so a path instead of a file object.")
            ir.save(program.model, draft)
        with draft.open("rb") as source, contextlib.ExitStack() as stack:
            if isinstance(destination, (str, os.PathLike)):
                destination = stack.enter_context(open(destination, "wb"))
            shutil.copyfileobj(source, cast(BinaryIO, destination))


def _fill(draft: pathlib.Path, data: list[pathlib.Path], path: pathlib.Path) -> None:
    """Write into an empty file in place. It has nothing to lose, and its caller often holds it open to read."""
    for file in data:
        move(file, path.with_name(file.name))
    try:
        shutil.copyfile(draft, path)
    except BaseException:
        os.truncate(path, 0)
        raise


def _publish(draft: pathlib.Path, data: list[pathlib.Path], path: pathlib.Path) -> None:
    """Move a model and its data into place. That takes several steps, so it first reads its data under spare names."""
    contested = [file for file in data if path.exists() and path.with_name(file.name).exists()]
    spares = {file.name: f"{file.stem}{draft.parent.name}{file.suffix}" for file in contested}
    bridge = draft.with_name(f"{draft.parent.name}{draft.suffix}")
    if contested:
        _save_reading_from(draft, bridge, spares)
    for file in contested:  # Not a hard link: ONNX refuses to read data through one.
        shutil.copy(file, file.with_name(spares[file.name]))
    try:
        for name in [*spares.values(), *(file.name for file in data if file.name not in spares)]:
            move(draft.with_name(name), path.with_name(name))
        if contested:
            move(bridge, path)
        for file in contested:
            move(file, path.with_name(file.name))
        move(draft, path)
    finally:
        if bridge.exists() or not draft.exists():  # The model at the path does not read them.
            for name in spares.values():
                path.with_name(name).unlink(missing_ok=True)


def _save_reading_from(draft: pathlib.Path, copy: pathlib.Path, renamed: dict[str, str]) -> None:
    model = onnx.load(draft, load_external_data=False)
    for tensor in _upstream.all_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = renamed.get(entry.value, entry.value)
    onnx.save(model, copy)
    shutil.copymode(draft, copy)
