"""A listener lets a progress bar follow a model's layers, in whichever stage runs the model."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

Listener = Callable[[str, int, int], None]  # The layer that runs, its number, and how many there are.
_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("torch_onnx_q.progress", default=None)


@contextlib.contextmanager
def followed_by(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def passing(layer: str, number: int, count: int) -> None:
    if (listener := _listener.get()) is not None:
        listener(layer, number, count)
