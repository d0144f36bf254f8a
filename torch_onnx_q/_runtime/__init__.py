"""ONNX Runtime, in a child process: its crash must not end the user's program, nor its telemetry start there."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from torch_onnx_q._text._log import tolerated

_WORKER = pathlib.Path(__file__).with_name("_worker.py")


class RuntimeFailure(Exception):
    """ONNX Runtime raised an error, or its process ended."""


@dataclasses.dataclass(frozen=True)
class Session:
    runtime: Runtime
    number: int

    def run(self, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by name."""
        return self.runtime.ask("run", self.number, dict(feeds))

    def close(self) -> None:
        self.runtime.ask("close", self.number)


class Runtime:
    """A context manager that owns the process."""

    def __enter__(self) -> Runtime:
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, str(_WORKER)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.kill()
        with (
            tolerated("the runtime's process has gone already", BrokenPipeError),
            self._process,
        ):  # Closes the pipes, and waits.
            pass

    def open(self, model: pathlib.Path | bytes, *, may_saturate: bool = True) -> Session:
        """A session with default optimizations. Without `may_saturate`, it computes as a CPU with VNNI does."""
        return Session(self, self.ask("open", model if isinstance(model, bytes) else str(model), may_saturate))

    def save_optimized(self, model: pathlib.Path, destination: pathlib.Path) -> None:
        self.ask("save_optimized", str(model), str(destination))

    def ask(self, request: str, *arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            pickle.dump((request, arguments), requests)
            requests.flush()
            error, result = pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise RuntimeFailure(self._cause_of_exit()) from None
        if error:
            raise RuntimeFailure(error)
        return result

    def _cause_of_exit(self) -> str:
        self._process.kill()
        status = self._process.wait()
        if status >= 0:
            return f"Its process exited with status {status}."
        cause = signal.strsignal(-status)
        return f"Its process crashed ({cause})." + (" Memory may have run out." if cause == "Killed" else "")
