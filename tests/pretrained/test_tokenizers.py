"""A folder's tokenizer in the libraries that read such folders. The judge is the tokenizer that was given."""

import json

import pytest

import zoo
from architectures import decoder, int4
from folders import pretrained

pytestmark = pytest.mark.libraries
TEXT = "Hello, wörld! It's 2024, and WE'LL see:\n\n  3.14\there 你好"
OF_LFM = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"


def tokenizer_of(kind):
    import tokenizers
    import transformers

    smol = transformers.AutoTokenizer.from_pretrained(zoo.LANGUAGE_MODEL)
    settings = {"chat_template": smol.chat_template, "extra_special_tokens": ["<|im_start|>"]}
    if kind == "by its rules alone":
        split = tokenizers.pre_tokenizers
        rules = [split.Split(tokenizers.Regex(OF_LFM), "isolated"), split.ByteLevel(False, use_regex=False)]
        smol.backend_tokenizer.pre_tokenizer = split.Sequence(rules)
        return transformers.TokenizersBackend(tokenizer_object=smol.backend_tokenizer, **settings)
    stored = json.loads(smol.backend_tokenizer.to_str())["model"]
    return getattr(transformers, kind)(vocab=stored["vocab"], merges=list(map(tuple, stored["merges"])), **settings)


@pytest.mark.parametrize("kind", ["Qwen3_5Tokenizer", "by its rules alone"])
def test_genai_and_transformers_read_a_decoders_tokenizer(kind, tmp_path):
    import onnxruntime_genai as genai
    import transformers

    tokenizer = tokenizer_of(kind)
    pretrained(int4(decoder(num_hidden_layers=1)), tmp_path, tokenizer=tokenizer, verify=False)
    expected = tokenizer(TEXT)["input_ids"]
    assert genai.Tokenizer(genai.Model(str(tmp_path))).encode(TEXT).tolist() == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT)["input_ids"] == expected
    # transformers 4, which optimum needs, fails on the newer name. transformers.js reads no other template.
    fields = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (fields["additional_special_tokens"], fields["chat_template"]) == (["<|im_start|>"], tokenizer.chat_template)
    assert "extra_special_tokens" not in fields


def test_a_speech_models_alphabet_gets_the_file_that_transformers_js_reads(tmp_path):
    import tokenizers
    import transformers

    from torch_onnx_q._pretrained._tokenizers import save_tokenizer

    (tmp_path / "letters.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "L": 4}))
    own, frames = transformers.Wav2Vec2CTCTokenizer(tmp_path / "letters.json"), [3, 3, 2, 0, 3, 4, 4, 0, 4]
    save_tokenizer(own, tmp_path / "out")
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).decode(frames) == own.decode(frames)
