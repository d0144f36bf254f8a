"""An element says what one code of a weight stands for: an integer, a small float, or an entry of a table."""

import dataclasses
import math
from typing import ClassVar

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Int:
    bits: int
    signed: bool
    levels: ClassVar[None] = None

    @property
    def name(self) -> str:
        return f"{'int' if self.signed else 'uint'}{self.bits}"


@dataclasses.dataclass(frozen=True, eq=False)
class Float:
    """A `Float` is a float format. One that PyTorch cannot compute with is held as unsigned codes for its `levels`."""

    name: str
    bits: int
    levels: Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class LookupTable:
    """A `LookupTable` makes code `n` stand for `levels[n]`."""

    name: str
    levels: Tensor

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()


Element = Int | Float | LookupTable


def _levels(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _small_float(exponent_bits: int, mantissa_bits: int) -> Float:
    """Return a format with a sign, and without infinities or NaN."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        (min(exponent, 1) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    bits = 1 + exponent_bits + mantissa_bits
    levels = _levels(*magnitudes, *(-value for value in magnitudes))
    return Float(f"float{bits}_e{exponent_bits}m{mantissa_bits}", bits, levels)


E2M1, E2M3, E3M2 = _small_float(2, 1), _small_float(2, 3), _small_float(3, 2)
E8M0 = Float("float8_e8m0", 8, _levels(*(2.0 ** (code - 127) for code in range(255)), math.nan))
# The tables of bitsandbytes, which ONNX Runtime has built in. NF4's levels are from the QLoRA paper.
_FP4_MAGNITUDES = [value / 12 for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
FOUR_BIT_TABLES = {
    "fp4": _levels(*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)),
    "nf4": _levels(
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
}
_NARROW: tuple[Element, ...] = (
    E2M1,
    E2M3,
    E3M2,
    E8M0,
    *(Int(bits, signed) for bits in range(1, 8) for signed in (False, True)),
)
_BY_NAME = {element.name: element for element in _NARROW}


def code_type(low: int, high: int) -> torch.dtype:
    """Return the narrowest type for codes in this range."""
    fitting = (torch.uint8, torch.int8, torch.int32)
    return next(dtype for dtype in fitting if torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max)


def element_of(dtype: torch.dtype) -> Int | Float:
    if dtype.is_floating_point:
        return Float(str(dtype).removeprefix("torch."), 8 * dtype.itemsize)
    return Int(8 * dtype.itemsize, dtype.is_signed)


def read_element(name: str, levels: Tensor | None, dtype: torch.dtype) -> Element:
    """Return the element that the arguments of `decode_weight` stand for."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    return element_of(dtype) if levels is None else LookupTable(name, levels)


def packed_form(element: Element) -> tuple[int, torch.dtype]:
    """Return the bits that a packed code takes, and its type once it is unpacked."""
    is_signed = isinstance(element, Int) and element.signed
    return 2 if element.bits <= 2 else 4, torch.int8 if is_signed else torch.uint8


def magnitudes_of(element: Float) -> Tensor:
    assert element.levels is not None
    return element.levels[: len(element.levels) // 2]


def codes_of(values: Tensor, element: Float) -> Tensor:
    """Return the codes of real values that are levels of the format."""
    magnitudes = magnitudes_of(element)
    codes = torch.bucketize(values.abs().float(), magnitudes, out_int32=True).to(torch.uint8)
    return codes + len(magnitudes) * (values < 0).to(torch.uint8)
