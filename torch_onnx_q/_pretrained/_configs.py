"""These functions read and write the configs of transformers."""

import copy
import json
import pathlib

from transformers import PreTrainedConfig, PreTrainedModel


def length_of_long_rope(config: PreTrainedConfig) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def write_configs(model: PreTrainedModel, folder: pathlib.Path) -> None:
    config = copy.copy(model.config)
    vars(config).pop("quantization_config", None)  # It would make loaders look for the library.
    vars(config).pop("transformers.js_config", None)  # It describes other files.
    config.architectures = [type(model).__name__]
    config.to_json_file(folder / "config.json")
    for_transformers_js(folder, dtype="fp32")  # That makes it read the files without a suffix.
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")


def for_transformers_js(folder: pathlib.Path, **settings: object) -> None:
    """Add to that library's own section of the config."""
    fields = json.loads((path := folder / "config.json").read_bytes())
    fields["transformers.js_config"] = {**fields.get("transformers.js_config", {}), **settings}
    path.write_text(json.dumps(fields, indent=2), encoding="utf-8")
