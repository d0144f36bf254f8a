"""Decoders with convolution windows and recurrent states. The judge is the model on one whole text, with no cache."""

import contextlib

import pytest
import torch
from chatting import Chat

from architectures import decoder, int4
from folders import CALLS, PROMPTS, agreements, from_the_sweep, in_genai, in_pytorch, pretrained
from support import File
from torch_onnx_q import ExportWarning

pytestmark = pytest.mark.libraries
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "head_dim": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 4, "mamba_n_groups": 2}
NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 4}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": DELTA,
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 64},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*-", "num_hidden_layers": None, "time_step_min": 1e-9},
    "mamba": {"intermediate_size": None, "num_attention_heads": None, "num_key_value_heads": None},
}


def hybrid(kind):
    from torchao import quantization as ao

    model = decoder(kind, **HYBRIDS[kind])
    if kind != "mamba":
        return int4(model)
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), lambda _, path: path.endswith("in_proj"))
    return model


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("kind", HYBRIDS)
def test_each_row_of_a_padded_chat_is_its_text_alone(kind, target, tmp_path):
    model = hybrid(kind)
    pretrained(model, tmp_path, target)
    file = File(tmp_path / "model.onnx")
    # GroupQueryAttention takes several tokens after a past only for one row.
    chats = [CALLS] if target == "onnx" else [CALLS[:2], *([[call[row]] for call in CALLS] for row in range(3))]
    assert min(figure for calls in chats for figure in agreements(tmp_path, model, calls)) > 80
    scans = {"lfm2": 0, "mamba": 2}.get(kind, 1)
    assert file.operators["Scan" if target == "onnx" else "LinearAttention"] == scans
    assert file.operators["GroupQueryAttention"] == (target == "onnxruntime" and kind != "mamba")
    if target == "onnxruntime":
        assert in_genai(tmp_path, PROMPTS) == [in_pytorch(model, prompt) for prompt in PROMPTS]


def test_one_token_of_one_text_skips_the_nodes_for_padding(tmp_path):
    pretrained(model := hybrid("lfm2"), tmp_path)
    nodes = File(tmp_path / "model.onnx").proto.graph.node
    (branch,) = (node for node in nodes if node.op_type == "If")
    sides = {side.name: [node.op_type for node in side.g.node] for side in branch.attribute}
    assert sides["else_branch"].count("TopK") == 2 and "TopK" not in [node.op_type for node in nodes]
    assert set(sides["then_branch"]) == {"Cast", "Identity", "ReduceSum", "Sub"}
    for first in ([5], [5, 6, 0], [0, 5, 6]):  # After padding, one token takes the other side.
        assert min(agreements(tmp_path, model, [[first], [[7]], [[8]]])) > 80


@pytest.mark.parametrize("kind", ["deepseek_v32", "qwen4_text", "deepseek_v4"])
def test_sparse_attention_chooses_the_same_tokens_at_any_length(kind, tmp_path):
    model = from_the_sweep(kind)
    with pytest.warns(ExportWarning, match="no genai_config.json"):
        pretrained(model, tmp_path, "onnx")
    calls = [[[6], [7], [8]], *CALLS, *CALLS]
    if kind == "deepseek_v4":  # Its sliding window counts padding.
        calls = [[list(filter(None, call[0]))] for call in calls]
    assert min(agreements(tmp_path, model, calls)) > 80
    assert any(name.endswith(".indexer.compressed") for name in Chat(tmp_path).state)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("kind", ["zaya", "inkling2_text", "qwen4_moe_text"])
def test_a_state_that_the_model_updates_itself_is_right_or_stops(kind, target, tmp_path):
    model = from_the_sweep(kind)
    with pytest.warns(ExportWarning, match="no genai_config.json") if kind != "zaya" else contextlib.nullcontext():
        pretrained(model, tmp_path, target)
    padded_first = [CALLS[0][:2], [[7], [8]], [[9], [10]]]
    assert min(agreements(tmp_path, model, padded_first)) > 80
    assert min(agreements(tmp_path, model, [[call[0]] for call in CALLS])) > 80
    with pytest.raises(Exception, match="counts padding between tokens"):
        list(agreements(tmp_path, model, CALLS[:2]))


def test_a_window_of_its_own_in_a_late_layer_stops_on_a_gap_too(tmp_path, monkeypatch):
    import tiny_models

    layers = ["full_attention", "full_attention", "linear_attention", "full_attention"]
    late = tiny_models.BY_TYPE["qwen4_moe_text"] | {"layer_types": layers, "ple_layer_ids": [3]}
    monkeypatch.setitem(tiny_models.BY_TYPE, "qwen4_moe_text", late)
    with pytest.warns(ExportWarning, match="no genai_config.json"):
        pretrained(from_the_sweep("qwen4_moe_text"), tmp_path, "onnx")
    with pytest.raises(Exception, match="counts padding between tokens"):
        Chat(tmp_path).say([[5, 17, 0, 0, 61, 20, 9]])
