"""Writes a folder whole or not at all, and replaces only what an earlier export wrote there."""

from __future__ import annotations

import contextlib
import json
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator

from torch_onnx_q import _saving
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._text._log import tolerated

MANIFEST = "torch_onnx_q.json"


def files_in(folder: pathlib.Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _written_earlier(folder: pathlib.Path) -> list[str]:
    with tolerated("no earlier export has left its list of files", OSError, ValueError, KeyError, TypeError):
        listed = {MANIFEST, *json.loads((folder / MANIFEST).read_bytes())["files"]}
        return [name for name in files_in(folder) if name in listed]
    return []


def refuse_to_replace(folder: pathlib.Path, names: Iterable[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise UnusableCheckpoint(f"'{folder}' is a file, and a pretrained model needs a folder. Choose another name.")
    ours = _written_earlier(folder)
    for name in (*names, MANIFEST):
        if os.path.lexists(folder / name) and name not in ours:
            raise UnusableCheckpoint(
                f"'{folder / name}' would be replaced, and no export wrote it. Move it, or choose another folder."
            )


@contextlib.contextmanager
def drafted_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """An empty folder to write to instead. Once the block succeeds, its files are in `folder`."""
    folder = folder.resolve()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    with _saving.explained(folder), tempfile.TemporaryDirectory(prefix=".torch_onnx_q-", dir=nearest) as scratch:
        draft = pathlib.Path(scratch, "new")
        draft.mkdir()
        yield draft
        names = files_in(draft)
        (draft / MANIFEST).write_text(json.dumps({"files": names}, indent=2), encoding="utf-8")
        if folder.exists():
            refuse_to_replace(folder, names)
            _exchange(folder, draft, pathlib.Path(scratch, "old"))
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)


def _exchange(folder: pathlib.Path, draft: pathlib.Path, old: pathlib.Path) -> None:
    """All old files leave before a new one comes, so the two never mix. An error puts everything back."""
    moves = [
        (folder / name, old / name) for name in sorted(_written_earlier(folder), key=lambda name: name == MANIFEST)
    ]
    moves += [(draft / name, folder / name) for name in sorted(files_in(draft), key=lambda name: name != MANIFEST)]
    with contextlib.ExitStack() as undoing:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            undoing.callback(destination.rename, source)
        undoing.pop_all()
