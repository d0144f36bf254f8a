"""This module builds a model from a checkpoint's tensors. transformers gives the architecture and loads the floats."""

from collections.abc import Callable, Iterable
from typing import TypedDict, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, WeightTransform

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints import _experts
from torch_onnx_q._pretrained._checkpoints._contents import Contents, LayerMaker
from torch_onnx_q._process._patches import filtering_conversions

# A tensor of another shape is refused afterwards, by its name.
LOADING = {"device_map": "cpu", "output_loading_info": True, "ignore_mismatched_sizes": True}


class LoadingInfo(TypedDict):
    missing_keys: set[str]
    unexpected_keys: set[str]
    mismatched_keys: set[tuple[str, torch.Size, torch.Size]]  # With the stored shape, and the model's.


def assemble(
    kind: type[PreTrainedModel], config: PreTrainedConfig, contents: Contents, place: str, **more: object
) -> tuple[PreTrainedModel, LoadingInfo]:
    """Return the model, and the tensors that are missing or unexpected. No quantized weight is ever expanded."""
    makers: dict[str, LayerMaker] = {}
    unstacked: list[nn.Module] = []

    def prepare(model: PreTrainedModel, config: PreTrainedConfig) -> None:
        kind.__init__(model, config)
        model.__class__ = kind
        renamed = _renamer(model)
        names = [*contents.tensors, *(f"{path}.weight" for path in contents.layers)]
        unstacked.extend(_experts.unstack(model, map(renamed, names)))
        modules = dict(model.named_modules())
        for stored, make in contents.layers.items():
            if (path := _path_in(modules, model, renamed(f"{stored}.weight").removesuffix(".weight"))) is not None:
                makers[path] = make
            else:  # transformers reports it, unless the architecture is known to leave it out.
                contents.tensors[f"{stored}.weight"] = torch.empty(0)
        _follow_ties(model, makers)
        for path in makers:
            _hide_tensors(modules[path])

    def is_kept(model: nn.Module, conversion: WeightTransform) -> bool:
        return not (_experts.stacks(conversion) and unstacked and unstacked[0] in model.modules())

    # from_pretrained() has no hook between making a model and loading it, other than the class itself.
    members = {"__init__": prepare, "__module__": kind.__module__}
    prepared = cast(type[PreTrainedModel], type(kind.__name__, (kind,), members))
    with filtering_conversions(modeling_utils, is_kept):
        model, found = prepared.from_pretrained(None, config=config, state_dict=contents.tensors, **LOADING, **more)
    model.name_or_path = model.config.name_or_path = place
    for experts in unstacked:
        _experts.drop_stacks(experts)
    for path, make in makers.items():
        model.set_submodule(path, make(model.get_submodule(path)))
    return model, found


def _renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Return a function from a tensor's name in a checkpoint to its name in today's architecture."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]

    def renamed(name: str) -> str:
        for renaming in renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    return renamed


def _path_in(paths: Iterable[str], model: PreTrainedModel, path: str) -> str | None:
    """Find a layer's path, which a checkpoint of the model with or without its head spells otherwise."""
    prefix = f"{model.base_model_prefix}."
    return next((each for each in (path, prefix + path, path.removeprefix(prefix)) if each in paths), None)


def _follow_ties(model: PreTrainedModel, makers: dict[str, LayerMaker]) -> None:
    """Give a quantized weight to each layer that is tied to it. transformers ties only floats."""
    for target, source in list(model.all_tied_weights_keys.items()):
        target_path, source_path = (name.rpartition(".")[0] for name in (target, source))
        if source_path in makers:
            makers.setdefault(target_path, makers[source_path])
        if target_path in makers:
            del model.all_tied_weights_keys[target]


def _hide_tensors(layer: nn.Module) -> None:
    """Make a layer's parameters plain attributes, which transformers neither loads nor allocates."""
    if next(layer.children(), None) is not None:
        raise UnusableCheckpoint(f"A {type(layer).__name__} is quantized as a whole. Choose another format.")
    parameters = _upstream.own_parameters(layer)
    vars(layer).update(parameters)
    parameters.clear()
