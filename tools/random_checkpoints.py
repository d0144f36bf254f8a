"""Writes models of a real size with random weights: in float for a peer, and with 4-bit weights for us."""

import json
import pathlib
import re
import shutil

import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file

import zoo

GROUP = 32
_SIZES = {"vocab_size": 49152, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
_SIZES |= {"max_position_embeddings": 4096, "tie_word_embeddings": False, "eos_token_id": 2, "pad_token_id": 0}
_LAYERS = {"num_hidden_layers": 6, "layer_types": ["conv", "conv", "full_attention"] * 2}
HYBRID = {"model_type": "lfm2", **_SIZES, **_LAYERS, "intermediate_size": 4608, "block_auto_adjust_ff_dim": False}
MIXTURE = {"model_type": "lfm2_moe", **_SIZES, **_LAYERS, "num_dense_layers": 0, "moe_intermediate_size": 512}
MIXTURE |= {"num_experts": 40, "num_experts_per_tok": 2}
DELTA = {"model_type": "qwen3_5_text", **_SIZES, "num_hidden_layers": 8, "intermediate_size": 3584, "head_dim": 128}
_AXES = {"mrope_section": [6, 5, 5], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
DELTA["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, **_AXES}
QWEN3 = {"model_type": "qwen3", **_SIZES, "num_hidden_layers": 8, "intermediate_size": 3072, "head_dim": 128}
# The builder's file fails on a text that is shorter than the window.
GEMMA2 = QWEN3 | {"model_type": "gemma2", "sliding_window": 48, "query_pre_attn_scalar": 128}
_TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "out_hidden_size": 1024}
SEEING_DELTA = {"model_type": "qwen3_5", "text_config": DELTA, "vision_config": _TOWER, "tie_word_embeddings": False}
_QUANTIZED = r".*(_proj|in_proj_(qkv|z|a|b)|\.w[123]|lm_head)"


def in_float(fields: dict[str, object], folder: pathlib.Path) -> pathlib.Path:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields)
    auto = transformers.AutoModelForImageTextToText if "vision_config" in fields else transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=torch.float32).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(zoo.LANGUAGE_MODEL).save_pretrained(folder)
    return folder


def in_4_bits(plain: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    """Round a checkpoint to the format of compressed-tensors."""
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(plain / "model.safetensors")
    for name in [name for name in tensors if re.fullmatch(_QUANTIZED + r"\.weight", name)]:
        groups = tensors.pop(name).unflatten(1, (-1, GROUP))
        scale = groups.abs().amax(2) / 7
        codes = (groups / scale[..., None]).round().flatten(1).to(torch.int8)
        parts = {"packed": pack_to_int32(codes, 4), "scale": scale, "shape": torch.tensor(codes.shape)}
        tensors |= {f"{name}_{part}": value.contiguous() for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    settings["config_groups"] = {"all": {"targets": [f"re:{_QUANTIZED}$"], "weights": weights}}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
