"""GGUF files keep their codes. The judge is transformers, which expands them to floats with the gguf package."""

import json
import shutil

import numpy as np
import pytest
import torch

import gguf_files
from folders import PROMPTS, agreement, in_genai, in_pytorch, pretrained, size
from gguf_files import HALVES, WIDTH, in_floats, shapes, write
from support import File
from torch_onnx_q import ExportError
from torch_onnx_q._cli import main

pytestmark = pytest.mark.libraries
TYPES = [kind for kind in HALVES if kind != "IQ2_XXS"]
TWO_PLANES = ("Q5_0", "Q5_1", "Q8_0", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
LAYER_NORMS = {"blk.0.attn_q_norm.weight": (64,), "blk.0.attn_k_norm.weight": (64,)}


@pytest.mark.parametrize("kind", [*TYPES, "F16", "BF16"])
def test_each_type_is_read_as_the_package_decodes_it(kind):
    import gguf

    from torch_onnx_q._pretrained._checkpoints._gguf._blocks import READERS

    own, stored = gguf.GGMLQuantizationType[kind], gguf_files.blocks(kind, (6, 512), np.random.default_rng(0))
    blocks = torch.from_numpy(stored).view(torch.uint8).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[own][1]))
    assert np.array_equal(READERS[kind]("weight", blocks).compact().values(), gguf.dequantize(stored, own))


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_stays_small_and_runs_packed(kind, tmp_path):
    source = write(tmp_path / "model.gguf", kind, matrices=shapes(tied=True))
    assert len(pretrained(source, tmp_path / "out").layers) >= 8
    file = File(tmp_path / "out/model.onnx")
    assert agreement(tmp_path / "out", in_floats(source)) > 95
    assert size(tmp_path / "out", "*.data") < 1.3 * size(source)
    assert file.kernels["MatMulNBits"] >= 5 * (2 if kind in TWO_PLANES else 1) and file.operators["Gemm"] == 0


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_the_default_target_has_standard_operators(kind, tmp_path):
    source = write(tmp_path / "model.gguf", kind)
    pretrained(source, tmp_path / "out", "onnx")
    assert File(tmp_path / "out/model.onnx").domains == {""}
    assert agreement(tmp_path / "out", in_floats(source)) > 95
    assert size(tmp_path / "out", "*.data") < 1.2 * size(source)


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
ARCHITECTURES = {
    "qwen2": ({"floats": {f"blk.0.attn_{n}.bias": (WIDTH // (1 if n == "q" else 2),) for n in "qkv"}}, {}),
    "qwen3": (
        {"floats": LAYER_NORMS, "settings": YARN},
        {
            "head_dim": 64,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "rope_theta": 500.0,
                "original_max_position_embeddings": 16,
            },
        },
    ),
    "qwen3moe": (
        {
            "matrices": shapes(experts=3),
            "floats": LAYER_NORMS | {"blk.0.ffn_gate_inp.weight": (3, WIDTH)},
            "settings": {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 256}
            | {"expert_shared_feed_forward_length": 0},
        },
        {"head_dim": 64, "moe_intermediate_size": 256},
    ),
    "gemma3": (
        {
            "matrices": shapes(tied=True),
            "floats": LAYER_NORMS | {f"blk.0.post_{n}_norm.weight": (WIDTH,) for n in ("attention", "ffw")},
            "settings": {"attention.sliding_window": 4, "attention.key_length": 64},
        },
        {"query_pre_attn_scalar": 64},
    ),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_architectures(architecture, tmp_path):
    contents, fields = ARCHITECTURES[architecture]
    source = write(tmp_path / "model.gguf", "Q4_0", architecture, **contents)
    pretrained(source, tmp_path / "out")
    assert agreement(tmp_path / "out", in_floats(source, **fields)) > 95
    assert size(tmp_path / "out", "*.data") < 1.3 * size(source)


def test_the_rotary_scaling_of_llama_3_is_applied(tmp_path):
    rope = LLAMA3 | {"original_max_position_embeddings": 16}
    plain = write(tmp_path / "plain.gguf", "Q8_0")
    reference = in_floats(plain, rope_parameters=rope)
    divisors = in_floats(plain).model.rotary_emb.inv_freq / reference.model.rotary_emb.inv_freq
    pretrained(write(tmp_path / "model.gguf", "Q8_0", floats={"rope_freqs.weight": divisors}), tmp_path / "out")
    assert agreement(tmp_path / "out", reference) > 95 > 40 > agreement(tmp_path / "out", in_floats(plain))


def test_the_command_writes_a_folder_that_chats(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    source, folder = write(tmp_path / "small.gguf", "Q4_K"), tmp_path / "small-onnx"
    (tmp_path / "tokenizer.json").write_text("another model's")
    assert main(["export", "small.gguf", "--target", "onnxruntime"]) == 0
    assert main(["verify", "small.gguf", "small-onnx"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "ab 1"}], tokenize=False)
    assert tokenizer.tokenize(text) == ["ab", "Ġ", "1", "<|im_end|>"]
    assert json.loads((folder / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 3]
    reference = in_floats(source, eos_token_id=[2, 3])
    assert in_genai(folder, PROMPTS) == [in_pytorch(reference, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("adds_a_space, tokens", [(True, ["▁", "▁a", "b"]), (False, ["▁a", "b"])])
def test_sentencepiece_adds_its_space_before_one_that_is_there(adds_a_space, tokens, tmp_path):
    import gguf

    from torch_onnx_q._pretrained._checkpoints._gguf._tokenizer import tokenizer_of

    writer = gguf.GGUFWriter(tmp_path / "words.gguf", "llama")
    fields = {"tokenizer_model": "llama", "token_list": ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a"]}
    fields |= {"token_scores": [0.0] * 7, "bos_token_id": 1, "add_space_prefix": adds_a_space}
    for key, value in fields.items():
        getattr(writer, f"add_{key}")(value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert tokenizer_of(str(tmp_path / "words.gguf")).tokenize(" ab") == tokens


def split(folder):
    write(folder / "model.gguf", "Q4_0", split_max_tensors=5)
    return sorted(folder.glob("model-*.gguf"))


def test_any_part_of_a_split_file_stands_for_all(tmp_path):
    pretrained(split(tmp_path)[1], tmp_path / "out")
    assert agreement(tmp_path / "out", in_floats(write(tmp_path / "whole.gguf", "Q4_0"))) > 95


def test_a_file_on_the_hub_is_fetched_alone(tmp_path, monkeypatch):
    import transformers

    asked, source = [], write(tmp_path / "model.gguf", "Q4_0")
    monkeypatch.setattr(transformers.utils, "cached_file", lambda *place, **_: asked.append(place) or str(source))
    pretrained("hf://some/repository/small/model.gguf", tmp_path / "out", verify=False)
    assert asked == [("some/repository", "small/model.gguf")]


def cut(path, share):
    path.write_bytes(path.read_bytes()[: int(share * size(path))])
    return path


def without_a_part(path):
    first, *_, last = split(path.parent)
    last.unlink()
    return first


REFUSED = {
    "another type": (lambda path: write(path, "IQ2_XXS"), "'token_embd.weight' has the GGUF type IQ2_XXS"),
    "floats": (lambda path: write(path, "F16"), "float checkpoint"),
    "another architecture": (lambda path: write(path, "Q4_0", "rwkv7"), "architecture 'rwkv7'"),
    "an unknown setting": (lambda path: write(path, "Q4_0", settings={"logit_scale": 2.0}), "'llama.logit_scale'"),
    "a stray tensor": (lambda path: write(path, "Q4_0", floats={"blk.0.gain": (8,)}), "blk.0.gain"),
    "a missing layer": (lambda path: write(path, "Q4_0", settings={"block_count": 2}), r"lacks.*layers\.1"),
    "another shape": (
        lambda path: write(path, "Q4_0", matrices=shapes() | {"blk.0.ffn_up": (64, WIDTH)}),
        r"up_proj.weight.*\[64, 256\]",
    ),
    "an unknown tokenizer": (lambda path: write(path, "Q4_0", splitting="viking"), "'viking'"),
    "a cut in the weights": (lambda path: cut(write(path, "Q4_0"), 0.5), "cut short"),
    "a cut in the last norm": (lambda path: cut(write(path, "Q4_0"), 0.9995), "cut short"),
    "a cut in the header": (lambda path: cut(write(path, "Q4_0"), 0.002), "cut short"),
    "an empty file": (lambda path: cut(write(path, "Q4_0"), 0), "cut short"),
    "no file": (lambda path: path, "'model.gguf' is not there"),
    "a missing part": (without_a_part, "00003-of-00003.gguf' is not there"),
    "a renamed part": (lambda path: shutil.copy(split(path.parent)[0], path), "one of 3 parts"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_named(name, tmp_path):
    make, message = REFUSED[name]
    with pytest.raises(ExportError, match=message):
        pretrained(make(tmp_path / "model.gguf"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
