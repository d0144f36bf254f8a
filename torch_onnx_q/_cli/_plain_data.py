"""These functions tell whether a saved file is plain data, without running what it holds."""

import functools
import io
import json
import pathlib
import pickletools
import re
import zipfile
from collections.abc import Callable

import torch

from torch_onnx_q._text._log import tolerated

_RAW_TENSOR = r"(weight|tensor)_\d+"
_RAW_MEMBERS = re.compile(
    rf"archive_format|archive_version|byteorder|version|\.data/\w+|models/[^/]+\.json|extra/.+|.*/|"
    rf"data/(weights|constants)/{_RAW_TENSOR}"
)


def first_unsafe_member(archive: zipfile.ZipFile) -> str | None:
    """Return the first member that is not known to be read as data."""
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
        return not read() or is_plain_data(io.BytesIO(read()))
    if not re.fullmatch(r"data/(weights|constants)/[^/]+_config\.json", name):
        return False
    with tolerated(f"{name} is not the usual list of tensors", ValueError, LookupError, TypeError, AttributeError):
        entries = json.loads(read())["config"].values()
        return all(entry["use_pickle"] is False and re.fullmatch(_RAW_TENSOR, entry["path_name"]) for entry in entries)
    return False


def is_plain_data(file: pathlib.Path | io.BytesIO) -> bool:
    with tolerated("a file is not plain data", Exception):
        torch.load(file, map_location="cpu", weights_only=True)
        return True
    return False


def starts_with_a_dict(path: pathlib.Path) -> bool:
    """Tell whether a pickle starts with a dict, from its instructions and without running them."""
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
