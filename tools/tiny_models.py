"""Builds any model type of transformers, tiny and with random weights. Most sizes go by the names of their fields."""

import torch
import transformers
from transformers import PreTrainedConfig

MOST_WEIGHTS, LAYERS = 20_000_000, 4
SIZES = {
    96: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: """hidden_size n_embd d_model embed_dim word_embed_proj_dim intermediate_size ffn_dim n_inner ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_ff dff moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size emb_dim
        out_hidden_size text_hidden_size projection_dim projector_hidden_size mlp_dim output_channels output_dim
        vision_output_dim projector_input_dim projector_output_dim projection_intermediate_size encoder_hidden_size
        projection_hidden_size projection_hidden_dim alignment_intermediate_size vision_hidden_size mm_embed_dim
        output_proj_dims decoder_hidden_size merged_hidden_size""",
    4096: "max_position_embeddings n_positions max_seq_len",
    128: "mamba_d_ssm",
    32: "q_lora_rank kv_lora_rank",
    16: """head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size
        state_size mamba_head_dim mamba_d_head hidden_size_per_layer_input global_head_dim linear_head_dim d_kv
        index_head_dim num_position_embeddings query_pre_attn_scalar""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads""",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id n_shared_experts decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
SECTIONS = [2, 3, 3]  # Of a rotary embedding on three axes, for heads of 16.
# What the names do not tell. A dot leads into a part of the config.
BY_TYPE: dict[str, dict[str, object]] = {}


def _fields(config: PreTrainedConfig, fills_gaps: bool) -> dict[str, object]:
    own = vars(config)
    fields: dict[str, object] = {
        name: size
        for name, size in TINY.items()
        if name in own and (isinstance(own[name], int) or (fills_gaps and own[name] is None))
    }
    fields |= {"head_dim": TINY["qk_rope_head_dim"]} if {"qk_rope_head_dim", "head_dim"} <= fields.keys() else {}
    fields |= {"is_decoder": True} if "is_decoder" in own else {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in own.items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = {"model_type": value.model_type, **_fields(value, fills_gaps)}
        elif isinstance(value, list) and len(value) == layers and name.endswith("types"):
            fields[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]  # Each kind of layer stays.
        elif isinstance(value, int) and name.endswith(("token_id", "token_index")) and name not in TINY:
            fields[name] = TINY["vocab_size"] - 1 - list(own).index(name) % 32
        elif name.endswith("indexes") and isinstance(value, (list, tuple)):
            fields[name] = [1, LAYERS - 1]
    return fields


def _config(kind: str, fills_gaps: bool) -> PreTrainedConfig:
    fields = _fields(usual := transformers.AutoConfig.for_model(kind), fills_gaps)
    for path, value in BY_TYPE.get(kind, {}).items():
        part, _, name = path.rpartition(".")
        (fields[part] if part else fields)[name] = value
    return type(usual)(**fields)


def tiny_models(kind: str, auto: type):
    """Yield ways to build the type. The second also sets the sizes that its config leaves open."""
    for fills_gaps in (False, True):

        def build(fills_gaps: bool = fills_gaps) -> torch.nn.Module:
            config = _config(kind, fills_gaps)
            with torch.device("meta"):
                if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
                    raise ValueError("It has sizes that this tool does not know.")
            torch.manual_seed(0)
            return auto.from_config(config, dtype=torch.float32).eval()

        yield build
