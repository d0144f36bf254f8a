"""This module builds a model from a checkpoint's tensors. transformers gives the architecture and loads the floats."""

from typing import TypedDict, cast

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightTransform

from torch_onnx_q import _upstream
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints import _experts
from torch_onnx_q._pretrained._checkpoints._contents import Contents, LayerMaker
from torch_onnx_q._pretrained._checkpoints._experts import _layers, _routers
from torch_onnx_q._pretrained._checkpoints._names import renamer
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
    routers: list[nn.Module] = []

    def prepare(model: PreTrainedModel, config: PreTrainedConfig) -> None:
        kind.__init__(model, config)
        model.__class__ = kind
        renamed = renamer(model)
        paths = [renamed(path) for path in (*_experts.by_layer(contents.tensors), *contents.layers)]
        unstacked.extend(_layers.unstack(model, paths))
        routers.extend(_routers.add_layer(model, path) for path in dict.fromkeys(paths) if _routers.is_own_layer(path))
        modules = dict(model.named_modules())
        stacked = {path for path, module in modules.items() if "down_proj" in _upstream.own_parameters(module)}
        for stored, make in contents.layers.items():
            if (path := renamed(stored)) in modules:
                makers[path] = make
            elif (match := _layers.SINGLE.fullmatch(path)) and match["experts"] in stacked:
                raise _layers.unknown_experts(path, modules[match["experts"]])
            else:  # transformers reports it, unless the architecture is known to leave it out.
                contents.tensors[f"{stored}.weight"] = torch.empty(0)
        _follow_ties(model, makers)
        for path in makers:
            _hide_tensors(modules[path])

    def is_kept(model: nn.Module, conversion: WeightTransform) -> bool:
        return not (_layers.stacks(conversion) and unstacked and unstacked[0] in model.modules())

    # from_pretrained() has no hook between making a model and loading it, other than the class itself.
    members = {"__init__": prepare, "__module__": kind.__module__}
    prepared = cast(type[PreTrainedModel], type(kind.__name__, (kind,), members))
    with filtering_conversions(modeling_utils, is_kept):
        model, found = prepared.from_pretrained(None, config=config, state_dict=contents.tensors, **LOADING, **more)
    model.name_or_path = model.config.name_or_path = place
    for experts in unstacked:
        _layers.drop_stacks(experts)
    for router in routers:
        _routers.use_layer(router)
    for path, make in makers.items():
        model.set_submodule(path, make(model.get_submodule(path)))
    return model, found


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
