"""Attention with sinks, soft caps and sliding windows. The judge is the model on one whole text, with no cache."""

import json

import pytest
import torch
from chatting import Chat

from architectures import decoder, int4
from folders import PROMPTS, in_genai, in_pytorch, pretrained
from measuring import sqnr
from support import File

pytestmark = pytest.mark.libraries
WINDOW = 5
BOTH = {"head_dim": 16, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "gemma2": BOTH | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": BOTH | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "mistral": {"sliding_window": WINDOW},
}
TURNS = [[5, 17, 33, 0], [8], [61, 20, 9, 44, 12, 50, 7, 21], [22], [23, 24, 0, 0], [25], [0, 26, 27], [28]]


def test_genai_searches_beams_with_a_window(tmp_path):
    model = int4(decoder("gemma2", **KINDS["gemma2"]))
    model.generation_config.num_beams = 3
    pretrained(model, tmp_path)
    assert in_genai(tmp_path, PROMPTS[1:]) == [in_pytorch(model, PROMPTS[1])]


def test_layers_share_the_nodes_that_compute_shapes(tmp_path):
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    model = int4(decoder("qwen3", **BOTH | layers, use_sliding_window=True))
    pretrained(model, tmp_path)
    graph = File(tmp_path / "model.onnx").proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    assert all(node.input[1] in stored for node in graph.node if node.op_type == "Reshape")
    assert [node.op_type for node in graph.node].count("Less") == 1
    assert in_genai(tmp_path, PROMPTS) == [in_pytorch(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_fused_and_a_windows_cache_does_not_grow(kind, tmp_path):
    model = int4(decoder(kind, **KINDS[kind]))
    pretrained(model, tmp_path)
    chat, text = Chat(tmp_path), []
    for turn in (turn for turn in TURNS if turn[-1] or turn is TURNS[0] or kind != "mistral"):
        logits, text = chat.say([turn])[0], [*text, *filter(None, turn)]
        with torch.no_grad():
            assert sqnr(model(torch.tensor([text]), use_cache=False).logits[0, -1].numpy(), logits) > 90
        assert chat.state["past_key_values.0.key"].shape[2] == min(chat.mask.size, WINDOW)
    operators = File(tmp_path / "model.onnx").operators
    assert operators["Softmax"] == 2 * (kind == "gpt_oss")  # Those of its routers.
    assert operators["GroupQueryAttention"] - (operators["If"] - 1) == 2  # One If is that of a plain step.
    settings = json.loads((tmp_path / "genai_config.json").read_text())["model"]["decoder"]["sliding_window"]
    assert (settings["window_size"], settings["layers"]) == (WINDOW, [0, 1] if kind == "mistral" else [0])
    assert in_genai(tmp_path, PROMPTS, 40) == [in_pytorch(model, prompt, 40) for prompt in PROMPTS]
    if kind == "mistral":  # No cache tells how much of a mask is in use.
        with pytest.raises(Exception, match="must end with a token"):
            chat.say([[3, 0]])
