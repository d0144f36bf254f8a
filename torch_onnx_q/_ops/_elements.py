"""What one code of a weight stands for: an integer, a small float, or an entry of a table."""

from __future__ import annotations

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
    """A format that PyTorch cannot compute with is held as unsigned codes, and has the `levels` that they stand for."""

    name: str
    bits: int
    levels: Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class LookupTable:
    """Code `n` stands for `levels[n]`."""

    name: str
    levels: Tensor

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()


Element = Int | Float | LookupTable


def _levels(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = Float("float4_e2m1", 4, _levels(*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES)))
E8M0 = Float("float8_e8m0", 8, _levels(*(2.0 ** (code - 127) for code in range(255)), math.nan))
_NARROW: tuple[Element, ...] = (E2M1, E8M0, *(Int(bits, signed) for bits in range(1, 8) for signed in (False, True)))
_BY_NAME = {element.name: element for element in _NARROW}


def element_of(dtype: torch.dtype) -> Int | Float:
    if dtype.is_floating_point:
        return Float(str(dtype).removeprefix("torch."), 8 * dtype.itemsize)
    return Int(8 * dtype.itemsize, dtype.is_signed)


def read_element(name: str, levels: Tensor | None, dtype: torch.dtype) -> Element:
    """The element that the arguments of `decode_weight` stand for."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    return element_of(dtype) if levels is None else LookupTable(name, levels)


def packed_form(element: Element) -> tuple[int, torch.dtype]:
    """The bits that a packed code takes, and its type once it is unpacked."""
    is_signed = isinstance(element, Int) and element.signed
    return 2 if element.bits <= 2 else 4, torch.int8 if is_signed else torch.uint8
