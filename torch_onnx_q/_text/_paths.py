"""Paths of modules and tensors in a model."""

from __future__ import annotations

HUB = "hf://"  # Before the name of a model on the Hugging Face Hub.
GAIN = "folded_gain"  # The name of the weight that a batch norm has as a convolution.


def qualified(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def bias_name(weight_name: str) -> str:
    head, found, tail = weight_name.rpartition("weight")
    return f"{head}bias{tail}" if found else f"{weight_name}_bias"
