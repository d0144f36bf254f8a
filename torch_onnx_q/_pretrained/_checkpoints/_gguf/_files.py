"""These functions open a GGUF file, or all parts of a split one."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import gguf

from torch_onnx_q._errors import UnusableCheckpoint, summarize

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


@dataclasses.dataclass(frozen=True)
class Files:
    first: str  # Its path. Only this part has the metadata.
    fields: dict[str, Any]
    tensors: list[gguf.ReaderTensor]


def open_files(name: str, find: Callable[[str], str | None]) -> Files:
    """Open the file of this name, and the other parts beside it. `find` gives the path of a name."""
    count = int(match[1]) if (match := _PART.search(name)) else 1
    names = [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]
    paths = [find(each) or _refuse_missing(each) for each in names]
    readers = list(map(_reader, paths))
    fields = {key: field.contents() for key, field in readers[0].fields.items()}
    if fields.get("split.count", 0) > count:
        raise UnusableCheckpoint(
            f"'{name}' is one of {fields['split.count']} parts. Give them back their names, which end like "
            f"-00001-of-{fields['split.count']:05}.gguf."
        )
    return Files(paths[0], fields, [tensor for reader in readers for tensor in reader.tensors])


def _refuse_missing(name: str) -> str:
    raise UnusableCheckpoint(f"The file '{name}' is not there. Correct its name, or download it.")


def _reader(path: str) -> gguf.GGUFReader:
    try:
        reader = gguf.GGUFReader(path, "c")  # Copy on write, since PyTorch takes no read-only array.
    except (ValueError, IndexError, OSError) as error:
        raise UnusableCheckpoint(
            f"'{path}' is cut short, is not a GGUF file, or is newer than the gguf package. Download it again, or "
            f"upgrade that package. {summarize(error)}"
        ) from error
    if reader.byte_order == "S":
        raise UnusableCheckpoint(
            f"'{path}' is for machines of another byte order. Convert it with gguf-convert-endian."
        )
    for tensor in reader.tensors:
        if tensor.data.nbytes != tensor.n_bytes:
            raise UnusableCheckpoint(f"'{path}' is cut short in the tensor '{tensor.name}'. Download it again.")
    return reader
