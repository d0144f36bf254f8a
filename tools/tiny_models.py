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
        index_head_dim index_n_heads indexer_n_heads num_position_embeddings query_pre_attn_scalar""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_topk indexer_budget""",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk indexer_compress_ratio index_kpool eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id n_shared_experts decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
_TILES = {"vision_config.image_size": 56, "image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 168]]}
_CODEBOOK = {"vq_config.base_channels": 32, "vq_config.latent_channels": 32, "vq_config.num_embeddings": 10}
_MOLMO = {"adapter_config.vision_feature_layer": [1, 2], "vision_config.num_position_embeddings": 729}
_MAMBA = {"mamba_d_head": 16, "mamba_n_heads": 8}


def _axes(*sections: int, **more: object) -> dict[str, object]:
    """Return the settings of a rotary embedding on three axes. Its sections add up to half of what turns."""
    return {"text_config.rope_parameters": {**_ROTARY, "mrope_section": list(sections), **more}}


# What the names do not tell. A dot leads into a part of the config.
_BY_TYPES: dict[str, dict[str, object]] = {
    "glm46v glm4v glmga glm_ocr paddleocr_vl qwen2_vl qwen2_5_vl cosmos3_edge ernie4_5_vl_moe": _axes(3, 3, 2),
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker": {**_axes(3, 3, 2), "vision_start_token_id": 60},
    "aria": {"vision_config.image_size": 980, "vision_config.patch_size": 28},
    "llava_onevision1_5": {"vision_config.temporal_patch_size": 1},
    "glm4v_moe": _axes(2, 1, 1, partial_rotary_factor=0.5),
    "hy_v4_vl": _axes(2, 1, 1),
    "hunyuan_vl": _axes(2, 2, 2, 2),
    "cohere_compass": {"text_config.rope_parameters": {"full_attention": {**_ROTARY, "mrope_section": [3, 3, 2]}}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROTARY, "mrope_section": [3, 3, 2]}}},
    "gemma3 shieldgemma2": {"mm_tokens_per_image": 49},
    "gemma4 gemma4_unified": {"vision_config": {}},
    "idefics3 smolvlm": {"vision_config.image_size": 128},
    "internvl qianfan_ocr": {"vision_config.image_size": [56, 56]},
    "llava_next llava_next_video llava_onevision": _TILES,
    "vipllava": {"vision_feature_layer": [-2, 1]},
    "llama4": {"vision_config.intermediate_size": 256, "vision_config.image_size": 112},
    "muse_glimmer": {"out_hidden_size": 256},
    "mistral4": {"head_dim": 16},
    "pp_formulanet": {"vision_config.post_conv_in_channels": 64, "vision_config.initializer_range": 0.02},
    "vision-encoder-decoder": {"decoder.add_cross_attention": True},
    "janus": _CODEBOOK,
    "chameleon": {
        **_CODEBOOK,
        "vocabulary_map": {"<image>": 90, **{f"IMGIMG{x}Z": 70 + n for n, x in enumerate("ABCDEFGHIJ")}},
    },
    "minicpm_ocr minicpmv4_6 minicpmv4_7": {"image_token_id": 90, "insert_layer_id": 1},
    "molmo2": {**_MOLMO, "image_patch_id": 90},
    "molmo3": _MOLMO,
    "blip-2 instructblip": {"image_token_index": 90},
    "glm5_next": {"text_config.qk_rope_head_dim": 0},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"] * 2},
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 3}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_moe_text": {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 2},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
BY_TYPE = {kind: fields for kinds, fields in _BY_TYPES.items() for kind in kinds.split()}


def _fields(config: PreTrainedConfig, fills_gaps: bool) -> dict[str, object]:
    own, types = vars(config), (int, type(None)) if fills_gaps else int
    fields: dict[str, object] = {name: size for name, size in TINY.items() if isinstance(own.get(name, ""), types)}
    fields |= {"head_dim": TINY["qk_rope_head_dim"]} if {"qk_rope_head_dim", "head_dim"} <= fields.keys() else {}
    fields |= {"is_decoder": True} if "is_decoder" in own else {}
    for number, (name, value) in enumerate(own.items()):
        if isinstance(value, PreTrainedConfig):
            fields[name] = {"model_type": value.model_type, **_fields(value, fills_gaps)}
        elif isinstance(value, list) and name.endswith("types") and len(value) == config.num_hidden_layers:
            fields[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]  # Each kind of layer stays.
        elif isinstance(value, int) and name.endswith(("token_id", "token_index")) and name not in TINY:
            fields[name] = TINY["vocab_size"] - 1 - number % 24
        elif isinstance(value, (list, tuple)) and name.endswith("indexes"):
            fields[name] = [1, LAYERS - 1]
    return fields


def tiny(kind: str, auto: type, fills_gaps: bool) -> torch.nn.Module:
    """Build a float model. `fills_gaps` also sets the sizes that its config leaves open, as some types need."""
    changes = BY_TYPE.get(kind, {})
    usual = transformers.AutoConfig.for_model(kind, **{name: {} for name, value in changes.items() if value == {}})
    fields = _fields(usual, fills_gaps)
    for path, value in changes.items():
        part, _, name = path.rpartition(".")
        if value != {}:
            (fields[part] if part else fields)[name] = value
    config = type(usual)(**fields)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("It has sizes that this tool does not know.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1 and not parameter.any():  # Zeros would hide a layer, or leave a router with ties.
            parameter.data.normal_(std=0.02)
    return model
