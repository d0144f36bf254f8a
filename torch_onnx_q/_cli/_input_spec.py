"""This module parses `--input NAME:DIMS[:DTYPE]`."""

import dataclasses
import math
import re

from torch_onnx_q._cli._failure import Failure

_SPELLINGS = {
    "float32": "float fp32 f32 single",
    "float64": "double fp64 f64",
    "float16": "half fp16 f16",
    "bfloat16": "bf16",
    "int64": "long i64",
    "int32": "int i32",
    "int16": "short i16",
    "int8": "i8",
    "uint8": "byte u8",
    "bool": "boolean",
}
_DTYPES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())}
_MOST_ELEMENTS = 2**31
_AXIS = r"(?:([^\W\d]\w*)\s*=\s*)?(\d+)"
_SEPARATOR = r"(?:\s*[,xX\N{MULTIPLICATION SIGN}*]\s*|\s+)"


@dataclasses.dataclass(frozen=True)
class InputSpec:
    name: str | None
    shape: tuple[int, ...]
    axis_names: dict[int, str]
    dtype: str | None
    number: float | None = None  # Of `gain=0.5`. `rate=16000` is read as a named axis, until the model says otherwise.


def _dtype(text: str) -> str | None:
    return _DTYPES.get(text.lower().removeprefix("torch.").removeprefix("np."))


def _axes(text: str) -> list[tuple[str | None, int]] | None:
    inner = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    rest = inner.strip().removesuffix(",").strip()
    axes: list[tuple[str | None, int]] = []
    while rest:
        # After a space, an x may also begin an axis name, so try without taking it for a separator first.
        match = re.match(rf"\s+{_AXIS}(?![xX]?=)", rest) if axes and not re.match(r"\s+[xX]\s*\d", rest) else None
        match = match or re.match((_SEPARATOR if axes else "") + _AXIS, rest)
        if match is None:
            return None
        axes.append((match[1], int(match[2])))
        rest = rest[match.end() :]
    return axes if text else None


def _number(text: str) -> float:
    return text == "true" if text.isalpha() else int(text) if text.lstrip("-").isdigit() else float(text)


def parse_input(text: str) -> InputSpec:
    parts = [part.strip() for part in text.split(":")]
    example = (
        "Write it like x:batch=2,3,224,224 or ids:1x128:long, where batch=2 is a dynamic axis with example size 2."
    )
    if len(parts) == 1 and (
        number := re.fullmatch(r"(\w+)\s*=\s*(true|false|-\d+|-?\d*\.\d+|-?\d*\.?\d+e[-+]?\d+)", parts[0], re.I)
    ):
        return InputSpec(number[1], (), {}, None, _number(number[2].lower()))
    dtype = _dtype(parts[-1]) if len(parts) > 1 else None
    if dtype is None and len(parts) > 1 and _axes(parts[-1]) is None and _axes(parts[-2]) is not None:
        raise Failure(f"--input '{text}': '{parts[-1]}' is not a type. The types are {', '.join(_SPELLINGS)}.")
    *name, dims = parts[:-1] if dtype else parts
    axes = _axes(dims)
    if axes is None:
        raise Failure(f"--input '{text}': '{dims}' is not a shape. {example}")
    if name and _dtype(name[-1]) and (len(name) > 1 or name[-1][-1].isdigit()):
        raise Failure(f"--input '{text}': the type comes last. Write {':'.join([*name[:-1], dims, name[-1]])}.")
    if math.prod(max(size, 1) for _, size in axes) > _MOST_ELEMENTS:
        raise Failure(f"--input '{text}': this shape is too large for an example. Give a small size to a named axis.")
    names = {axis: label for axis, (label, _) in enumerate(axes) if label}
    return InputSpec(":".join(name) or None, tuple(size for _, size in axes), names, dtype)
