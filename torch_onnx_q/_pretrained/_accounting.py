"""These checks account for each tensor and quantization setting of a checkpoint, as its loader drops some silently.

Each reaches the model, is known to change nothing, or is refused by name.
"""

import dataclasses
import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import safetensors
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._graph._fx_nodes import holds_codes
from torch_onnx_q._stand_in._module_tree import shallow_copy

# They say how a checkpoint was made or stored. A layout that the loader misreads fails on the tensors' shapes.
_NO_OP_SETTINGS = {
    *("quant_method", "method", "version", "format", "checkpoint_format", "packing_format", "pack_dtype", "fmt"),
    *("is_marlin_format", "use_exllama", "use_cuda_fp16", "exllama_config", "disable_exllama", "use_triton"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse", "lm_head", "static_groups", "damp_auto_increment", "mse"),
    *("model_name_or_path", "model_file_base_name", "name", "dtype", "meta", "quantization_status"),
    *("_load_in_4bit", "_load_in_8bit", "q_group_size", "w_bit", "quant_type_kwargs", "quant_config"),
}
_READS_ALL_SETTINGS = ("auto-round", "quark")  # Their own libraries get the whole of them.
_NEVER_APPLIED = ("rotation", "activation", "kv_cache_scheme")
_FOLDED_IN = ("weight_input", "weight_output")  # Of the places of a transform.
_NO_OP_IF_ZERO = re.compile(r"(bias|zero_point)$")
_PARAMETERS = re.compile(r"scale|absmax|zero|quant_state|quant_map|g_idx|_shape$|SCB|format")
_FLOATS = ("F64", "F32", "F16", "BF16")


def refuse_unapplied_settings(place: str, method: str, settings: Mapping[str, object]) -> None:
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get("bitsandbytes_4bit" if method == "bitsandbytes" else method)
    taken = {name for base in getattr(kind, "__mro__", ()) for name in inspect.signature(base.__init__).parameters}
    meta = settings.get("meta")
    inner = {name: meta.get(name) for name in _NEVER_APPLIED} if isinstance(meta, Mapping) else {}
    for name, value in (*settings.items(), *inner.items()):
        is_known = name in taken or name in _NO_OP_SETTINGS or method in _READS_ALL_SETTINGS
        if not _is_switched_off(name, value) and (name in _NEVER_APPLIED or not is_known):
            raise UnusableCheckpoint(
                f"'{place}' has the quantization setting '{name}', which transformers does not apply as it loads, so "
                "the file would be another model. Choose a checkpoint without it. If you know that it changes "
                "nothing, load the model yourself and pass it to export_pretrained()."
            )


def _is_switched_off(name: str, value: object) -> bool:
    if name == "transform_config" and isinstance(value, Mapping):
        groups = (value.get("config_groups") or {}).values()
        return all(use["location"] in _FOLDED_IN for group in groups for use in group["apply"])
    if name == "sparsity_config" and isinstance(value, Mapping):
        return value.get("format", "dense") == "dense"  # The zeros are in the weights.
    return not value


@dataclasses.dataclass(frozen=True)
class _Stored:
    file: str
    name: str
    dtype: str
    shape: Sequence[int]

    @property
    def is_weight(self) -> bool:
        return len(self.shape) > 1 and not _PARAMETERS.search(self.name.rpartition(".")[2])

    def is_zero(self) -> bool:
        with safetensors.safe_open(self.file, "pt") as tensors:
            return not tensors.get_tensor(self.name).float().any()


def _stored_in(files: Sequence[str]) -> Iterator[_Stored]:
    for file in files:
        with safetensors.safe_open(file, "pt") as tensors:
            for name in list(tensors.keys()):
                part = tensors.get_slice(name)
                yield _Stored(file, name, part.get_dtype(), part.get_shape())


def refuse_lost_tensors(place: str, model: nn.Module, unexpected: Collection[str], files: Sequence[str]) -> None:
    """Raise if the loader expanded codes in the safetensors `files`, or left `unexpected` tensors that matter."""
    stored = {tensor.name: tensor for tensor in _stored_in(files)}
    _refuse_expanded_codes(place, model, list(stored.values()))
    no_ops = {name for name in unexpected if _NO_OP_IF_ZERO.search(name) and name in stored and stored[name].is_zero()}
    unread = sorted(set(unexpected) - no_ops)
    if unread:
        raise UnusableCheckpoint(
            f"'{place}' has {len(unread)} tensors that the model does not read, such as '{unread[0]}', so the file "
            "would be another model. Correct its config.json. If you know that they change nothing, load the model "
            "yourself and pass it to export_pretrained()."
        )


def _refuse_expanded_codes(place: str, model: nn.Module, stored: Sequence[_Stored]) -> None:
    """Raise if fewer layers hold codes than on disk, and there are more floats. Loaders rename and stack tensors."""
    weights = [tensor for tensor in stored if tensor.is_weight]
    with_codes = {tensor.name.rpartition(".")[0] for tensor in weights if tensor.dtype not in _FLOATS}
    layers = {
        path: module
        for path, module in model.named_modules()
        if _upstream.own_parameters(module) or _upstream.own_buffers(module)
    }
    quantized = {path for path, module in layers.items() if _holds_codes_itself(module)}
    floats = {
        tensor.data_ptr(): (f"{path}.{name}", tensor.numel())
        for path, module in layers.items()
        for name, tensor in module.named_parameters(recurse=False)
        if path not in quantized and tensor.dim() > 1 and not holds_codes(tensor)
    }
    on_disk = {tensor.name: math.prod(tensor.shape) for tensor in weights if tensor.dtype in _FLOATS}
    if len(with_codes) > len(quantized) and sum(size for _, size in floats.values()) > sum(on_disk.values()):
        name, _ = max(floats.values(), key=lambda pair: (pair[0] not in on_disk, pair[1]))
        raise UnusableCheckpoint(
            f"transformers expands quantized weights of '{place}' to floats as it loads them, such as '{name}', so "
            "the file would not hold the checkpoint's codes. Choose a checkpoint in another format, or without "
            "quantized experts."
        )


def _holds_codes_itself(module: nn.Module) -> bool:
    alone = shallow_copy(module)
    _upstream.own_modules(alone).clear()
    return detect(Request(alone)).in_attributes
