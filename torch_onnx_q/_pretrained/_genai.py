"""The settings that onnxruntime-genai reads beside a decoder."""

from __future__ import annotations

import onnx_ir as ir
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from torch_onnx_q._graph._onnx_graph import sizes_of

# Those that mean the same to both libraries.
_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size")


def length_of_long_rope(config: PreTrainedConfig) -> int | None:
    """Beyond it, all positions get other angles."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def settings(model: PreTrainedModel, file: ir.Model, context_length: int, shares_cache: bool) -> dict[str, object]:
    config, generation = model.config.get_text_config(decoder=True), model.generation_config or GenerationConfig()
    _, _, *past = file.graph.inputs
    _, heads, _, width = sizes_of(past[0])
    decoder = {
        "filename": "model.onnx",
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": len(past) // 2,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    search = {name: value for name in _SEARCH if (value := getattr(generation, name, None)) is not None}
    return {
        "model": {
            # Under that name it runs a text again as it passes this length.
            "type": "phi3" if length_of_long_rope(config) == 4096 else "decoder",
            "vocab_size": sizes_of(file.graph.outputs[0])[2],
            "context_length": context_length,
            **_special_tokens(generation, config),
            "decoder": decoder,
        },
        "search": {"top_k": 50, **search, "max_length": context_length, "past_present_share_buffer": shares_cache},
    }


def _special_tokens(*owners: object) -> dict[str, int | list[int]]:
    found: dict[str, int | list[int]] = {}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        for owner in owners:
            if (value := getattr(owner, name, None)) is not None:
                found.setdefault(name, value)
    if (ends := found.get("eos_token_id")) is not None:
        found.setdefault("pad_token_id", ends[0] if isinstance(ends, list) else ends)
    return found
