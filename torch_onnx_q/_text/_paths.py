"""These functions build the paths of modules and tensors in a model."""

from collections.abc import Sequence

HUB = "hf://"  # Before the name of a model on the Hugging Face Hub.
GGUF = ".gguf"  # The suffix of llama.cpp's files.
GAIN = "folded_gain"  # The name of the weight that a batch norm has as a convolution.


def qualified(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def bias_name(weight_name: str) -> str:
    head, found, tail = weight_name.rpartition("weight")
    return f"{head}bias{tail}" if found else f"{weight_name}_bias"


def names_following(keys: Sequence[str | None], names: Sequence[str], defaults: Sequence[str]) -> Sequence[str]:
    """Return names in the order of some values, each of which has a key or none. A name that is a key goes to it."""
    claimed = {name for name in names if keys.count(name) == 1}
    if not claimed:
        return names
    others = (name for name in names if name not in claimed)
    ordered = [key if key in claimed else next(others, default) for key, default in zip(keys, defaults)]
    return [*map(str, ordered), *others]
