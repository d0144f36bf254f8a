"""Timing against peers in one run, and agreement."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import no_telemetry  # noqa: F401

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

Runner = Callable[[], np.ndarray]


def sqnr(expected: np.ndarray, actual: np.ndarray) -> float:
    noise = np.square(expected.astype(np.float64) - actual).sum()
    return 200.0 if noise == 0 else float(10 * np.log10(np.square(expected.astype(np.float64)).sum() / noise))


def machine() -> str:
    cpu = torch.cpu.get_capabilities()
    has_vnni = any(present for feature, present in cpu.items() if "vnni" in feature)
    releases = f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    return f"{cpu['cpu_name']}, {'with' if has_vnni else 'without'} VNNI; {releases}"


def pytorch_runner(model: Any, args: tuple[Any, ...]) -> Runner:
    def run() -> np.ndarray:
        with torch.no_grad():
            return tree_leaves(model(*args))[0].numpy()

    return run


def onnxruntime_runner(path: str | os.PathLike[str], args: tuple[Any, ...], threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # An idle session must not slow the next.
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    feeds = {value.name: tensor.numpy() for value, tensor in zip(session.get_inputs(), tree_leaves(args), strict=True)}
    return lambda: session.run(None, feeds)[0]


def openvino_runner(path: str | os.PathLike[str], args: tuple[Any, ...], threads: int) -> Runner:
    compiled = compile_for_openvino(path, threads)
    request, feeds = compiled.create_infer_request(), [tensor.numpy() for tensor in tree_leaves(args)]
    return lambda: request.infer(feeds)[0]


def compile_for_openvino(path: str | os.PathLike[str], threads: int) -> Any:
    """In float32, because on some CPUs OpenVINO would choose bfloat16, and without quantization of its own."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    return openvino.Core().compile_model(str(path), "CPU", settings)


def interleaved_times(runners: Mapping[str, Runner], rounds: int, seconds: float = 0.06) -> dict[str, float]:
    """Median seconds per call. Each round times every runner, so that a slow spell hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            time.sleep(0.01)  # Lets the last runner's threads go idle.
            run()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                run()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: statistics.median(values) for name, values in times.items()}
