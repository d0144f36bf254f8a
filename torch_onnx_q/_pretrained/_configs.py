"""These functions read and write the configs of transformers."""

import copy
import pathlib

from transformers import PreTrainedConfig, PreTrainedModel


def length_of_long_rope(config: PreTrainedConfig) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def write_configs(model: PreTrainedModel, folder: pathlib.Path) -> None:
    config = copy.copy(model.config)
    vars(config).pop("quantization_config", None)  # It would make loaders look for the library.
    config.architectures = [type(model).__name__]
    setattr(config, "transformers.js_config", {"dtype": "fp32"})  # That makes it read the files without a suffix.
    config.to_json_file(folder / "config.json")
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
