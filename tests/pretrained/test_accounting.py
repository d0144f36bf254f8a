"""Each tensor and setting of a checkpoint reaches the file, is known to change nothing, or is refused by name."""

import json
import pathlib

import pytest
import torch
from safetensors.torch import load_file, save_file

import checkpoints
from architectures import decoder
from folders import SMALL, edited, pretrained, quantized_folder
from torch_onnx_q import ExportError
from torch_onnx_q._cli import main

pytestmark = pytest.mark.libraries


def with_settings(folder, **settings):
    own = json.loads((folder / "config.json").read_text())["quantization_config"]
    return edited(folder, quantization_config=own | settings)


def with_tensor(folder, name, tensor):
    save_file(load_file(folder / "model.safetensors") | {name: tensor}, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_file(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    return folder


def transform(location):
    group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
    return {"transform_config": {"config_groups": {"R": group}}}


def of(model, scheme="W4A16"):
    return pathlib.Path(checkpoints.compressed_tensors(scheme, model=model).name_or_path)


def gptq():
    return pathlib.Path(checkpoints.packed("gptq").name_or_path)


def with_own_llama():
    folder = with_file(quantized_folder(), "own.py", "raise SystemExit")
    return edited(folder, auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})


REFUSED = {
    "layers beyond the count": (
        lambda: edited(of(decoder(hidden_size=128, intermediate_size=128)), num_hidden_layers=1),
        r"not read.*layers\.1",
    ),
    "a stray tensor": (lambda: with_tensor(quantized_folder(), "model.smoothing", torch.ones(128)), "smoothing"),
    "a bias": (lambda: with_tensor(quantized_folder(), "lm_head.bias", torch.ones(48)), "lm_head.bias"),
    "quantized activations": (lambda: with_settings(gptq(), activation={"bits": 8}), "'activation'"),
    "a setting beside the config": (
        lambda: with_file(gptq(), "quantize_config.json", '{"bits": 4, "activation": {"bits": 8}}'),
        "'activation'",
    ),
    "a rotation of another library": (
        lambda: with_settings(gptq(), quant_method="auto-round", rotation="hadamard"),
        "setting 'rotation'",
    ),
    "an unknown setting": (lambda: with_settings(quantized_folder(), shuffle_heads=True), "'shuffle_heads'"),
    "code under a known name": (with_own_llama, "brings its own LlamaForCausalLM"),
    "a trailing comma": (
        lambda: with_file(quantized_folder(), "generation_config.json", '{"eos_token_id": [2, 7],}'),
        "generation_config.json.*line 1",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_loader_would_drop_is_refused(name, tmp_path):
    make, message = REFUSED[name]
    with pytest.raises(ExportError, match=message):
        pretrained(make(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_changes_nothing_is_accepted(tmp_path):
    source = with_settings(quantized_folder(), shuffle_heads=False, **transform("weight_input"))
    with_tensor(source, "lm_head.bias", torch.zeros(48))
    assert len(pretrained(source, tmp_path).layers) == checkpoints.LAYERS


def test_end_tokens_behind_a_byte_order_mark_are_kept(tmp_path):
    source = with_file(quantized_folder(), "generation_config.json", '\ufeff{"eos_token_id": [2, 7]}\r\n')
    pretrained(source, tmp_path, verify=False)
    assert json.loads((tmp_path / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 7]
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [2, 7]


def stored(kind, seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    config = kind.config_class(vocab_size=50, **(sizes if "T5" in kind.__name__ else SMALL))
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return str(
        checkpoints.published(kind.from_pretrained(checkpoints.published(kind(config)), quantization_config=settings))
    )


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertModel", "T5ForConditionalGeneration"])
def test_a_stored_folder_is_verified_against_its_checkpoint(name, target, tmp_path):
    import transformers

    source, other = (stored(getattr(transformers, name), seed) for seed in (0, 1))
    pretrained(source, tmp_path, target, verify=False)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert [main(["verify", each, str(tmp_path)]) for each in (source, other)] == [0, 3]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
