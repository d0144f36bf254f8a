"""The debug log says what each pass did, and gives each error that a fallback took over from."""

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator

log = logging.getLogger("torch_onnx_q")


def log_fallback(what: str) -> None:
    """Log the error that is being handled. Call it in the `except` block."""
    log.debug("Fallback: %s", what, exc_info=True)


@contextlib.contextmanager
def tolerated(what: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Suppress errors of these kinds, with a line in the log."""
    try:
        yield
    except kinds:
        log_fallback(what)


def function_of(step: Callable[..., object]) -> Callable[..., object]:
    """Return a pass without the settings that a target gave it."""
    return step.func if isinstance(step, functools.partial) else step


def name_of_pass(step: Callable[..., object]) -> str:
    return getattr(function_of(step), "__name__", type(step).__name__)


@contextlib.contextmanager
def logged_pass(name: str, operators: Callable[[], Iterable[str]]) -> Iterator[None]:
    """Log the time that a block takes, and how it changes the count of each operator."""
    if not log.isEnabledFor(logging.DEBUG):
        yield
        return
    before, start = collections.Counter(operators()), time.perf_counter()
    yield
    milliseconds, after = 1000 * (time.perf_counter() - start), collections.Counter(operators())
    changed = sorted(operator for operator in before | after if before[operator] != after[operator])
    changes = ", ".join(f"{after[operator] - before[operator]:+} {operator}" for operator in changed)
    log.debug("%s: %s (%d nodes, %.1f ms)", name, changes or "the same operators", after.total(), milliseconds)
