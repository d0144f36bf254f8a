"""A transaction writes files beside their destination, and then moves them in. All models and folders go through it."""

import contextlib
import getpass
import os
import pathlib
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence

import filelock

from torch_onnx_q._errors import ExportError
from torch_onnx_q._text._log import tolerated


@contextlib.contextmanager
def explained(destination: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"'{destination}' cannot be written: {error.strerror or error}. Free some space, or choose another place."
        ) from error


@contextlib.contextmanager
def transaction(name: object, parent: pathlib.Path, commit: Callable[[pathlib.Path], None]) -> Iterator[pathlib.Path]:
    """Give an empty folder in `parent` to write to. If the block succeeds, `commit` moves its files into place."""
    # Not `mkdtemp`. On Windows, a file made in its private folder would stay private once it is moved out.
    draft = parent / f".torch_onnx_q-{secrets.token_hex(4)}"
    with explained(name), contextlib.ExitStack() as stack:
        draft.mkdir(0o777 if sys.platform == "win32" else 0o700)
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        # Two processes could leave one's graph with the other's data. A lock file beside the model would stay behind.
        with tolerated("other processes cannot be locked out", OSError, KeyError, NotImplementedError):
            lock = pathlib.Path(tempfile.gettempdir(), f"torch_onnx_q-{getpass.getuser()}.lock")
            stack.enter_context(filelock.FileLock(lock))
        commit(draft)


def move(source: pathlib.Path, destination: pathlib.Path) -> None:
    """Put a new file in the place of another in one step, once its contents are on the disk."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    os.replace(source, destination)


def exchange(folder: pathlib.Path, old: Sequence[str], draft: pathlib.Path, new: Sequence[str]) -> None:
    """Move all old files out before a new one comes, so that the two never mix. An error puts everything back."""
    aside = folder / f".torch_onnx_q-{secrets.token_hex(4)}-old"
    moves = [*((folder / name, aside / name) for name in old), *((draft / name, folder / name) for name in new)]
    with contextlib.ExitStack() as undoing:
        for source, destination in moves:
            # Each undo comes first, since Ctrl-C can fall between any two lines.
            for parent in reversed([parent for parent in destination.parents if not parent.exists()]):
                undoing.callback(_remove_if_empty, parent)  # If putting back fails too, the old files stay there.
                parent.mkdir()
            undoing.callback(_move_back, destination, source)
            source.rename(destination)
        undoing.pop_all()
    shutil.rmtree(aside, ignore_errors=True)


def _move_back(destination: pathlib.Path, source: pathlib.Path) -> None:
    if os.path.lexists(destination) and not os.path.lexists(source):
        destination.rename(source)


def _remove_if_empty(folder: pathlib.Path) -> None:
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
