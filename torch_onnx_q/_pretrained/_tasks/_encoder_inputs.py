"""These functions make the inputs of a model that runs once, from its signature and its processor's settings."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from torch_onnx_q._arguments._graph_spec import (
    BATCH,
    LENGTH,
    Feeds,
    Input,
)
from torch_onnx_q._calls._log import CallLog, Logging
from torch_onnx_q._calls._position import Position
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._graph._fx_nodes import tensors_in
from torch_onnx_q._pretrained._processor import Processor
from torch_onnx_q._pretrained._tasks._examples import random_floats, random_tokens, takes
from torch_onnx_q._tensor_tools._measures import sqnr, to_array
from torch_onnx_q._text._log import tolerated

Axes = dict[str, dict[int, str]]
Run = Callable[[Feeds], object]  # It raises UnusableCheckpoint on inputs that the model does not take.
_SAMPLES_OF_SOUND, _USUAL_SIDE = 8000, 224
_SAME = 100  # dB


@dataclasses.dataclass(frozen=True)
class _Optional:
    """An `_Optional` is an input that a model runs without, and that a processor makes."""

    beside: str  # The input whose axes it has.
    make: Callable[[Tensor], Tensor]
    neutral: int  # With this value everywhere, it should change nothing.
    axes: Sequence[int] = (0, 1)


def _padded(shape: Sequence[int]) -> Tensor:
    mask = torch.ones(*shape, dtype=torch.int64)
    mask[1, ..., shape[-1] * 3 // 4 :] = 0
    return mask


def _boxes(tokens: Tensor) -> Tensor:
    corners = torch.randint(400, (*tokens.shape, 2), generator=torch.Generator().manual_seed(0))
    return torch.cat([corners, corners + 50], -1)


_OPTIONAL = [
    ("token_type_ids", _Optional("input_ids", lambda x: (torch.arange(x.shape[1]) >= 4).long().repeat(2, 1), 0)),
    ("bbox", _Optional("input_ids", _boxes, 0)),
    ("attention_mask", _Optional("input_values", lambda x: _padded(x.shape), 1)),
    ("pixel_mask", _Optional("pixel_values", lambda x: _padded([2, *x.shape[2:]]), 1, (0, 2, 3))),
]


def usual_inputs(model: PreTrainedModel, encoder: nn.Module, run: Run, processor: Processor) -> dict[str, Input]:
    """Return the inputs of `encoder`, which is the model or a part of it, each with a batch of two."""
    inputs, axes = _main_inputs(model, encoder)
    if "pixel_values" in inputs and 2 not in axes["pixel_values"]:
        _make_image_size_dynamic(inputs, axes, run, processor)
    for name, optional in _OPTIONAL:
        if optional.beside in inputs and name not in inputs and takes(encoder, name):
            example = optional.make(inputs[optional.beside]).to(model.device)
            if _is_needed(name, example, optional.neutral, inputs, run, processor):
                dynamic = axes[optional.beside]
                inputs[name] = example
                axes[name] = {own: dynamic[axis] for own, axis in enumerate(optional.axes) if axis in dynamic}
    parameters = inspect.signature(type(encoder).forward).parameters
    for name in processor.input_names:
        if name in parameters and name not in inputs and name not in dict(_OPTIONAL):
            raise UnusableCheckpoint(
                f"The processor gives {type(model).__name__} the input '{name}', of which no example can be made. "
                "Pass the model and example inputs to export()."
            )
    return {name: Input(example, axes[name]) for name, example in inputs.items()}


def _is_needed(name: str, example: Tensor, neutral: int, inputs: Feeds, run: Run, processor: Processor) -> bool:
    """Tell whether an input changes the result, and the processor makes it or a neutral value can stand in for it."""
    if name == "attention_mask" and processor.settings.get("return_attention_mask") is False:
        return False
    if (given := _outputs(run, inputs | {name: example})) is None:
        return False
    if (without := _outputs(run, inputs)) is None or name in processor.input_names:
        return without is None or not _agree(given, without)
    return not _agree(given, without) and _agree(_outputs(run, inputs | {name: example * 0 + neutral}), without)


def _outputs(run: Run, inputs: Feeds) -> list[Tensor] | None:
    with tolerated(f"the model does not take the inputs {list(inputs)}", UnusableCheckpoint):
        return tensors_in(run(inputs))
    return None


def _agree(a: Sequence[Tensor] | None, b: Sequence[Tensor]) -> bool:
    if a is None or [each.shape for each in a] != [each.shape for each in b]:
        return False
    return all(sqnr(to_array(x), to_array(y)) > _SAME for x, y in zip(a, b))


def _make_image_size_dynamic(inputs: Feeds, axes: Axes, run: Run, processor: Processor) -> None:
    """Make height and width dynamic, unless the model pads. The config's size may only be the one of training."""
    image, made = inputs["pixel_values"], processor.image_size
    height, width = image.shape[2:]
    if made == (height, width):
        return
    height, width = made or (min(height // 2, _USUAL_SIDE), min(width, _USUAL_SIDE))
    other, odd = (random_floats(image, *image.shape[:2], height + extra, width + extra) for extra in (0, 3))
    if (operators := _operators(run, inputs | {"pixel_values": other})) is None:
        return
    if operators == _operators(run, inputs | {"pixel_values": odd}):
        axes["pixel_values"] |= {2: "height", 3: "width"}  # From its own size, a trace can reach the others too.
    elif made:
        inputs["pixel_values"] = other


def _operators(run: Run, inputs: Feeds) -> list[str] | None:
    with Logging(log := CallLog(Position())):
        outputs = _outputs(run, inputs)
    return None if outputs is None else [call.operator for call in log.calls]


def _main_inputs(model: PreTrainedModel, encoder: nn.Module) -> tuple[Feeds, Axes]:
    main, inputs, axes = model.main_input_name, Feeds(), Axes()
    config, like = model.config, torch.empty(0, dtype=model.dtype, device=model.device)
    if main == "input_ids":
        inputs = _text(model)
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
    elif main == "flattened_patches":  # Each starts with its row and its column.
        patches = random_floats(like, 2, 8, getattr(config, "vision_config", config).patch_embed_hidden_size)
        places = torch.arange(16).view(8, 2).expand(2, -1, -1).to(like)
        inputs = {main: torch.cat([places, patches], 2), "attention_mask": _padded([2, 8]).to(like)}
        axes = {name: {0: BATCH, 1: LENGTH} for name in inputs}
    if not inputs:
        raise UnusableCheckpoint(
            f"The task of {type(model).__name__} is unknown: no example of its '{main}' can be made. "
            "Pass the model and example inputs to export()."
        )
    return inputs, axes


def _text(model: PreTrainedModel) -> Feeds:
    """Return two texts, the second padded. Some heads read the end token, or the last before the padding."""
    tokens = random_tokens(model, 2, 8)
    config, mask = model.config.get_text_config(), torch.ones_like(tokens)
    mask[1, 6:] = 0
    if isinstance(end := getattr(config, "eos_token_id", None), int) and end < config.vocab_size:
        tokens[0, 7] = tokens[1, 5] = end
    if isinstance(padding := getattr(config, "pad_token_id", None), int):
        tokens[1, 6:] = padding
    return {"input_ids": tokens, "attention_mask": mask}
