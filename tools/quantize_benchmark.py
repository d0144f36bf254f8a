"""Quantizes three real models by `quantize=`, and measures them apart from the product's own figures.

python tools/quantize_benchmark.py [--rounds 9]

The texts are from Python's reference manual, and the speech has other sentences than the built-in samples.
None of them chose a recipe.
"""

import argparse
import pathlib
import re
import tempfile
from collections.abc import Iterator
from pydoc_data.topics import topics

import no_telemetry  # noqa: F401

import chat_benchmark
import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
from speech import spoken, transcribed

import torch_onnx_q
import zoo

EMBEDDER, LISTENER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
TOPICS, WINDOW = ("objects", "execmodel", "exceptions", "import", "naming", "truth", "conversions", "numbers"), 128
PHONEMES = (
    "ðə tʃˈɪldɹən plˈeɪd ɪnðə ɡˈɑːɹdən ˈɔːl ˌæftɚnˈuːn.",  # noqa: RUF001
    "plˈiːz klˈoʊs ðə wˈɪndoʊ bᵻfˌoːɹ juː lˈiːv ðə ɹˈuːm.",  # noqa: RUF001
    "ˌaʊɚ tɹˈeɪn wʌz lˈeɪt bɪkˈʌz ʌvðə hˈɛvi snˈoʊ.",  # noqa: RUF001
    "hiː kˈʊkt ɐ sˈɪmpəl dˈɪnɚ fɔːɹ hɪz fɹˈɛndz.",  # noqa: RUF001
)


def texts() -> list[str]:
    return [" ".join(re.sub(r"[*=]{3,}", "", topics[name]).split()) for name in TOPICS]


def megabytes(folder: pathlib.Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def quantized(name: str, folder: pathlib.Path, bits: str, **options: object) -> pathlib.Path:
    with torch_onnx_q.options(**options):
        torch_onnx_q.export_pretrained(f"hf://{name}", folder, quantize=bits, verify=False, verbose=False)
    return folder


def logits_after_each(model: genai.Model, tokens: list[int]) -> Iterator[np.ndarray]:
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(tokens) + 1)
    generator = genai.Generator(model, settings)
    for token in tokens:
        generator.append_tokens([token])
        yield generator.get_logits()[0, -1].copy()


@torch.no_grad()
def divergence(folder: pathlib.Path) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(zoo.LANGUAGE_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(zoo.LANGUAGE_MODEL)
    tokens = torch.tensor([each[:WINDOW] for each in tokenizer(texts()).input_ids if len(each) >= WINDOW])
    chat = genai.Model(str(folder))
    actual = np.stack([list(logits_after_each(chat, row)) for row in tokens.tolist()])
    expected = model(tokens).logits.log_softmax(-1)
    return (expected.exp() * (expected - torch.tensor(actual).log_softmax(-1))).sum(-1).mean().item()


def decoding_ratio(folders: list[pathlib.Path], turn: int) -> float:
    models = chat_benchmark.loaded_anew(folders, 1, turn)
    ours, peer = np.array(chat_benchmark.one_round(models, 32, turn)["Decoding after"]).T
    return float(np.median(ours / peer))


def decoder(scratch: pathlib.Path, rounds: int) -> None:
    folders = [quantized(zoo.LANGUAGE_MODEL, scratch / "chat", "int4", target="onnxruntime", exact=False)]
    chat_benchmark.build_peer(builder := scratch / "builder")
    folders.append(builder)
    ratios = [decoding_ratio(folders, turn) for turn in range(rounds)]
    for name, (ours, peer) in {"KL divergence": map(divergence, folders), "MB": map(megabytes, folders)}.items():
        print(f"SmolLM2, {name}: {ours:.3f}, which is {ours / peer:.2f} of the builder's {peer:.3f}")
    print(
        f"SmolLM2, decoding time: {np.median(ratios):.2f} of the builder's, from {min(ratios):.2f} to {max(ratios):.2f}"
    )


def embedder(scratch: pathlib.Path) -> None:
    import onnxruntime
    from sentence_transformers import SentenceTransformer

    folder, model = quantized(EMBEDDER, scratch / "embedder", "int8"), SentenceTransformer(EMBEDDER, device="cpu")
    sentences = [sentence for text in texts() for sentence in re.split(r"(?<=\.) ", text)[:25]]
    session = onnxruntime.InferenceSession(folder / "onnx" / "model.onnx")

    def vectors(batch: list[str]) -> np.ndarray:
        inputs = model.tokenizer(batch, padding=True, truncation=True, return_tensors="np")
        return session.run(["sentence_embedding"], dict(inputs))[0]

    alone = np.concatenate([vectors([sentence]) for sentence in sentences])
    print(f"MiniLM: {megabytes(folder):.1f} MB, and over {len(sentences)} sentences a lowest cosine of", end=" ")
    print(f"{(alone * model.encode(sentences)).sum(1).min():.4f} to float,", end=" ")
    print(f"and of {(alone * vectors(sentences)).sum(1).min():.6f} to the same in a batch")


def listener(scratch: pathlib.Path) -> None:
    folder = quantized(LISTENER, scratch / "listener", "int8")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(LISTENER)
    processor, same = transformers.AutoProcessor.from_pretrained(LISTENER), 0
    for sound in map(spoken, PHONEMES):
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        (expected,) = processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)
        same += transcribed(folder, sound) == expected
    print(f"Whisper: {megabytes(folder):.1f} MB, and the float model's text for {same} of {len(PHONEMES)} sentences")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        embedder(pathlib.Path(name))
        listener(pathlib.Path(name))
        decoder(pathlib.Path(name), rounds)
