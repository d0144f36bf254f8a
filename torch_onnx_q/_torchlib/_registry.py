"""This module holds the table of our translations."""

from collections.abc import Callable
from typing import TypeVar

from torch_onnx_q._graph._onnx_graph import Builder

Translation = TypeVar("Translation", bound=Callable[..., object])


class TranslationTable(dict[object, Callable[..., object]]):
    def translates(self, target: object) -> Callable[[Translation], Translation]:
        """Register a function that takes a builder and then the operator's arguments. Others can still call it."""

        def register(function: Translation) -> Translation:
            def translate(*args: object, **kwargs: object) -> object:
                return function(Builder.for_translation(), *args, **kwargs)

            translate.__name__ = function.__name__
            self[target] = translate
            return function

        return register


TRANSLATIONS = TranslationTable()
translates = TRANSLATIONS.translates
