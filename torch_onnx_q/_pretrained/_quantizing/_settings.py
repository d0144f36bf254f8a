"""A recipe gives each quantized layer a `Setting`. A folder records its recipe, so that it can be verified later."""

from __future__ import annotations

import collections
import dataclasses
import json
import pathlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from torch_onnx_q._errors import UnusableCheckpoint, summarize

if TYPE_CHECKING:
    from torchao.core.config import AOBaseConfig

_FILE = "quantization_recipe.json"
_MOST_NAMES = 7


@dataclasses.dataclass(frozen=True)
class Setting:
    bits: int
    group: int | None = None  # Without one, each row has one scale.
    algorithm: str = "affine"  # By which torchao chooses the scales.
    activations: bool = False  # They are quantized to int8, each token by its own range.
    mapping: str = "SYMMETRIC"  # A member of torchao's `MappingType`. "ASYMMETRIC" has zero points.

    def config(self) -> AOBaseConfig:
        from torchao import quantization as ao

        granularity = ao.PerGroup(self.group) if self.group else ao.PerAxis(0)
        dtype = getattr(torch, f"int{self.bits}")
        kind = ao.Int8DynamicActivationIntxWeightConfig if self.activations else ao.IntxWeightOnlyConfig
        return kind(dtype, granularity, ao.MappingType[self.mapping], intx_choose_qparams_algorithm=self.algorithm)

    def __str__(self) -> str:
        """Return the config as Python, in the names of `torchao.quantization`."""
        granularity = f"PerGroup({self.group})" if self.group else "PerAxis(0)"
        algorithm = "" if self.algorithm == Setting.algorithm else f', intx_choose_qparams_algorithm="{self.algorithm}"'
        mapping = "" if self.mapping == Setting.mapping else f", MappingType.{self.mapping}"
        return f"{type(self.config()).__name__}(torch.int{self.bits}, {granularity}{mapping}{algorithm})"


Recipe = Mapping[str, Setting]  # By the layer's path.


def kind_of_layer(path: str) -> str:
    """Return the last name in a path, but for numbers and the wrapper of an adapter."""
    return re.sub(r"(\.(\d+|base_layer))+$", "", path).rpartition(".")[2]


def _by_setting(recipe: Recipe) -> dict[Setting, list[str]]:
    layers = collections.defaultdict(list)
    for path, setting in recipe.items():
        layers[setting].append(path)
    return dict(sorted(layers.items(), key=lambda item: -len(item[1])))


def describe(recipe: Recipe) -> list[str]:
    """Return a line for each setting, with the kinds of layer that get it."""
    lines = []
    for setting, paths in _by_setting(recipe).items():
        names = collections.Counter(kind_of_layer(path) for path in paths)
        counts = [f"{count} {name}" for name, count in names.most_common(_MOST_NAMES)]
        lines.append(f"torchao's {setting} for {', '.join(counts)}{' and others' * (len(names) > _MOST_NAMES)}.")
    return lines


def write_recipe(recipe: Recipe, folder: pathlib.Path) -> None:
    entries = [{**dataclasses.asdict(setting), "layers": paths} for setting, paths in _by_setting(recipe).items()]
    (folder / _FILE).write_text(json.dumps({"settings": entries}, indent=2), encoding="utf-8")


def read_recipe(folder: pathlib.Path) -> Recipe | None:
    if not (file := folder / _FILE).is_file():
        return None
    try:
        entries = json.loads(file.read_bytes())["settings"]
        return {path: Setting(**entry) for entry in entries for path in entry.pop("layers")}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UnusableCheckpoint(f"'{file}' cannot be read. Export the folder again. {summarize(error)}") from error
