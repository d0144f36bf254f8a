"""The settings that onnxruntime-genai reads beside a decoder."""

from __future__ import annotations

import onnx_ir as ir
from transformers import GenerationConfig, PreTrainedModel

from torch_onnx_q._graph._onnx_graph import sizes_of
from torch_onnx_q._pretrained._limits import length_of_long_rope

# Those that mean the same to both libraries.
_SEARCH = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size", "min_length"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "diversity_penalty"),
)
# Those that change the tokens and that it lacks, with the values that switch them off.
_LACKING = {
    **dict.fromkeys(("min_new_tokens", "min_p", "top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("typical_p", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
_DEFAULTS = {"top_k": 50, "top_p": 1.0, "early_stopping": False}  # Those of transformers, where its own differ.
_NO_TOKEN = -1


def lacking_settings(model: PreTrainedModel) -> list[str]:
    """Return the model's settings for generation that onnxruntime-genai has no place for."""
    values = {name: getattr(model.generation_config, name, None) for name in _LACKING}
    return [name for name, value in values.items() if value not in (None, [], _LACKING[name])]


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
    search |= {"early_stopping": False} if search.get("early_stopping") == "never" else {}
    return {
        "model": {
            # Under that name it runs a text again as it passes this length.
            "type": "phi3" if length_of_long_rope(config) == 4096 else "decoder",
            "vocab_size": sizes_of(file.graph.outputs[0])[2],
            "context_length": context_length,
            **_special_tokens(generation, config),
            "decoder": decoder,
        },
        "search": {**_DEFAULTS, **search, "max_length": context_length, "past_present_share_buffer": shares_cache},
    }


def _special_tokens(*owners: object) -> dict[str, int | list[int]]:
    found: dict[str, int | list[int]] = {}
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        for owner in owners:
            if (value := getattr(owner, name, None)) is not None:
                found.setdefault(name, value)
    ends = found.get("eos_token_id", [])
    if found.get("pad_token_id") in (None, *(ends if isinstance(ends, list) else [ends])):
        found["pad_token_id"] = _NO_TOKEN  # It skips the padding at a prompt's end, and would skip an end token.
    return found
