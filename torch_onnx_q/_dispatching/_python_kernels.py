"""Finds the Python function behind a custom operator."""

from __future__ import annotations

import concurrent.futures
import gc
import sys
import types
from collections.abc import Callable
from typing import Any

from torch_onnx_q import _upstream
from torch_onnx_q._source_lines import is_users


def python_kernels(operator: Any, sample_call: Callable[[], Any]) -> list[Callable[..., Any]]:
    """The candidates: none for a C++ kernel, and several if closures share the kernel's code."""
    if (definition := _upstream.custom_operators.get(operator.name())) is not None:
        return [definition._init_fn]
    # `Library.impl` hands its function to C++, which has no way to give it back. So watch the operator run,
    # in a thread of its own, where that disturbs no profiler.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        code = pool.submit(_first_code_run_by, sample_call).result()
    return [found for found in gc.get_referrers(code) if isinstance(found, types.FunctionType)] if code else []


def _first_code_run_by(call: Callable[[], Any]) -> types.CodeType | None:
    seen: list[types.CodeType] = []
    sys.setprofile(lambda frame, event, argument: seen.append(frame.f_code) if event == "call" else None)
    try:
        call()
    except Exception:  # The kernel may reject samples. It has shown itself all the same.
        pass
    finally:
        sys.setprofile(None)
    return next((code for code in seen if is_users(code.co_filename)), None)
