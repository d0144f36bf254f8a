"""Runtimes run in a child process: a crash must not end the user's program, nor telemetry start there."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pathlib
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_onnx_q._text._log import tolerated

_WORKER = pathlib.Path(__file__).with_name("_worker.py")
_TIME_LIMIT = "TORCH_ONNX_Q_TIME_LIMIT"  # In the environment: the seconds that one request may take.
_SECONDS, _SECONDS_PER_GB, _TIMES_PYTORCH = 120, 300, 100


class RuntimeFailure(Exception):
    """The runtime raised an error, or its process ended."""

    def __init__(self, cause: str, kind: str = "") -> None:
        super().__init__(f"{kind}: {cause}" if kind else cause)
        self.is_missing_package = kind == ModuleNotFoundError.__name__
        self.is_missing_device = kind == LookupError.__name__  # That says nothing about a file.


@dataclasses.dataclass(frozen=True)
class Session:
    runtime: Runtime
    number: int

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return every output, by name."""
        return self.runtime.ask("run", self.number, dict(feeds))

    def time(self, feeds: Mapping[str, np.ndarray]) -> float:
        """Return the seconds that the fastest of a few calls takes."""
        return float(self.runtime.ask("time", self.number, dict(feeds)))

    def close(self) -> str:
        """Close the session, and return the path of its profile, if it made one."""
        return str(self.runtime.ask("close", self.number))


class Runtime:
    """A `Runtime` is a context manager that owns the process. `logs` keeps what it prints, for `first_error`."""

    def __init__(self, logs: bool = False, seconds: float = _SECONDS) -> None:
        self._logs, self._resources, self._seconds = logs, contextlib.ExitStack(), seconds

    def allow_for(self, size: int, seconds_in_pytorch: float) -> None:
        """Give each request more time, for a file of so many bytes. A runtime that hangs is still stopped."""
        self._seconds += _SECONDS_PER_GB * size / 1e9 + _TIMES_PYTORCH * seconds_in_pytorch

    def __enter__(self) -> Runtime:
        self._log = self.new_folder() / "log" if self._logs else pathlib.Path(os.devnull)
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy only carries arrays there, and its threads spin at first.
        self._process = subprocess.Popen(
            [sys.executable, str(_WORKER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._resources.enter_context(self._log.open("wb")),
            env=environment,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        with self._resources, tolerated("the runtime's process has gone already", BrokenPipeError), self._process:
            pass  # Leaving the block closes the pipes, and waits.

    def new_folder(self) -> pathlib.Path:
        """Make a temporary folder, which is removed with the process."""
        return pathlib.Path(self._resources.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def first_error(self) -> str:
        """Return the first error in the log, in the format of ONNX Runtime and TensorRT, or an empty string."""
        found = re.search(r"\[E(?::[^]]*)?\] ([^\n\x1b]*)", self._log.read_text("utf-8", "replace"))
        return found[1] if found else ""

    def load(self, driver: pathlib.Path, *args: object) -> str:
        """Make the `Driver` that a file defines, before any other request. Return its runtime's version."""
        return str(self.ask(str(driver), *args))

    def ask(self, request: str, *args: object, **kwargs: object) -> Any:
        """Call a method of the driver."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        seconds = float(os.environ.get(_TIME_LIMIT) or self._seconds)
        deadline, timer = time.monotonic() + seconds, threading.Timer(seconds, self._process.kill)
        timer.start()
        try:
            pickle.dump((request, args, kwargs), requests, protocol=5)  # It makes no copy of an array.
            requests.flush()
            error, result = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            if time.monotonic() < deadline:
                raise RuntimeFailure(self._cause_of_exit()) from None
            raise RuntimeFailure(f"It took over {seconds:.0f} seconds. {_TIME_LIMIT} sets that limit.") from None
        finally:
            timer.cancel()
            timer.join()
        if error:
            raise RuntimeFailure(*error)
        return result

    def _cause_of_exit(self) -> str:
        self._process.kill()
        status = self._process.wait()
        if status >= 0:
            return f"Its process exited with status {status}."
        cause = signal.strsignal(-status)
        return f"Its process crashed ({cause})." + (" Memory may have run out." if cause == "Killed" else "")
