"""This driver runs ONNX Runtime in the child process."""

import timeit

import numpy as np

_TIMED_CALLS, _TIMED_SECONDS = 7, 0.2
Arrays = dict[str, np.ndarray]


class Driver:
    def __init__(self, provider: str) -> None:
        import onnxruntime

        self._onnxruntime, self._provider, self.version = onnxruntime, provider, onnxruntime.__version__
        self._sessions: dict[int, onnxruntime.InferenceSession] = {}

    def open(
        self, model: str | bytes, level: str, entries: dict[str, str], order: str = "DEFAULT", **settings: object
    ) -> int:
        """Return the number of a new session. `entries` are config entries, and `settings` other session options."""
        options = self._onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(self._onnxruntime.GraphOptimizationLevel, level)
        options.execution_order = getattr(self._onnxruntime.ExecutionOrder, order)
        for key, text in entries.items():
            options.add_session_config_entry(key, text)
        for name, value in settings.items():
            setattr(options, name, value)
        number = max(self._sessions, default=0) + 1
        self._sessions[number] = self._onnxruntime.InferenceSession(model, options, [self._provider])
        return number

    def close(self, number: int) -> str:
        """Return the path of the session's profile, if it made one."""
        return str(self._sessions.pop(number).end_profiling())

    def run(self, number: int, feeds: Arrays) -> Arrays:
        session = self._sessions[number]
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))

    def time(self, number: int, feeds: Arrays) -> float:
        times: list[float] = []
        while len(times) < _TIMED_CALLS and sum(times) < _TIMED_SECONDS:
            times.append(timeit.timeit(lambda: self._sessions[number].run(None, feeds), number=1))
        return min(times)
