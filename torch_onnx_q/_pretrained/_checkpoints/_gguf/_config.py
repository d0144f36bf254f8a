"""This module makes a config of transformers from GGUF's metadata, and refuses each setting that it has not used.

The mapping in transformers leaves out settings that change the result, such as the scaling of rotary embeddings.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import transformers
from torch import Tensor

from torch_onnx_q._errors import UnusableCheckpoint

Fields = dict[str, object]
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_KNOWN_WITHOUT_EFFECT = ("vocab_size", "rope.scaling.finetuned")


@dataclasses.dataclass
class Metadata:
    """This holds the architecture's own settings, and the float tensors. Each is taken out as it is used."""

    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # As the config names them.

    def take(self, key: str, default: object = None) -> Any:
        if key not in self.settings and default is None:
            raise UnusableCheckpoint(f"The GGUF file lacks the setting '{key}'. Convert the model again.")
        return self.settings.pop(key, default)

    def has_tensor(self, end: str) -> bool:
        return any(name.endswith(end) for name in self.tensors)


def _rope(metadata: Metadata) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": metadata.take("rope.freq_base", 10_000.0)}
    kind = metadata.settings.get("rope.scaling.type")
    if kind in ("none", "linear", "yarn"):
        del metadata.settings["rope.scaling.type"]
    if kind in ("linear", "yarn"):
        rope |= {"rope_type": kind, "factor": metadata.take("rope.scaling.factor")}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = metadata.take("rope.scaling.original_context_length")
        given = {name: key for own, name in _YARN.items() if (key := f"rope.scaling.{own}") in metadata.settings}
        rope |= {name: metadata.take(key) for name, key in given.items()}
    return rope


def _llama(metadata: Metadata) -> tuple[str, Fields]:
    if experts := metadata.take("expert_count", 0):
        chosen = metadata.take("expert_used_count")
        return "MixtralForCausalLM", {"num_local_experts": experts, "num_experts_per_tok": chosen}
    biases = {"attention_bias": metadata.has_tensor("attn_q.bias"), "mlp_bias": metadata.has_tensor("ffn_up.bias")}
    return "LlamaForCausalLM", {**biases}


def _qwen3_moe(metadata: Metadata) -> tuple[str, Fields]:
    return "Qwen3MoeForCausalLM", {
        "num_experts": metadata.take("expert_count"),
        "num_experts_per_tok": metadata.take("expert_used_count"),
        "moe_intermediate_size": metadata.take("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(metadata: Metadata, layers_of_27b: int) -> Fields:
    """Return what the Gemmas share. GGUF lacks the scale of attention, which is another one in the largest models."""
    sizes = metadata.sizes
    share = sizes["hidden_size"] // sizes["num_attention_heads"]
    return {
        "query_pre_attn_scalar": share if sizes["num_hidden_layers"] == layers_of_27b else sizes["head_dim"],
        "final_logit_softcapping": metadata.take("final_logit_softcapping", 0) or None,
        "sliding_window": metadata.take("attention.sliding_window"),
    }


def _gemma2(metadata: Metadata) -> tuple[str, Fields]:
    cap = metadata.take("attn_logit_softcapping")
    return "Gemma2ForCausalLM", {**_gemma(metadata, 46), "attn_logit_softcapping": cap}


def _gemma3(metadata: Metadata) -> tuple[str, Fields]:
    local = {"rope_type": "default", "rope_theta": metadata.take("rope.freq_base_swa", 10_000.0)}
    rope = {"full_attention": _rope(metadata), "sliding_attention": local}
    return "Gemma3ForCausalLM", {**_gemma(metadata, 62), "rope_parameters": rope}


def _phi3(metadata: Metadata) -> tuple[str, Fields]:
    original = metadata.take("rope.scaling.original_context_length")
    share = metadata.take("rope.dimension_count") / metadata.sizes["head_dim"]
    rope = {**_rope(metadata), "partial_rotary_factor": share}
    if metadata.has_tensor("rope_factors_long.weight"):
        metadata.settings.pop("rope.scaling.type", None)
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = metadata.tensors.pop(f"rope_factors_{kind}.weight").tolist()
        rope |= {"rope_type": "longrope", "attention_factor": metadata.take("rope.scaling.attn_factor")}
        rope["original_max_position_embeddings"] = original
    window = metadata.take("attention.sliding_window", 0) or None
    fields = {"rope_parameters": rope, "original_max_position_embeddings": original, "sliding_window": window}
    return "Phi3ForCausalLM", fields


ARCHITECTURES: dict[str, Callable[[Metadata], tuple[str, Fields]]] = {  # Each gives a class and its own fields.
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda metadata: ("Qwen2ForCausalLM", {}),
    "qwen3": lambda metadata: ("Qwen3ForCausalLM", {}),
    "qwen3moe": _qwen3_moe,
}


def config_of(
    architecture: str, metadata: Metadata, known: Mapping[str, object]
) -> tuple[type[transformers.PreTrainedModel], transformers.PreTrainedConfig]:
    """Return the model's class and its config. `known` has the fields that follow from the tokens and tensors."""
    sizes = metadata.sizes = {name: metadata.take(key) for key, name in _SIZES.items()}
    heads = sizes["num_attention_heads"]
    head_size = metadata.take("attention.key_length", sizes["hidden_size"] // heads)
    sizes |= {"head_dim": head_size, "num_key_value_heads": metadata.take("attention.head_count_kv", heads)}
    name, own = ARCHITECTURES[architecture](metadata)
    if "rope_parameters" not in own:
        own["rope_parameters"] = _rope(metadata)
    usual = {"attention.value_length": head_size, "rope.dimension_count": head_size}
    usual |= {"attention.causal": True, "expert_used_count": 0, "expert_shared_feed_forward_length": 0}
    for key, value in metadata.settings.items():
        if key not in _KNOWN_WITHOUT_EFFECT and usual.get(key) != value:
            raise UnusableCheckpoint(
                f"The GGUF file has the setting '{architecture}.{key}', which is not applied, so the file would be "
                "another model. Choose a checkpoint in another format."
            )
    kind = getattr(transformers, name)
    return kind, kind.config_class(**sizes, **own, **known, architectures=[name], dtype="float32")
