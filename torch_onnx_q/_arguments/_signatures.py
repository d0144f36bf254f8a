"""Matches arguments with a model's parameters, in Python or TorchScript."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def signature_of(model: Any) -> inspect.Signature:
    function = getattr(model, "forward", model)
    schema = getattr(function, "schema", None)
    if schema is None:
        return inspect.signature(function)
    parameters = [
        inspect.Parameter(
            argument.name.replace(".", "_"),
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in schema.arguments[isinstance(function, torch.ScriptMethod) :]
    ]
    return inspect.Signature(parameters)


def split_keywords(model: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """PyTorch reads a last dict as keyword arguments. One that cannot be that is an ordinary argument."""
    if not args or not isinstance(args[-1], Mapping):
        return args, {}
    try:
        signature_of(model).bind(*args[:-1], **args[-1])
    except (TypeError, ValueError):
        return args, {}
    return args[:-1], dict(args[-1])


def in_signature_order(model: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    order = [*signature_of(model).parameters, *kwargs]
    return {name: kwargs[name] for name in order if name in kwargs}


def runnable(model: Any) -> Any:
    """An ExportedProgram cannot be called."""
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model
