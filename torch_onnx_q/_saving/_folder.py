"""These functions write a folder whole or not at all, and replace only what an earlier export wrote there."""

import contextlib
import functools
import hashlib
import json
import os
import pathlib
from collections.abc import Iterable, Iterator

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._saving._transaction import exchange, transaction
from torch_onnx_q._text._log import tolerated

MANIFEST = "torch_onnx_q.json"
_LONGEST_MOVE = 2  # Seconds.


def files_in(folder: pathlib.Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _mark(file: pathlib.Path) -> str:
    status = file.stat()
    return _digest(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=64)
def _digest(file: pathlib.Path, *version: int) -> str:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").hexdigest()


def _is_unchanged(file: pathlib.Path, mark: str, manifest: pathlib.Path) -> bool:
    """Tell whether a file is as the export wrote it.

    Release 0.3.0 left the marks of ONNX files empty. It wrote them before the manifest, and moved all at once.
    """
    if mark:
        return _mark(file) == mark
    own, listed = file.stat(), manifest.stat()
    return own.st_mtime_ns <= listed.st_mtime_ns and own.st_ctime <= listed.st_ctime + _LONGEST_MOVE


def _unchanged_files_of_last_export(folder: pathlib.Path) -> list[str]:
    """Return the files that the manifest lists and that the user has not changed since."""
    with tolerated("no earlier export has left its list of files", OSError, ValueError, AttributeError):
        marks = json.loads((manifest := folder / MANIFEST).read_bytes()).get("files")
        inside = (name for name, _ in marks.items() if not os.path.isabs(name) and ".." not in name)
        present = (name for name in inside if (folder / name).is_file())
        return [*(name for name in present if _is_unchanged(folder / name, marks[name], manifest)), MANIFEST]
    return []


def refuse_to_replace(folder: pathlib.Path, names: Iterable[str]) -> None:
    ours = _unchanged_files_of_last_export(folder)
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
    """Give an empty folder to write to instead. Once the block succeeds, its files are in `folder`."""
    folder = folder.resolve()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())

    def commit(scratch: pathlib.Path) -> None:
        if folder.exists():
            refuse_to_replace(folder, marks)
            exchange(folder, _unchanged_files_of_last_export(folder), scratch / "new", [MANIFEST, *marks])
        else:
            folder.parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new").rename(folder)

    with transaction(folder, nearest, commit) as scratch:
        (draft := scratch / "new").mkdir()
        yield draft
        marks = {name: _mark(draft / name) for name in files_in(draft)}
        (draft / MANIFEST).write_text(json.dumps({"files": marks}, indent=2), encoding="utf-8")
