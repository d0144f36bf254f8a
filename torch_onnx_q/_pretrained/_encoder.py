"""Models that run once on text, images or sound, under the names that optimum and transformers.js expect."""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._exporter import Exporter
from torch_onnx_q._pretrained._part import BATCH, LENGTH, Inputs, Part, outputs_of, random_floats, random_tokens, takes
from torch_onnx_q._pretrained._task import Task

Axes = dict[str, dict[int, str]]
_SAMPLES_OF_SOUND = 8000


def usual_inputs(model: PreTrainedModel, encoder: nn.Module) -> tuple[Inputs, Axes]:
    """Two examples for `encoder`, which is the model or a part of it."""
    main, inputs, axes = model.main_input_name, Inputs(), Axes()
    config, like = model.config, torch.empty(0, dtype=model.dtype, device=model.device)
    if main == "input_ids":
        inputs = _text(model, encoder)
        axes = {name: {0: BATCH, 1: LENGTH} for name in inputs}
    if main == "pixel_values" or (hasattr(config, "vision_config") and takes(encoder, "pixel_values")):
        images = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        size = getattr(images, "image_size", 224)
        sizes = size if isinstance(size, Sequence) else (size, size)
        inputs["pixel_values"] = random_floats(like, 2, getattr(images, "num_channels", 3), *sizes)
        axes["pixel_values"] = {0: "image_batch_size" if axes else BATCH}
        if not hasattr(images, "image_size"):
            axes["pixel_values"] |= {2: "height", 3: "width"}
    elif main == "input_values" and hasattr(config, "conv_kernel"):
        inputs[main], axes[main] = random_floats(like, 2, _SAMPLES_OF_SOUND), {0: BATCH, 1: LENGTH}
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        inputs[main], axes[main] = (
            random_floats(like, 2, config.num_mel_bins, 2 * config.max_source_positions),
            {0: BATCH},
        )
    if not inputs:
        raise UnusableCheckpoint(
            f"The task of {type(model).__name__} is unknown: no example of its '{main}' can be made. "
            "Pass the model and example inputs to export()."
        )
    return inputs, axes


def _text(model: PreTrainedModel, encoder: nn.Module) -> Inputs:
    """The second example is padded. Some heads read the token that ends a text, or the last before the padding."""
    tokens = random_tokens(model, 2, 8)
    config, mask = model.config.get_text_config(), torch.ones_like(tokens)
    mask[1, 6:] = 0
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        tokens[0, 7] = tokens[1, 5] = end
    if isinstance(padding := getattr(config, "pad_token_id", None), int):
        tokens[1, 6:] = padding
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if takes(encoder, "token_type_ids") and getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (torch.arange(8).to(tokens) >= 4).long().repeat(2, 1)
    return inputs


class _ByPosition(nn.Module):
    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        settings = {"use_cache": False} if takes(self.model, "use_cache") else {}
        outputs = self.model(**dict(zip(self.names, inputs)), return_dict=True, **settings)
        return {name: value for name, value in outputs.items() if isinstance(value, Tensor)}


class Encoder(Task):
    files = ("onnx/model.onnx", "onnx/model.onnx.data")

    def write(self, folder: pathlib.Path, exporter: Exporter) -> None:
        inputs, axes = usual_inputs(self.model, self.model)
        module = _ByPosition(self.model, list(inputs))
        exporter.export(Part(module, inputs, axes, list(outputs_of(module, inputs)), [inputs]), folder / self.files[0])
