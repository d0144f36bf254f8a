"""Writes a folder whole or not at all, and replaces only what an earlier export wrote there."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator

from torch_onnx_q import _saving
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._text._log import tolerated

MANIFEST = "torch_onnx_q.json"


def files_in(folder: pathlib.Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _mark(file: pathlib.Path) -> str:
    """People edit settings and templates. ONNX files are too large to read for this."""
    return "" if ".onnx" in file.suffixes else hashlib.sha256(file.read_bytes()).hexdigest()


def _written_earlier(folder: pathlib.Path) -> list[str]:
    """And not changed since."""
    with tolerated("no earlier export has left its list of files", OSError, ValueError, AttributeError):
        marks = json.loads((folder / MANIFEST).read_bytes()).get("files")
        inside = (name for name, _ in marks.items() if not os.path.isabs(name) and ".." not in name)
        return [
            *(name for name in inside if (folder / name).is_file() and _mark(folder / name) == marks[name]),
            MANIFEST,
        ]
    return []


def refuse_to_replace(folder: pathlib.Path, names: Iterable[str]) -> None:
    ours = _written_earlier(folder)
    for name in (*names, MANIFEST):
        for parent in (folder / name).parents:
            if parent.is_file():
                raise UnusableCheckpoint(
                    f"'{parent}' is a file, where a folder must be. Move it, or choose another folder."
                )
        if os.path.lexists(folder / name) and name not in ours:
            raise UnusableCheckpoint(
                f"'{folder / name}' would be replaced, and no export wrote it as it is. "
                "Move it, or choose another folder."
            )


@contextlib.contextmanager
def drafted_folder(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """An empty folder to write to instead. Once the block succeeds, its files are in `folder`."""
    folder = folder.resolve()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    with _saving.explained(folder), _saving.scratch_folder(nearest) as scratch:
        draft = pathlib.Path(scratch, "new")
        draft.mkdir()
        yield draft
        marks = {name: _mark(draft / name) for name in files_in(draft)}
        (draft / MANIFEST).write_text(json.dumps({"files": marks}, indent=2), encoding="utf-8")
        if folder.exists():
            refuse_to_replace(folder, marks)
            _exchange(folder, draft, pathlib.Path(scratch, "old"))
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)


def _exchange(folder: pathlib.Path, draft: pathlib.Path, old: pathlib.Path) -> None:
    """All old files leave before a new one comes, so the two never mix. An error puts everything back."""
    moves = [(folder / name, old / name) for name in _written_earlier(folder)]
    moves += [(draft / name, folder / name) for name in sorted(files_in(draft), key=lambda name: name != MANIFEST)]
    old.mkdir()
    with contextlib.ExitStack() as undoing:
        for source, destination in moves:
            if not destination.parent.exists():
                destination.parent.mkdir(parents=True)
                undoing.callback(destination.parent.rmdir)
            source.rename(destination)
            undoing.callback(destination.rename, source)
        undoing.pop_all()
