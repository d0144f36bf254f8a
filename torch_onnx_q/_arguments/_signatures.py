"""This module matches arguments with a model's parameters, in Python or TorchScript."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torch_onnx_q import _upstream
from torch_onnx_q._text._log import log_fallback

Model = nn.Module | torch.export.ExportedProgram | Callable[..., object]  # The last is a TorchScript function.


def signature_of(model: object) -> inspect.Signature:
    function: Any = getattr(model, "forward", model)
    schema = getattr(function, "schema", None)
    if schema is None:
        return inspect.signature(function)
    is_method = isinstance(function, _upstream.classes("ScriptMethod"))
    parameters = [
        inspect.Parameter(
            argument.name.replace(".", "_"),
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation=str(argument.type),
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in (schema.arguments[1:] if is_method else schema.arguments)
    ]
    return inspect.Signature(parameters)


def split_keywords(model: object, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split off a last dict as keyword arguments, as PyTorch does. One that cannot be that is an ordinary argument."""
    if not args or not isinstance(args[-1], Mapping):
        return args, {}
    try:
        signature_of(model).bind(*args[:-1], **args[-1])
    except (TypeError, ValueError):
        log_fallback("a last dict is an ordinary argument")
        return args, {}
    return args[:-1], dict(args[-1])


def in_signature_order(model: object, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    order = [*signature_of(model).parameters, *kwargs]
    return {name: kwargs[name] for name in order if name in kwargs}


def signature_for(model: object, args: Sequence[object], keywords: Iterable[str]) -> inspect.Signature:
    """Return the signature of exactly this call, in its order, with the input names that torch.export would give."""
    names = []
    for name, value in signature_of(model).bind_partial(*args).arguments.items():
        is_rest = signature_of(model).parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}_{index}" for index in range(len(value))] if is_rest else [name]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in (*names, *keywords)])


def runnable(model: object) -> Any:
    """Return the model in a form that can be called, which an ExportedProgram is not."""
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def with_signature(function: Callable[..., object], signature: inspect.Signature) -> Callable[..., object]:
    def forward(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward
