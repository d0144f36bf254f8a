"""A checkpoint may name a layer as an earlier transformers did, and with or without the model's head."""

from collections.abc import Callable

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming


def renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Return a function from a layer's path in a checkpoint to its path in this model."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    paths, prefix = {path for path, _ in model.named_modules() if path}, f"{model.base_model_prefix}."

    def known_length(path: str) -> int:
        while path and path not in paths:  # An expert's layers are not there yet.
            path = path.rpartition(".")[0]
        return len(path.removeprefix(prefix))

    def renamed(path: str) -> str:
        name = f"{path}.weight"
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        path = name.removesuffix(".weight")
        return max(path, prefix + path, path.removeprefix(prefix), key=known_length)

    return renamed
