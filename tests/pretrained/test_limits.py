"""A row of a decoder's batch gives what it gives alone, or the file stops."""

import json

import numpy as np
import pytest
import torch

import torch_onnx_q
from architectures import decoder, int4
from folders import PROMPTS, in_genai, in_pytorch, pretrained
from measuring import sqnr
from support import File

pytestmark = pytest.mark.libraries
TEXT = torch.tensor([PROMPTS[0]])
MASKS = {"after": [1] * 7 + [0] * 3, "before": [0] * 3 + [1] * 7, "between": [1] * 4 + [0] * 3 + [1] * 3}
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.2}
# The settings, and the places of padding that the model itself gets wrong.
MODELS = {
    "llama": ({}, ()),
    "bart": ({**BART, "num_key_value_heads": None}, ("before", "between")),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 5}, ("between",)),
    "mpt": ({}, ("between",)),
    "mistral": ({}, ("between",)),
}


def empty_cache(file, batch=1):
    return [torch.zeros(batch, value.shape[1], 0, value.shape[3]) for value in file.session.get_inputs()[2:]]


def padded(mask):
    mask = torch.tensor([mask])
    return torch.zeros_like(mask).masked_scatter(mask.bool(), TEXT), mask


@pytest.mark.parametrize("kind", MODELS)
def test_padding_changes_nothing_or_stops_the_file(kind, tmp_path):
    settings, wrong = MODELS[kind]
    model = int4(decoder(kind, **settings))
    model.generation_config.forced_eos_token_id = None
    pretrained(model, tmp_path, "onnx")
    file, alone = File(tmp_path / "model.onnx"), model(TEXT).logits.detach().numpy()
    for place, mask in MASKS.items():
        if place in wrong:
            assert file.stops(*padded(mask), empty_cache(file), because="padding")
        else:
            assert sqnr(alone, file(*padded(mask), empty_cache(file))[0][:, np.bool_(mask)]) > 90


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_text_that_grows_past_a_long_rotary_embeddings_switch_stops(target, tmp_path):
    switch = {"original_max_position_embeddings": 12}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, **switch}
    pretrained(model := int4(decoder("phi3", num_hidden_layers=1, rope_parameters=rope, **switch)), tmp_path, target)
    file, text, mask = File(tmp_path / "model.onnx"), torch.randint(3, 90, (1, 13)), torch.ones(1, 13).long()
    for length in (13, 12):
        logits, *cache = file(text[:, :length], mask[:, :length], empty_cache(file))
        assert sqnr(model(text[:, :length]).logits[:, -1].detach().numpy(), logits[:, -1]) > 90
    assert file.stops(text[:, 12:], mask, list(map(torch.tensor, cache)), because="rotary embedding changes")


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_a_mask_of_fixed_width_is_right_or_stops(target, tmp_path):
    pretrained(model := int4(decoder(num_hidden_layers=1)), tmp_path, target)
    file = File(tmp_path / "model.onnx")
    inputs = TEXT, torch.tensor([[1] * 7 + [0] * 9]), [torch.zeros(1, 2, 16, 16)] * 2
    if target == "onnx":
        assert file.stops(*inputs, because="mask")
    else:
        assert sqnr(model(TEXT).logits[:, -1].detach().numpy(), file(*inputs)[0][:, -1]) > 90


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("padding", [None, 2])
def test_genai_reads_an_end_token_that_ends_a_prompt(padding, target, tmp_path):
    model = int4(decoder(num_hidden_layers=1))
    model.config.pad_token_id = model.generation_config.pad_token_id = padding
    pretrained(model, tmp_path, target)
    prompts = [[*prompt, 2] for prompt in PROMPTS]
    assert in_genai(tmp_path, prompts[:1]) == [in_pytorch(model, prompts[0])]
    assert in_genai(tmp_path, prompts) == [in_pytorch(model, prompt) for prompt in prompts]


def test_genai_samples_as_the_generation_config_says(tmp_path):
    import onnxruntime_genai as genai

    model = int4(decoder(num_hidden_layers=1))
    model.generation_config.update(do_sample=True, top_k=0, temperature=5.0, min_length=12, min_p=0.1)
    with pytest.warns(torch_onnx_q.ExportWarning, match="runs without: min_p"):
        pretrained(model, tmp_path)
    assert json.loads((tmp_path / "genai_config.json").read_text())["search"]["min_length"] == 12
    runner, texts = genai.Model(str(tmp_path)), set()
    for seed in range(4):
        settings = genai.GeneratorParams(runner)
        settings.set_search_options(max_length=12, random_seed=seed)
        generator = genai.Generator(runner, settings)
        generator.append_tokens(np.int32(PROMPTS[1]))
        while not generator.is_done():
            generator.generate_next_token()
        texts.add(tuple(generator.get_sequence(0)))
    assert [len(text) for text in texts] == [12] * 4
