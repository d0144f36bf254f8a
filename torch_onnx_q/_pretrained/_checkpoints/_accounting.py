"""These checks account for each tensor and quantization setting of a checkpoint, as its loader drops some silently.

Each reaches the model, is known to change nothing, or is refused by name.
"""

import inspect
import re
from collections.abc import Mapping

from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from torch_onnx_q import _upstream
from torch_onnx_q._arguments._request import Request
from torch_onnx_q._detection import detect
from torch_onnx_q._errors import UnusableCheckpoint
from torch_onnx_q._graph._fx_nodes import holds_codes
from torch_onnx_q._pretrained._checkpoints._assembly import LoadingInfo
from torch_onnx_q._pretrained._checkpoints._contents import refuse_other_shape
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
_APPLIED_BY_US = {"compressed-tensors": ("transform_config",), "gptq": ("rotation",), "fp8": ("ignored_layers",)}
_IGNORED_BY_LOADERS = ("rotation", "activation", "kv_cache_scheme")
_ONLY_FOR_TRAINING = (".masked_spec_embed",)
_NO_OP_IF_ZERO = re.compile(r"(bias|zero_point)$")
_PARAMETERS = re.compile(r"scale|absmax|zero|quant_state|quant_map|g_idx|_shape$|SCB|format")


def refuse_unapplied_settings(place: str, method: str, settings: Mapping[str, object]) -> None:
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get("bitsandbytes_4bit" if method == "bitsandbytes" else method)
    taken = {name for base in getattr(kind, "__mro__", ()) for name in inspect.signature(base.__init__).parameters}
    meta = settings.get("meta")
    inner = {name: meta.get(name) for name in _IGNORED_BY_LOADERS} if isinstance(meta, Mapping) else {}
    for name, value in (*settings.items(), *inner.items()):
        is_known = name in taken or name in _NO_OP_SETTINGS or method in _READS_ALL_SETTINGS
        is_applied = name in _APPLIED_BY_US.get(method, ()) or (is_known and name not in _IGNORED_BY_LOADERS)
        if not is_applied and not _is_switched_off(name, value):
            raise UnusableCheckpoint(
                f"'{place}' has the quantization setting '{name}', which is not applied as it loads, so "
                "the file would be another model. Choose a checkpoint without it. If you know that it changes "
                "nothing, load the model yourself and pass it to export_pretrained()."
            )


def _is_switched_off(name: str, value: object) -> bool:
    if name == "sparsity_config" and isinstance(value, Mapping):
        return value.get("format", "dense") == "dense"  # The zeros are in the weights.
    return not value


def refuse_lost_tensors(place: str, found: LoadingInfo, stored: Mapping[str, Tensor]) -> None:
    """Raise if the loader has `found` tensors to be missing, or has left some of the `stored` ones that matter."""
    for name, shape, expected in sorted(found["mismatched_keys"]):
        refuse_other_shape(name, shape, expected)
    if missing := sorted(name for name in found["missing_keys"] if not name.endswith(_ONLY_FOR_TRAINING)):
        raise UnusableCheckpoint(
            f"'{place}' lacks {len(missing)} of the model's tensors, such as '{missing[0]}', and transformers "
            "would make them up. Save the checkpoint again, or load it yourself and pass the model."
        )

    def is_a_no_op(name: str) -> bool:
        return bool(_NO_OP_IF_ZERO.search(name)) and name in stored and not stored[name].float().any()

    if unread := sorted(name for name in found["unexpected_keys"] if not is_a_no_op(name)):
        raise UnusableCheckpoint(
            f"'{place}' has {len(unread)} tensors that the model does not read, such as '{unread[0]}', so the file "
            "would be another model. Correct its config. If you know that they change nothing, load the model "
            "yourself and pass it to export_pretrained()."
        )


def refuse_expanded_codes(place: str, model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Raise if fewer layers hold codes than on disk, and there are more floats. Loaders rename and stack tensors."""
    matrices = {name: tensor for name, tensor in stored.items() if tensor.dim() > 1}
    weights = {name: tensor for name, tensor in matrices.items() if not _PARAMETERS.search(name.rpartition(".")[2])}
    with_codes = {name.rpartition(".")[0] for name, tensor in weights.items() if holds_codes(tensor)}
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
    on_disk = {name: tensor.numel() for name, tensor in weights.items() if not holds_codes(tensor)}
    if len(with_codes) > len(quantized) and sum(size for _, size in floats.values()) > sum(on_disk.values()):
        name, _ = max(floats.values(), key=lambda pair: (pair[0] not in on_disk, pair[1]))
        raise UnusableCheckpoint(
            f"transformers expands quantized weights of '{place}' to floats as it loads them, such as '{name}', so "
            "the file would not hold the checkpoint's codes. Choose a checkpoint in another format."
        )


def _holds_codes_itself(module: nn.Module) -> bool:
    alone = shallow_copy(module)
    _upstream.own_modules(alone).clear()
    return detect(Request(alone)).in_attributes
