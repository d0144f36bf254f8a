"""A `Position` tracks where a running model is, and labels values alike for capture and verification."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_onnx_q._errors import ExportError

MAX_UNROLLED = 10_000
MODULE_CALL = "forward"  # The operator in the label of a module that quantizes in float operators.
ROUNDING = "rounding"  # And in that of any call that rounds.
NOTED_CALL = "torch_onnx_q.call"  # In a node's custom metadata: the label of its call, until recognition has run.


def too_long(module: str | None = None) -> ExportError:
    return ExportError(
        f"A loop would unroll more than {MAX_UNROLLED:,} times. Export one step or a shorter chunk, and loop outside. "
        "In TorchScript, a loop over a dynamic axis is not unrolled.",
        module=module,
    )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A `Checkpoint` is one input or output of a quantized operator's call. Files hold it as JSON: only add fields."""

    module: str
    operator: str
    call: int  # How many calls of this operator the module made before.
    role: str  # "in0", "out1", ...
    # Set where PyTorch has fake-quantized values and the file has their codes.
    grid: tuple[float, int, bool] | None = dataclasses.field(default=None, compare=False)  # Scale, zero point, signed.
    limits: tuple[int, int] | None = dataclasses.field(default=None, compare=False)  # Of those codes.
    # Set where the file has joined layers: the start and the end of this one's part of the last axis.
    columns: tuple[int, int] | None = dataclasses.field(default=None, compare=False)
    shift: int | None = dataclasses.field(default=None, compare=False)  # Set where the file's codes are moved by it.
    # Set where `exact=False` has changed a rounding: by how many steps that can move a code.
    leeway: int | None = dataclasses.field(default=None, compare=False)
    # Set where the input decides whether the call happens, or how many come before it.
    is_conditional: bool | None = dataclasses.field(default=None, compare=False)

    @property
    def side(self) -> str:
        """Return the role without its number."""
        return self.role.rstrip(string.digits)

    def label(self) -> str:
        return json.dumps({key: value for key, value in vars(self).items() if value is not None})

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Checkpoint:
        return cls(**{field.name: fields.get(field.name) for field in dataclasses.fields(cls)})  # type: ignore[arg-type]


class Place(NamedTuple):
    module: str | None = None
    operator: str = ""
    source: str = ""


class Position:
    def __init__(self) -> None:
        self._stack: list[tuple[str, str]] = [("", "")]
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._conditional_calls: set[tuple[str, str]] = set()
        self._is_in_control_flow = False
        self.latest_call = Checkpoint("", "", 0, "")
        self._failure: tuple[BaseException | None, Place] = None, Place()

    @property
    def module(self) -> str:
        return self._stack[-1][0]

    @property
    def source(self) -> str:
        """Return a stack trace, for code that is interpreted and so has no Python frames."""
        return self._stack[-1][1]

    @contextlib.contextmanager
    def at(self, module: str, source: str = "") -> Iterator[None]:
        self._stack.append((module, source))
        try:
            yield
        except Exception as error:
            self.note_failure(error)
            raise
        finally:
            self._stack.pop()

    @contextlib.contextmanager
    def in_control_flow(self) -> Iterator[None]:
        """Mark a block as a side of a branch or the body of a loop, which is traced whether or not it will run."""
        before, self._is_in_control_flow = self._is_in_control_flow, True
        try:
            yield
        finally:
            self._is_in_control_flow = before

    def note_failure(self, error: BaseException, operator: str = "") -> None:
        """Note where an error happened. The innermost place that it passes is the one that counts."""
        if self._failure[0] is not error:
            self._failure = error, Place(self.module, operator, self.source)

    def place_of(self, error: BaseException) -> Place:
        noted, place = self._failure
        return place if noted is error else Place()

    def forget_calls(self) -> None:
        self._calls.clear()
        self._conditional_calls.clear()

    def count_call(self, operator: str) -> None:
        key = self.module, operator
        if self._is_in_control_flow:
            self._conditional_calls.add(key)
        self.latest_call = Checkpoint(*key, self._calls[key], "", is_conditional=key in self._conditional_calls or None)
        self._calls[key] += 1

    def checkpoint(self, role: str, grid: tuple[float, int, bool] | None = None) -> Checkpoint:
        return dataclasses.replace(self.latest_call, role=role, grid=grid)
