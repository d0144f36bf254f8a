"""The command `chat` talks to an exported decoder in onnxruntime-genai. It does not import torch."""

import importlib.util
import json
import os
import pathlib
import sys
from collections.abc import Iterator, Mapping, Sequence

from torch_onnx_q._cli._failure import EXPORT_FAILED, PASSED, Failure
from torch_onnx_q._text._markdown import printable


class _Speaker:
    def __init__(self, folder: pathlib.Path, most_tokens: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        self._genai, self._most_tokens, self._model = genai, most_tokens, genai.Model(str(folder))
        self._tokenizer = genai.Tokenizer(self._model)
        self._context = json.loads((folder / "genai_config.json").read_bytes())["model"]["context_length"]
        self._has_template = (folder / "chat_template.jinja").is_file()
        if not self._has_template:  # A template brings the start token itself.
            self._tokenizer.update_options(add_special_tokens="true")

    def answer(self, messages: Sequence[Mapping[str, str]]) -> Iterator[str]:
        """Yield the answer piece by piece. A model without a chat template continues the last message."""
        prompt = messages[-1]["content"]
        if self._has_template:
            prompt = self._tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)
        tokens = self._tokenizer.encode(prompt)
        if len(tokens) >= self._context:
            raise Failure(f"The chat has grown past the model's {self._context} tokens. Start a new one.")
        settings = self._genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=min(len(tokens) + self._most_tokens, self._context))
        generator, stream = self._genai.Generator(self._model, settings), self._tokenizer.create_stream()
        generator.append_tokens(tokens)
        shown = len(tokens)
        while not generator.is_done():
            generator.generate_next_token()
            new = generator.get_sequence(0)[shown:]
            shown += len(new)
            yield from map(stream.decode, new)


def chat(name: str, message: str | None, most_tokens: int) -> int:
    folder = pathlib.Path(name)
    if not all((folder / file).is_file() for file in ("genai_config.json", "model.onnx", "tokenizer.json")):
        raise Failure(
            f"{name}: this is no decoder with a tokenizer and a genai_config.json. Give the folder that 'export' wrote "
            "for a model that onnxruntime-genai runs."
        )
    if most_tokens < 1:
        raise Failure("--max-tokens must be at least 1.")
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise Failure("A chat needs onnxruntime-genai, which is not installed. Run: pip install onnxruntime-genai")
    messages: list[dict[str, str]] = []
    try:
        speaker = _Speaker(folder, most_tokens)
        for text in filter(str.strip, _typed_lines() if message is None else [message]):
            messages.append({"role": "user", "content": text.strip()})
            answer = ""
            for piece in speaker.answer(messages):
                print(printable(piece.expandtabs(4)), end="", flush=True)
                answer += piece
            print()
            messages.append({"role": "assistant", "content": answer})
    except RuntimeError as error:
        raise Failure(f"{name}: onnxruntime-genai fails on it. {error}", EXPORT_FAILED) from None
    return PASSED


def _typed_lines() -> Iterator[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line
