"""Times SmolLM2 at 4 bits in onnxruntime-genai, from our folder, and in llama.cpp as Q4_0.

python tools/llama_benchmark.py [--rounds 5]

llama-cpp-python must be built for this CPU, as `tox -e chat` does. A general build decodes many times more slowly.
Both are given their tokens, and neither samples.
"""

import argparse
import collections
import ctypes
import functools
import json
import pathlib
import tempfile
from collections.abc import Callable

import no_telemetry  # noqa: F401

import gguf
import llama_cpp
import numpy as np
import onnxruntime_genai as genai
from chat_benchmark import CONTEXTS, STEPS, in_turns, load

import torch_onnx_q
import zoo

Feed = Callable[[list[int]], object]  # It appends tokens to a text, and computes the last one's logits.
LENGTH = max(CONTEXTS) + 2 * STEPS


def write_gguf(model: object, path: pathlib.Path) -> None:
    """Write the float weights. Queries and keys keep the order of transformers, which changes no time."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def as_q4_0(source: pathlib.Path, path: pathlib.Path, is_pure: bool) -> pathlib.Path:
    """Quantize with llama.cpp. Unless `is_pure`, the head keeps 8 bits, as in the files that people share."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, is_pure
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantize {source}.")
    return path


def texts_in_llama_cpp(path: pathlib.Path, threads: int) -> Callable[[], Feed]:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = LENGTH, threads, threads
    context = llama_cpp.llama_init_from_model(model, settings)

    def feed(tokens: list[int]) -> None:
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp cannot decode.")

    def new_text() -> Feed:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        return feed

    return new_text


def texts_in_genai(folder: pathlib.Path, threads: int) -> Callable[[], Feed]:
    model = load(folder, threads)
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=LENGTH)
    return lambda: genai.Generator(model, settings).append_tokens


def one_round(runtimes: list[Callable[[], Feed]], context: int, turn: int) -> dict[str, list[list[float]]]:
    """Each runtime makes its steps in a row, as in a chat, so that its weights stay in the CPU's cache."""
    feeds = [new_text() for new_text in runtimes]

    def decode(feed: Feed) -> None:
        for step in range(STEPS):
            feed([100 + step])

    prompt = in_turns([functools.partial(feed, list(range(100, 100 + context))) for feed in feeds], turn)
    steps = in_turns([functools.partial(decode, feed) for feed in feeds], turn)
    return {"Decoding after": [seconds / STEPS for seconds in steps], "Prompt of": prompt}


def print_times(folder: pathlib.Path, files: list[pathlib.Path], rounds: int) -> None:
    cells = collections.defaultdict(list)
    for threads in (1, 2):
        runtimes = [texts_in_genai(folder, threads), *(texts_in_llama_cpp(file, threads) for file in files)]
        for context in CONTEXTS:
            results = [one_round(runtimes, context, turn) for turn in range(rounds)]
            for name in results[0]:
                ours, *peers = np.array([result[name] for result in results]).T
                ratios = ", ".join(f"{np.median(ours / peer):.2f}" for peer in peers)
                cells[f"{name} {context:,} tokens"].append(f"{ratios} ({np.median(ours) * 1e3:,.1f} ms)")
    print("| Over Q4_0, then over that with a 4-bit head | One thread | Two threads |\n| --- | --- | --- |")
    for name, row in sorted(cells.items(), key=lambda item: item[0][0]):
        print(f"| {name} | {' | '.join(row)} |")


def print_profile(folder: pathlib.Path, context: int) -> None:
    """Print each operator's share of the steps after a prompt."""
    config, prefix = genai.Config(str(folder)), folder / f"profile{context}"
    session = {"intra_op_num_threads": 1, "enable_profiling": str(prefix)}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    settings = genai.GeneratorParams(model := genai.Model(config))
    settings.set_search_options(max_length=LENGTH)
    generator = genai.Generator(model, settings)
    for tokens in (range(100, 100 + context), *[[100]] * STEPS):
        generator.append_tokens(list(tokens))
    del generator, settings, model  # That writes the profile.
    events = json.loads(next(folder.glob(f"{prefix.name}_*")).read_bytes())
    start = [event["ts"] for event in events if event["name"] == "model_run"][1]
    times = collections.Counter[str]()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= start:
            times[event["args"]["op_name"]] += event["dur"]
    shares = ", ".join(f"{name} {time / times.total():.0%}" for name, time in times.most_common(6))
    print(f"Decoding after {context:,} tokens: {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    llama_cpp.llama_log_set(quiet := llama_cpp.llama_log_callback(lambda *_: None), None)
    with tempfile.TemporaryDirectory() as name:
        scratch, model = pathlib.Path(name), zoo.language_model().model
        with torch_onnx_q.options(target="onnxruntime", exact=False):
            torch_onnx_q.export_pretrained(zoo.weight_only(model, 4), scratch / "ours", verify=False, verbose=False)
        write_gguf(model, plain := scratch / "float.gguf")
        files = [as_q4_0(plain, scratch / f"{is_pure}.gguf", is_pure) for is_pure in (False, True)]
        print_times(scratch / "ours", files, rounds)
        for context in CONTEXTS:
            print_profile(scratch / "ours", context)
    del quiet  # llama.cpp calls it until here.


if __name__ == "__main__":
    main()
