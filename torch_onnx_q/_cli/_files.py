"""These checks apply to any file that the user names."""

import pathlib
import zipfile

from torch_onnx_q._cli._failure import Failure

_PACKED = {b"PK": "zip", b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


def read_start(path: pathlib.Path) -> bytes:
    """Return the first bytes of a file, after the checks that every kind of file needs."""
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
    """Raise if a file that has none of our formats is an ordinary compressed one."""
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise Failure(f"{path}: this is an ordinary {kind} file. Unpack it, and give the file that it holds.")
