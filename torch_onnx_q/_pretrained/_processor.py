"""A `Processor` says what the user's tokenizer or preprocessor hands the model, as far as that is known."""

import dataclasses
from collections.abc import Collection, Mapping

from torch import nn
from transformers import ProcessorMixin


@dataclasses.dataclass(frozen=True)
class Processor:
    input_names: Collection[str] = ()
    settings: Mapping[str, object] = dataclasses.field(default_factory=dict)
    own: ProcessorMixin | None = None  # Of a model that takes pictures with its text.
    stages: nn.Module | None = None  # Those of sentence-transformers, which come after the model.

    @property
    def image_size(self) -> tuple[int, int] | None:
        """Return the one size that it makes, if there is one."""
        size = self.settings.get("crop_size" if self.settings.get("do_center_crop") else "size")
        if isinstance(size, Mapping):
            return (size["height"], size["width"]) if size.get("height") and size.get("width") else None
        return (size, size) if isinstance(size, int) else None
