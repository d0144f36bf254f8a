"""This module saves a tokenizer so that other libraries read it too. They know the files of transformers 4."""

import json
import pathlib
from typing import TypeAlias

import tokenizers
from transformers import PreTrainedTokenizerBase, ProcessorMixin, Wav2Vec2CTCTokenizer

Tokenizer: TypeAlias = PreTrainedTokenizerBase | ProcessorMixin  # A processor holds one.
_DEFAULTS = ("padding_side", "truncation_side", "model_input_names")


def save_tokenizer(saved: Tokenizer, folder: pathlib.Path) -> None:
    saved.save_pretrained(folder)
    tokenizer = saved.tokenizer if isinstance(saved, ProcessorMixin) else saved
    if not (path := folder / "tokenizer_config.json").exists():
        return
    # Another class, which reads the same files, would have other defaults.
    fields = json.loads(path.read_bytes()) | {name: getattr(tokenizer, name) for name in _DEFAULTS}
    if isinstance(fields.get("extra_special_tokens"), list):
        fields["additional_special_tokens"] = fields.pop("extra_special_tokens")
    if fields.get("tokenizer_class") == "TokenizersBackend":
        fields["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(tokenizer.chat_template, str):  # transformers.js does not look for its own file.
        fields["chat_template"] = tokenizer.chat_template
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False), encoding="utf-8")
    if isinstance(tokenizer, Wav2Vec2CTCTokenizer):
        _of_letters(tokenizer).save(str(folder / "tokenizer.json"))


def _of_letters(own: Wav2Vec2CTCTokenizer) -> tokenizers.Tokenizer:
    """Describe a speech model's alphabet as a tokenizer.json, which is all that transformers.js reads."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(own.get_vocab(), [], unk_token=own.unk_token))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", own.word_delimiter_token)
    tokenizer.decoder = tokenizers.decoders.CTC(own.pad_token, own.word_delimiter_token)
    return tokenizer
