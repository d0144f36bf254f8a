"""This module finds the Python function behind a custom operator, and checks that it is safe to trace."""

from __future__ import annotations

import concurrent.futures
import gc
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from torch_onnx_q import _upstream
from torch_onnx_q._calls._interceptor import Interceptor
from torch_onnx_q._calls._operators import Function, Keywords
from torch_onnx_q._graph._fx_nodes import is_random
from torch_onnx_q._graph._source_lines import is_users
from torch_onnx_q._text._log import log_fallback

_EXPOSE_MEMORY = ("data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__")


def python_kernels(operator: _upstream.OpOverload, sample_call: Callable[[], Any]) -> list[Callable[..., Any]]:
    """Return the candidate functions: none for a C++ kernel, and several if closures share the kernel's code."""
    if (definition := _upstream.custom_operators.get(operator.name())) is not None:
        return [_upstream.body_of(definition)]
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
        log_fallback("a custom operator rejects the samples")
    finally:
        sys.setprofile(None)
    return next((code for code in seen if is_users(code.co_filename)), None)


class _NoAddresses(Interceptor):
    def intercept(self, name: str, func: Function, args: Sequence[object], kwargs: Keywords) -> object:
        if getattr(func, "__name__", "") in _EXPOSE_MEMORY:
            raise TypeError("it hands a tensor's memory to code outside PyTorch")
        return func(*args, **kwargs)


def check_traceable(body: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Raise unless all of its work shows in a trace of real tensors. C code would crash on the fake ones."""
    pytree = _upstream.pytree
    leaves, structure = pytree.tree_flatten((args, kwargs))

    def run(*tensors: Tensor) -> object:
        given = iter(tensors)
        filled = [next(given).clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(filled, structure)
        return body(*args, **kwargs)

    samples = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
    with _NoAddresses():
        run(*samples)
    graph = make_fx(run, _error_on_data_dependent_ops=False)(*samples)
    # A compiled extension fills an `empty` tensor unseen. On other values, stale memory cannot pass for its result.
    others = [sample * 0.75 if sample.dtype == torch.float32 else sample for sample in samples]
    if not any(map(is_random, graph.graph.nodes)):
        torch.testing.assert_close(graph(*others), run(*others), equal_nan=True)
