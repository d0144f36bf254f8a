"""The child process. It runs as a script, so that it loads neither torch nor this package."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
import timeit
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

_TIMED_CALLS, _TIMED_SECONDS = 7, 0.2


class Worker:
    def __init__(self) -> None:
        import onnxruntime

        self._onnxruntime = onnxruntime
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}

    def open(self, model: str | bytes, may_saturate: bool, optimizes: bool) -> int:
        options = self._onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch runs between our calls.
        if not may_saturate:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if not optimizes:
            options.graph_optimization_level = self._onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        number = max(self._sessions, default=0) + 1
        self._sessions[number] = self._onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        return number

    def version(self) -> str:
        return str(self._onnxruntime.__version__)

    def load_driver(self, module: str) -> str:
        """Of another runtime: a file beside this one. It gives that runtime's version."""
        self._driver = importlib.import_module(module).Driver()
        return str(self._driver.version)

    def drive(self, model: str, calls: list[dict[str, np.ndarray]]) -> tuple[object, object]:
        """The outputs of each call, and the number of layers on integer kernels. A driver may lack either."""
        return self._driver.run(model, calls)

    def close(self, number: int) -> None:
        del self._sessions[number]

    def save_optimized(self, model: str, destination: str) -> None:
        options = self._onnxruntime.SessionOptions()
        # The last level adds no integer kernel, and renames values.
        options.graph_optimization_level = self._onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = destination
        options.add_session_config_entry("session.disable_prepacking", "1")  # It is never run.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
        self._onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def time(self, number: int, feeds: dict[str, np.ndarray]) -> float:
        times: list[float] = []
        while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
            times.append(timeit.timeit(lambda: self._sessions[number].run(None, feeds), number=1))
        return min(times)

    def profile(self, model: str, feeds: dict[str, np.ndarray], prefix: str, calls: int) -> str:
        options = self._onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, prefix
        session = self._onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        for _ in range(calls):
            session.run(None, feeds)
        return str(session.end_profiling())

    def run(self, number: int, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        session = self._sessions[number]
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the runtime prints must not be taken for a reply.
    worker = Worker()
    reply: tuple[tuple[str, str] | None, object]
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, getattr(worker, request)(*arguments)
        except Exception as error:
            reply = (str(error), type(error).__name__), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
