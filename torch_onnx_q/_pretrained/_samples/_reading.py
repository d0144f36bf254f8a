"""These functions read samples from a file, a folder or a list of texts."""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
import json
import os
import pathlib
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from transformers import PreTrainedModel, image_utils

from torch_onnx_q._errors import UnusableCheckpoint, summarize
from torch_onnx_q._pretrained._requirements import require

if TYPE_CHECKING:
    from PIL.Image import Image

SamplesSource: TypeAlias = str | os.PathLike[str] | Sequence[str]
_BUILT_IN = pathlib.Path(__file__).with_name("built_in")
_MOST_SAMPLES, _LONGEST_SOUND = 100, 30  # The second is in seconds.


class Kind(enum.Enum):
    """The value is the key that holds such a sample in a JSONL file."""

    TEXT = "text"
    PICTURE = "image"
    SOUND = "audio"


_SUFFIXES = {
    Kind.TEXT: (".txt", ".md"),
    Kind.PICTURE: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    Kind.SOUND: (".wav", ".flac", ".ogg", ".opus", ".mp3"),
}


@dataclasses.dataclass(frozen=True)
class Sample:
    kind: Kind
    text: str = ""  # Beside a picture, the question about it.
    file: pathlib.Path = dataclasses.field(default_factory=pathlib.Path)

    def picture(self) -> Image:
        require("PIL", "pillow", "A picture")
        from PIL import Image

        with Image.open(self.file) as picture:
            return image_utils.load_image(picture)

    def sound(self, rate: int) -> np.ndarray:
        for package in ("soundfile", "soxr"):
            require(package, "soundfile soxr", "A sound")
        import soundfile
        import soxr

        with soundfile.SoundFile(self.file) as file:
            channels = file.read(_LONGEST_SOUND * file.samplerate, "float32", always_2d=True)
            return soxr.resample(channels.mean(1), file.samplerate, rate)


@dataclasses.dataclass(frozen=True)
class Samples:
    found: Sequence[Sample]
    are_built_in: bool

    @property
    def first(self) -> Sequence[Sample]:
        return self.found[:_MOST_SAMPLES]

    def describe(self, used: Sequence[Sample]) -> str:
        counts = collections.Counter(sample.kind.name.lower() for sample in used)
        whose = "built-in " if self.are_built_in else ""
        words = " and ".join(f"{count} {whose}{noun}{'s' * (count > 1)}" for noun, count in counts.items())
        return words if self.are_built_in else f"{words} of your {len(self.found):,}"


def read_samples(source: SamplesSource | None, model: PreTrainedModel) -> Samples:
    """Return those samples that the model takes. A fault in the user's shows now, and not after a long export."""
    kinds = _kinds_for(model)
    if source is not None and not isinstance(source, (str, os.PathLike)):
        if not all(isinstance(text, str) for text in source):
            raise TypeError("samples must be the path of a file or a folder, or a list of texts.")
        found, name = [Sample(Kind.TEXT, text) for text in source if text.strip()], "The list of samples"
    else:
        found, name = list(_samples_at(pathlib.Path(_BUILT_IN if source is None else source), kinds)), f"'{source}'"
    samples = Samples([sample for sample in found if sample.kind in kinds], are_built_in=source is None)
    if not samples.found:
        wanted = " or ".join(f"{kind.name.lower()}s ({', '.join(_SUFFIXES[kind])})" for kind in kinds)
        raise UnusableCheckpoint(f"{name} holds nothing that this {type(model).__name__} takes. Give it {wanted}.")
    for sample in () if source is None else samples.first:
        _refuse_if_unreadable(sample)
    return samples


def _kinds_for(model: PreTrainedModel) -> list[Kind]:
    if {"input_ids", "pixel_values"} <= inspect.signature(model.forward).parameters.keys():
        return [Kind.PICTURE, Kind.TEXT]
    return [{"input_ids": Kind.TEXT, "pixel_values": Kind.PICTURE}.get(model.main_input_name, Kind.SOUND)]


def _samples_at(path: pathlib.Path, kinds: Collection[Kind]) -> Iterator[Sample]:
    if not os.path.exists(path):
        raise UnusableCheckpoint(f"There are no samples at '{path}'. Name a file or a folder, or give a list of texts.")
    inside = (file for file in sorted(path.rglob("*")) if "/." not in f"/{file.relative_to(path).as_posix()}")
    for file in filter(pathlib.Path.is_file, inside) if path.is_dir() else [path]:
        kind = next((kind for kind, suffixes in _SUFFIXES.items() if file.suffix.lower() in suffixes), None)
        if file.suffix.lower() in (".jsonl", ".ndjson"):
            yield from (_from_json(line, file, number) for number, line in _lines_of(file))
        elif kind is Kind.TEXT and kind in kinds:
            yield from (Sample(kind, line) for _, line in _lines_of(file))
        elif kind is not None and kind in kinds:
            yield Sample(kind, file=file)


def _lines_of(file: pathlib.Path) -> list[tuple[int, str]]:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise UnusableCheckpoint(f"'{file}' cannot be read ({error.strerror}). Give a readable file.") from error
    except UnicodeDecodeError as error:
        raise _not_utf8(file) from error
    if "\0" in text:
        raise _not_utf8(file)
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _not_utf8(file: pathlib.Path) -> UnusableCheckpoint:
    return UnusableCheckpoint(f"'{file}' is not text in UTF-8. Save it again with that encoding.")


def _from_json(line: str, file: pathlib.Path, number: int) -> Sample:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise UnusableCheckpoint(f"Line {number} of '{file}' is not JSON. Put one value on each line.") from error
    fields = value if isinstance(value, dict) else {Kind.TEXT.value: value}
    given = {kind: text for kind in Kind if isinstance(text := fields.get(kind.value), str) and text.strip()}
    if not given:
        raise UnusableCheckpoint(
            f'Line {number} of \'{file}\' has no sample. Give it a "text", or the path of an "image" or an "audio".'
        )
    *_, kind = given
    return Sample(kind, given.get(Kind.TEXT, ""), file if kind is Kind.TEXT else file.parent / given[kind])


def _refuse_if_unreadable(sample: Sample) -> None:
    try:
        if sample.kind is Kind.PICTURE:
            sample.picture()
        elif sample.kind is Kind.SOUND:
            sample.sound(16_000)
    except (OSError, RuntimeError, ValueError) as error:
        if isinstance(error, UnusableCheckpoint):
            raise
        raise UnusableCheckpoint(
            f"'{sample.file}' cannot be read as a {sample.kind.name.lower()}. Remove it, or save it again. "
            f"{summarize(error)}"
        ) from error
