"""Exports each causal model type of transformers, tiny and with int8 weights, and compares a chat with PyTorch's.

python tools/architectures_sweep.py [TYPE ...]
"""

import collections
import contextlib
import multiprocessing
import pathlib
import sys
import tempfile
import warnings

import no_telemetry  # noqa: F401

import numpy as np
import onnxruntime
import torch
import transformers
from torchao import quantization
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import torch_onnx_q
from measuring import sqnr

MOST_WEIGHTS, RIGHT = 20_000_000, 50  # The second is in dB.
PROMPT, LATER = [5, 17, 33, 8, 61, 20, 9], [44, 12, 70]
SIZES = {
    96: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size n_embd d_model embed_dim word_embed_proj_dim intermediate_size ffn_dim n_inner ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_ff dff moe_intermediate_size shared_expert_intermediate_size lru_width
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size""",
    128: "max_position_embeddings n_positions max_seq_len mamba_d_ssm",
    32: "q_lora_rank kv_lora_rank",
    16: """head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size
        state_size mamba_head_dim mamba_d_head hidden_size_per_layer_input global_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads
        decoder_attention_heads encoder_attention_heads num_key_value_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads""",
    2: "num_experts_per_tok moe_k moe_topk eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}


def is_called(layer: torch.nn.Module, path: str) -> bool:
    """Mamba reads the weight of its dt_proj, which torchao's tensors do not allow."""
    return type(layer) is torch.nn.Linear and not path.endswith("dt_proj")


def tiny(kind: str) -> torch.nn.Module:
    own = transformers.AutoConfig.for_model(kind).get_text_config(decoder=True)
    fields = {name: size for name, size in TINY.items() if vars(own).get(name) is not None}
    fields |= {"head_dim": TINY["qk_rope_head_dim"]} if {"qk_rope_head_dim", "head_dim"} <= fields.keys() else {}
    fields |= {"is_decoder": True} if "is_decoder" in vars(own) else {}
    config = type(own)(**fields)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("It has sizes that this tool does not know.")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), is_called)
    return model


def in_pytorch(model: torch.nn.Module) -> list[np.ndarray]:
    """Without a cache, so that a fault in the model's own is not shared."""
    texts = [PROMPT + LATER[:count] for count in range(len(LATER) + 1)]
    with torch.no_grad():
        return [model(torch.tensor([text]), use_cache=False).logits[0, -1].numpy() for text in texts]


def in_the_file(path: pathlib.Path) -> list[np.ndarray]:
    session, sizes = onnxruntime.InferenceSession(path), {"batch_size": 1, "past_sequence_length": 0}
    shapes = {each.name: [sizes.get(size, size) for size in each.shape] for each in session.get_inputs()[2:]}
    state, length, results = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}, 0, []
    for tokens in (PROMPT, *([token] for token in LATER)):
        length += len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, length), np.int64), **state}
        logits, *present = session.run(None, feeds)
        state = dict(zip(state, present))
        results.append(logits[0, -1])
    return results


def outcome(kind: str) -> tuple[str, str]:
    """Return "right", "wrong", "refused" or "not run", and the details."""
    try:
        expected = in_pytorch(model := tiny(kind))
    except Exception as error:
        return "not run", repr(error)
    with tempfile.TemporaryDirectory() as folder, torch_onnx_q.options(target="onnxruntime"):
        try:
            torch_onnx_q.export_pretrained(model, folder, verbose=False)
        except torch_onnx_q.ExportError as error:
            return "refused", str(error)
        figure = min(map(sqnr, expected, in_the_file(pathlib.Path(folder, "model.onnx"))))
    return "right" if figure > RIGHT else "wrong", f"{figure:.0f} dB"


def _try(kind: str) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            return kind, *outcome(kind)
        except Exception as error:
            return kind, "failed", repr(error)


def main() -> int:
    counts: collections.Counter[str] = collections.Counter()
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for kind, result, details in pool.imap_unordered(_try, sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            counts[result] += 1
            print(f"{result:8}{kind:32}{' '.join(details.split())[:200]}", flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return int(counts["wrong"] + counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
