"""These functions make the tokenizer and find the end tokens of a GGUF file, as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

from tokenizers import normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as upstream

from torch_onnx_q._errors import UnusableCheckpoint

# By `tokenizer.ggml.pre`. transformers splits text as GPT-2 does for each name that it does not know.
_AS_GPT2 = ("gpt-2", "phi-2")
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
_SPACE = "\u2581"  # As SentencePiece writes it.
# llama.cpp stops at these too, since a file has room for only a few end tokens.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")


def special_tokens(fields: Mapping[str, Any]) -> dict[str, object]:
    """Return the fields of a config that name tokens."""
    tokens = fields.get("tokenizer.ggml.tokens", ())
    named = [fields.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    found = [*named, *(number for number, token in enumerate(tokens) if token in _ENDS)]
    ends = [number for number in dict.fromkeys(found) if number is not None]
    return {
        "bos_token_id": fields.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": fields.get("tokenizer.ggml.padding_token_id"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }


def tokenizer_of(path: str) -> PreTrainedTokenizerBase:
    architecture, vocabulary, settings = upstream.get_gguf_tokenizer(path)
    backend, _ = upstream.convert_gguf_tokenizer(architecture, vocabulary)
    splitting = vocabulary.get("pre_tokenizer_type")
    if vocabulary["tokenizer_type"] == "gpt2":
        if splitting not in (*upstream.GGUF_PRE_TOKENIZER_SPLITS, *_AS_GPT2, *_DIGITS_FIRST):
            raise UnusableCheckpoint(
                f"The tokenizer of '{path}' splits text as '{splitting}', which is not known. Pass the model's own "
                "tokenizer to export_pretrained(), as tokenizer=."
            )
        if splitting in _DIGITS_FIRST:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        backend.model.ignore_merges = splitting in _WHOLE_WORDS_FIRST
        settings.setdefault("add_bos_token", splitting in _WHOLE_WORDS_FIRST)
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        # SentencePiece adds its space even before one that is there, and Metaspace does not.
        prefix = [normalizers.Prepend(_SPACE)] if vocabulary.get("add_prefix_space", True) else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        backend.pre_tokenizer = None
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
