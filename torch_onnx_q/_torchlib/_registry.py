"""The table of our translations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch_onnx_q._graph._onnx_graph import Builder

Translation = TypeVar("Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def translates(target: object) -> Callable[[Translation], Translation]:
    """The function gets a builder and then the operator's arguments, so other translations can call it too."""

    def register(function: Translation) -> Translation:
        def translate(*args: object, **kwargs: object) -> Any:
            return function(Builder.for_translation(), *args, **kwargs)

        translate.__name__ = function.__name__
        TRANSLATIONS[target] = translate
        return function

    return register
