"""Times chat models in onnxruntime-genai, from our folder and from that of its own builder.

python tools/chat_benchmark.py [--rounds 6] [smollm] [qwen3] [gemma2] [hybrid] [delta] [mixture] [experts]
"""

from __future__ import annotations

import argparse
import collections
import functools
import json
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import no_telemetry  # noqa: F401

import numpy as np
import onnx
import onnxruntime_genai as genai
import random_checkpoints
import torch

import torch_onnx_q
import zoo

CONTEXTS, STEPS = (32, 1024), 32


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def build_peer(folder: pathlib.Path, source: str = zoo.LANGUAGE_MODEL) -> None:
    """Its defaults: groups of 32, int8 activations, and one table for the embedding and the head."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", source, "-p", "int4"]
    places = ["-e", "cpu", "-o", str(folder), "-c", str(folder.with_name("downloads"))]
    subprocess.run(
        [*builder, *places, "--extra_options", "hf_token=false", "exclude_embeds=false"],
        check=True,
        capture_output=True,
    )


def export_times(folder: pathlib.Path) -> tuple[float, float]:
    """Ours, which leaves its files in `folder`, and PyTorch's of the float model. Neither is verified."""
    original, small = zoo.language_model(), torch.nn.Linear(32, 32).eval()
    quantized = zoo.weight_only(original.model, 4)
    # Both exporters import and cache a great deal on their first call.
    torch.onnx.export(small, (torch.ones(2, 32),), verbose=False)
    torch_onnx_q.export(zoo.weight_only(torch.nn.Sequential(small).eval(), 4), (torch.ones(2, 32),), verbose=False)
    with torch_onnx_q.options(target="onnxruntime", exact=False):
        ours = seconds(lambda: torch_onnx_q.export_pretrained(quantized, folder, verify=False, verbose=False))
    settings = {"f": folder.with_name("float.onnx"), "verbose": False, **original.export_settings()}
    return ours, seconds(lambda: torch.onnx.export(original, original.example(2, 3, 4), **settings))


def load(folder: pathlib.Path, threads: int) -> genai.Model:
    session = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}  # Or it would slow the other.
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


def in_turns(calls: list[Callable[[], object]], turn: int) -> list[float]:
    """The seconds of each. Which goes first alternates."""
    order = 1 if turn % 2 else -1
    return [seconds(call) for call in calls[::order]][::order]


def one_round(models: list[genai.Model], context: int, turn: int) -> dict[str, list[list[float]]]:
    generators, length = [], context + STEPS + 2
    for model in models:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(do_sample=False, max_length=length, min_length=length)
        generators.append(genai.Generator(model, settings))
    prompt = in_turns(
        [functools.partial(each.append_tokens, np.arange(100, 100 + context)) for each in generators], turn
    )
    # The first token comes from the prompt's logits.
    _, *steps = (in_turns([each.generate_next_token for each in generators], step) for step in range(STEPS + 1))
    return {"Decoding after": steps, "Prompt of": [prompt]}


def loaded_anew(folders: list[pathlib.Path], threads: int, turn: int) -> list[genai.Model]:
    """Load the folders in an order that alternates, and warm them up. Where the weights land changes their speed."""
    order = 1 if turn % 2 else -1
    models = [load(folder, threads) for folder in folders[::order]][::order]
    one_round(models, CONTEXTS[0], turn)
    return models


def print_times(folders: list[pathlib.Path], rounds: int) -> None:
    """Each ratio is the median over pairs of neighbouring calls."""
    cells = collections.defaultdict(list)
    for threads in (1, 2):
        for context in CONTEXTS:
            results = [one_round(loaded_anew(folders, threads, turn), context, turn) for turn in range(rounds)]
            for name in results[0]:
                ours, peer = np.concatenate([result[name] for result in results]).T
                cells[f"{name} {context:,} tokens"].append(
                    f"{np.median(ours / peer):.2f} ({np.median(ours) * 1e3:,.1f} ms)"
                )
    print("| Time | One thread | Two threads |\n| --- | --- | --- |")
    for name, row in sorted(cells.items(), key=lambda item: item[0][0]):
        print(f"| {name} | {' | '.join(row)} |")


def print_nodes(folders: list[pathlib.Path]) -> None:
    nodes = [len(onnx.load(folder / "model.onnx", load_external_data=False).graph.node) for folder in folders]
    print("\nNodes: {} against {}.".format(*nodes))


def smollm(scratch: pathlib.Path, rounds: int) -> None:
    folders = [scratch / "ours", scratch / "builder"]
    ours, stock = export_times(folders[0])
    build_peer(folders[1])
    print_times(folders, rounds)
    print_nodes(folders)
    print(f"Export: {ours:.1f} s, which is {ours / stock:.2f} of the stock exporter's {stock:.0f} s.")


def exported(checkpoint: pathlib.Path, folder: pathlib.Path, **options: object) -> pathlib.Path:
    with torch_onnx_q.options(**options):
        torch_onnx_q.export_pretrained(checkpoint, folder, verify=False, verbose=False)
    return folder


def of_random_weights(fields: dict[str, object], scratch: pathlib.Path, rounds: int) -> None:
    plain = random_checkpoints.in_float(fields, scratch / "float")
    checkpoint = random_checkpoints.in_4_bits(plain, scratch / "checkpoint")
    folders = [exported(checkpoint, scratch / "ours", target="onnxruntime", exact=False), scratch / "builder"]
    if fields is random_checkpoints.DELTA:  # The builder takes it only with a vision tower, which it leaves out.
        plain = random_checkpoints.in_float(random_checkpoints.SEEING_DELTA, scratch / "seeing")
    build_peer(folders[1], str(plain))
    print_times(folders, rounds)
    print_nodes(folders)


def experts(scratch: pathlib.Path, rounds: int) -> None:
    """Time a token with 40 experts over one with 4, of which two are active either way."""
    checkpoints = []
    for count in (40, 4):
        plain = random_checkpoints.in_float(
            random_checkpoints.MIXTURE | {"num_experts": count}, scratch / f"float{count}"
        )
        checkpoints.append(random_checkpoints.in_4_bits(plain, scratch / f"checkpoint{count}"))
    for target in ("onnxruntime", "onnx"):
        models = [load(exported(each, scratch / f"{target}_{each.name}", target=target), 1) for each in checkpoints]
        many, few = np.concatenate([one_round(models, 32, turn)["Decoding after"] for turn in range(rounds)]).T
        print(f"{target}: {np.median(many / few):.2f} ({np.median(many) * 1e3:,.1f} ms)")


BENCHMARKS = {
    "smollm": smollm,
    "qwen3": functools.partial(of_random_weights, random_checkpoints.QWEN3),
    "gemma2": functools.partial(of_random_weights, random_checkpoints.GEMMA2),
    "hybrid": functools.partial(of_random_weights, random_checkpoints.HYBRID),
    "delta": functools.partial(of_random_weights, random_checkpoints.DELTA),
    "mixture": functools.partial(of_random_weights, random_checkpoints.MIXTURE),
    "experts": experts,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    for name in arguments.names:
        print(f"\n## {name}\n")
        with tempfile.TemporaryDirectory() as scratch:
            BENCHMARKS[name](pathlib.Path(scratch), arguments.rounds)


if __name__ == "__main__":
    main()
