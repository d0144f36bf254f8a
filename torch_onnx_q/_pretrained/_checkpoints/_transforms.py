"""These functions add the transforms that a checkpoint needs at run time, which transformers leaves out."""

import importlib
from collections.abc import Mapping
from typing import Any

import transformers
from torch import Tensor, nn

from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._pretrained._checkpoints._contents import refuse_other_shape


def _rotation(settings: Mapping[str, Any]) -> str | None:
    return settings.get("rotation") or (settings.get("meta") or {}).get("rotation")


def for_loading(settings: Mapping[str, Any]) -> dict[str, object]:
    """Return what `from_pretrained` needs for the transforms. Of gptqmodel's kernels for CPUs, only one rotates."""
    if not _rotation(settings):
        return {}
    return {"quantization_config": transformers.GPTQConfig(settings["bits"], backend="gptq_torch")}


def apply(model: nn.Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> set[str]:
    """Add the transforms that the quantization settings name. Return the names of the tensors that they have read."""
    if rotation := _rotation(settings):
        importlib.import_module("gptqmodel.models.loader")._setup_rotation_online_had(model, rotation)
    if settings.get("transform_config"):
        return _add_online_transforms(model, settings["transform_config"], tensors)
    return set()


def _add_online_transforms(model: nn.Module, fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> set[str]:
    """Add those of compressed-tensors. The others are folded into the weights."""
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    config = TransformConfig.model_validate(fields)
    for scheme in config.config_groups.values():
        scheme.apply = [use for use in scheme.apply if use.is_online()]
    config.config_groups = {name: scheme for name, scheme in config.config_groups.items() if scheme.apply}
    before = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    apply_transform_config(model, config)
    names: dict[nn.Parameter, list[str]] = {}  # Layers share a matrix, and a checkpoint may have it once.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in before:
            names.setdefault(parameter, []).append(name)
    for parameter, own in names.items():
        stored = [name for name in own if name in tensors]
        scheme = model.get_submodule(own[0].rpartition(".")[0]).scheme
        if not stored and (scheme.type != "hadamard" or own[0].endswith(".perm")):
            raise UnusableCheckpoint(f"The checkpoint lacks '{own[0]}', a random transform. Save it again.")
        for name in stored:
            refuse_other_shape(name, tensors[name].shape, parameter.shape)
            if not tensors[name].equal(tensors[stored[0]]):
                raise UnusableCheckpoint(
                    f"'{name}' differs from '{stored[0]}', though the transform_config has them share one matrix. "
                    "Load the model yourself and pass it to export_pretrained()."
                )
            parameter.data = tensors[name].to(parameter.dtype)
    return {name for own in names.values() for name in own}
