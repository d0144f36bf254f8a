"""Registers a Python function as an operator.

Saved ExportedPrograms name these operators and their arguments: add to a schema, never change one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("torch_onnx_q", "DEF")


def primitive(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """The decorated function is the eager kernel, and its annotations are the schema."""

    def register(kernel: Callable[..., Any]) -> Any:
        name = kernel.__name__
        _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"torch_onnx_q::{name}", fake, lib=_library)
        return getattr(torch.ops.torch_onnx_q, name).default

    return register


def empty(shape: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype)
