"""This module registers a Python function as an operator.

Saved ExportedPrograms name these operators and their arguments: add an operator, and never change a schema.
"""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch

_library = torch.library.Library("torch_onnx_q", "DEF")


Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def primitive(fake: Callable[..., object]) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Register the decorated function as an operator's eager kernel. Its annotations give the schema and the type."""

    def register(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        name = kernel.__name__
        _library.define(name + torch.library.infer_schema(kernel, mutates_args=()))
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"torch_onnx_q::{name}", fake, lib=_library)
        return getattr(torch.ops.torch_onnx_q, name).default

    return register


def empty(shape: Iterable[int | torch.SymInt], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(tuple(shape), dtype=dtype)
