"""A `Terminal` shows progress on a terminal, plain lines in a pipe, or nothing."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from torch_onnx_q._text import _progress
from torch_onnx_q._text._markdown import printable


class Terminal:
    def __init__(self, verbose: bool) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, quiet=not verbose)
        self._progress: Progress | None = None
        if verbose and self._console.is_terminal and not self._console.is_dumb_terminal:
            self._progress = Progress(
                *(TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()),
                TextColumn("{task.fields[layer]}", markup=False),
                console=self._console,
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._progress.add_task("", total=1.0, layer="")
            self._progress.start()

    @contextlib.contextmanager
    def following(self, step: str, done: float = 0.0) -> Iterator[None]:
        """Show a step. The bar stands at `done` until the step runs the model, and then follows the layers."""
        self._show(description=step, completed=done, layer="")

        def show_layer(layer: str, number: int, count: int) -> None:
            self._show(completed=number / (count + 1), layer=printable(f"layer {number} of {count}: {layer}"))

        with _progress.followed_by(show_layer):
            yield

    def _show(self, **fields: Any) -> None:
        if self._progress is not None:
            self._progress.update(self._task, **fields)

    def end(self, step: str, passed: bool, seconds: float) -> None:
        mark = ("ok    ", "green") if passed else ("FAILED", "bold red")
        self._console.print(Text.assemble("[torch_onnx_q] ", f"{step:<17}", mark, f" {seconds:5.1f} s"))

    def say(self, message: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "ascii"
        text = printable(message).encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(Text(f"[torch_onnx_q] {text}"))

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()
