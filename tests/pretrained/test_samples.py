"""The files of samples, as people save them."""

import json

import numpy as np
import pytest

import torch_onnx_q
from architectures import decoder

pytestmark = pytest.mark.libraries
TEXTS = ["Café au lait.", "Two\u2028parts, one line."]


def read(source, model=None):
    from torch_onnx_q._pretrained._samples import read_samples

    return read_samples(source, model or decoder()).found


def listener():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "conv_dim": [8] * 7}
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_line_ends_and_a_byte_order_mark_change_nothing(end, encoding, tmp_path):
    (tmp_path / "a.TXT").write_bytes(end.join([*TEXTS, ""]).encode(encoding))
    lines = [json.dumps(each, ensure_ascii=False) for each in (TEXTS[0], {"text": TEXTS[1], "label": 1})]
    (tmp_path / "b.jsonl").write_bytes(end.join(lines).encode(encoding))
    (tmp_path / "._a.txt").write_bytes(b"\0\5\xff")  # As macOS leaves it.
    assert [sample.text for sample in read(tmp_path)] == TEXTS * 2


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        *(("a.txt", TEXTS[0].encode(encoding), "not text in UTF-8") for encoding in ("utf-16", "cp1252")),
        ("a.txt", "plain".encode("utf-16-le"), "not text in UTF-8"),
        ("a.txt", b" \n", "holds nothing"),
        ("a.jsonl", b'"one"\n{"text": ', "Line 2 .* is not JSON"),
        ("a.jsonl", b'{"prompt": "one"}', 'Give it a "text"'),
    ],
)
def test_a_bad_file_is_named(name, contents, cause, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(torch_onnx_q.ExportError, match=cause):
        read(tmp_path / name)


def test_a_sound_gets_the_models_rate_and_one_channel(tmp_path):
    import soundfile

    tone = np.sin(np.arange(44_100) / 44_100 * 2 * np.pi * 440) / 2
    soundfile.write(tmp_path / "tone.flac", np.stack([tone, tone], 1), 44_100)
    (tmp_path / "list.jsonl").write_text('{"audio": "tone.flac"}')
    (sample,) = read(tmp_path / "list.jsonl", listener())
    assert sample.sound(16_000).shape == (16_000,) and np.abs(np.fft.rfft(sample.sound(16_000))).argmax() == 440
    (tmp_path / "tone.flac").write_text("no sound")
    with pytest.raises(torch_onnx_q.ExportError, match="cannot be read as a sound"):
        read(tmp_path, listener())
