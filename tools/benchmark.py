"""Times our files beside their peers, interleaved in one run, and prints the tables of docs/performance.md.

python tools/benchmark.py [MODEL ...] [--json results.json] [--chart chart.svg]
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import json
import logging
import os
import pathlib
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import no_telemetry  # noqa: F401

import onnx
import torch
from onnxruntime import quantization as ort_quantization
from torch import nn
from torch.ao.quantization import quantize_dynamic

import measuring
import torch_onnx_q
import zoo

OURS = {
    "default": {},
    "onnxruntime": {"target": "onnxruntime"},
    "inexact": {"target": "onnxruntime", "exact": False},
    "openvino": {"target": "openvino"},
}
RATIOS = [("default", "pytorch"), ("default", "float"), ("onnxruntime", "quantizer"), ("inexact", "quantizer")]


@dataclasses.dataclass
class Case:
    original: nn.Module
    quantized: nn.Module
    args: tuple[Any, ...]
    requantize: Callable[[pathlib.Path, pathlib.Path], None]  # ONNX Runtime's quantizer, on the float file.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    skipped: tuple[str, ...] = ()


def dynamic_peer(source: pathlib.Path, target: pathlib.Path) -> None:
    model = onnx.load(source)
    del model.graph.value_info[:]  # The quantizer transposes Gemm weights, and trips over their recorded shapes.
    ort_quantization.quantize_dynamic(
        model, target, op_types_to_quantize=["MatMul"], weight_type=ort_quantization.QuantType.QInt8
    )


def static_peer(batch: torch.Tensor) -> Callable[[pathlib.Path, pathlib.Path], None]:
    def requantize(source: pathlib.Path, target: pathlib.Path) -> None:
        name = onnx.load(source, load_external_data=False).graph.input[0].name
        feeds = iter({name: image[None].numpy()} for image in batch)
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        types = {"activation_type": ort_quantization.QuantType.QUInt8, "weight_type": ort_quantization.QuantType.QInt8}
        ort_quantization.quantize_static(source, target, reader, per_channel=True, **types)

    return requantize


def int4_peer(source: pathlib.Path, target: pathlib.Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target), use_external_data_format=True)


def speech(frames: int) -> Case:
    model, args = zoo.SpeechModel().eval(), (torch.randn(1, 480 * (frames + 1)),)
    return Case(model, zoo.fx_dynamic(model, args), args, dynamic_peer)


def lstm() -> Case:
    model = zoo.Lstm().eval()
    return Case(model, quantize_dynamic(model), (torch.randn(100, 1, 256),), dynamic_peer)


def text(name: str, kind: str) -> Case:
    import transformers

    model = zoo.FirstOutput(getattr(transformers, kind).from_pretrained(name)).eval()
    words = "The film starts slowly, but its last hour is as good as anything I have seen this year. " * 8
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        words, max_length=128, truncation=True, return_tensors="pt"
    )
    return Case(model, quantize_dynamic(model), (tokens["input_ids"], tokens["attention_mask"]), dynamic_peer)


def static(model: nn.Module, flow: str) -> Case:
    batch = zoo.images(8)
    quantized = zoo.fx_static(model, batch) if flow == "fx" else zoo.pt2e(model, batch, zoo.quantizer(flow))
    return Case(model, quantized, (zoo.images(1),), static_peer(batch))


def one_row() -> Case:
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).eval()
    return Case(model, zoo.weight_only(model, 8), (torch.randn(1, 2048),), dynamic_peer, skipped=("legacy",))


def language_model(bits: int) -> Case:
    """One new token after 32."""
    model = zoo.language_model()
    with torch.no_grad():
        past = model(*model.example(1, 32, 0))[1]
    args = (torch.tensor([[500]]), past)
    settings = model.export_settings() | {"args": model.example(2, 3, 4)}
    return Case(model, zoo.weight_only(model, bits), args, int4_peer, settings, skipped=("legacy", "openvino"))


CASES: dict[str, Callable[[], Case]] = {
    "speech-1": lambda: speech(1),
    "speech-100": lambda: speech(100),
    "lstm": lstm,
    "minilm": lambda: text(zoo.MINILM, "AutoModel"),
    "distilbert": lambda: text(zoo.DISTILBERT, "AutoModelForSequenceClassification"),
    "resnet-fx": lambda: static(zoo.classifier(), "fx"),
    "resnet-xnnpack": lambda: static(zoo.classifier(), "xnnpack"),
    "resnet-x86": lambda: static(zoo.classifier(), "x86"),
    "mobilenet-fx": lambda: static(zoo.classifier(zoo.MOBILENET), "fx"),
    "mobilenet-xnnpack": lambda: static(zoo.classifier(zoo.MOBILENET), "xnnpack"),
    "efficientnet-fx": lambda: static(zoo.classifier(zoo.EFFICIENTNET), "fx"),
    "unet-xnnpack": lambda: static(zoo.UNet().eval(), "xnnpack"),
    "int8-row": one_row,
    "smollm-int4": lambda: language_model(4),
}


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """At the level of the file descriptor, because the old exporter prints its graph from C++."""
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)


def write_files(case: Case, folder: pathlib.Path) -> tuple[dict[str, pathlib.Path], dict[str, float]]:
    settings = {"args": case.args, **case.settings, "verbose": False}

    def ours(options: dict[str, Any], path: pathlib.Path) -> None:
        with torch_onnx_q.options(**options):
            torch_onnx_q.export(case.quantized, f=path, **settings)

    writers: dict[str, Callable[[pathlib.Path], Any]] = {
        "float": lambda path: torch.onnx.export(case.original, f=path, **settings),
        "quantizer": lambda path: case.requantize(folder / "float.onnx", path),
        "legacy": lambda path: torch.onnx.export(case.quantized, case.args, path, dynamo=False),
        **{name: lambda path, options=options: ours(options, path) for name, options in OURS.items()},  # type: ignore
    }
    files, seconds = {}, {}
    for name, write in writers.items():
        gc.collect()
        start, path = time.perf_counter(), folder / f"{name}.onnx"
        # The old exporter fails on most of these models, and loudly.
        quietly = contextlib.suppress(Exception) if name == "legacy" else contextlib.nullcontext()
        with quietly, silenced():
            if name not in case.skipped:
                write(path)
                seconds[name] = time.perf_counter() - start
                measuring.onnxruntime_runner(path, case.args, 1)()
                files[name] = path
    return files, seconds


def measure(case: Case, rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        files, seconds = write_files(case, pathlib.Path(folder))
        sizes = {
            name: sum(part.stat().st_size for part in path.parent.glob(f"{path.name}*")) for name, path in files.items()
        }
        result: dict[str, Any] = {"export_seconds": seconds, "bytes": sizes, "times": {}}
        for threads in (1, 2):
            torch.set_num_threads(threads)
            runners = {"pytorch": measuring.pytorch_runner(case.quantized, case.args)}
            for name, path in files.items():
                runner = measuring.openvino_runner if name == "openvino" else measuring.onnxruntime_runner
                runners[name] = runner(path, case.args, threads)
            if "openvino" in files:
                runners["openvino float"] = measuring.openvino_runner(files["float"], case.args, threads)
            result["times"][str(threads)] = measuring.interleaved_times(runners, rounds)
        references = runners["pytorch"](), measuring.pytorch_runner(case.original, case.args)()
        result["agreement"] = {name: [measuring.sqnr(r, run()) for r in references] for name, run in runners.items()}
    return result


def print_tables(results: dict[str, Any]) -> None:
    def table(header: list[str], rows: list[list[str]]) -> None:
        print("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), end="\n\n")

    def ratios(result: dict[str, Any], a: str, b: str) -> str:
        return (
            " / ".join(f"{times[a] / times[b]:.2f}" for times in result["times"].values())
            if a in result["agreement"]
            else "-"
        )

    pairs = [*RATIOS, ("openvino", "openvino float")]
    table(
        ["Model", *(f"{a} : {b}" for a, b in pairs)],
        [[name, *(ratios(r, *pair) for pair in pairs)] for name, r in results.items()],
    )

    def cell(result: dict[str, Any], name: str) -> str:
        if name not in result["agreement"]:
            return "-"
        times = " / ".join(f"{times[name] * 1e3:.3g}" for times in result["times"].values())
        return "{} ms<br>{:.0f}, {:.0f} dB".format(times, *result["agreement"][name])

    columns = ["pytorch", "float", "legacy", "quantizer", *OURS]
    table(["Model", *columns], [[name, *(cell(r, column) for column in columns)] for name, r in results.items()])

    def share(figures: dict[str, float], name: str) -> str:
        return f"{figures[name] / figures['float']:.2f}"

    table(
        ["Model", "Export, s", "Export : stock export of the float model", "Size : float file", "The same, inexact"],
        [
            [
                name,
                f"{r['export_seconds']['default']:.1f}",
                share(r["export_seconds"], "default"),
                share(r["bytes"], "default"),
                share(r["bytes"], "inexact"),
            ]
            for name, r in results.items()
        ],
    )


def draw_chart(results: dict[str, Any], path: str) -> None:
    from matplotlib import pyplot

    bars = {"float": "#bbbbbb", "quantizer": "#e69f00", "default": "#0072b2", "inexact": "#56b4e9"}
    labels = {
        "float": "float file",
        "quantizer": "ONNX Runtime's quantizer",
        "default": "torch_onnx_q",
        "inexact": "torch_onnx_q, onnxruntime, exact=False",
    }
    figure, axes = pyplot.subplots(figsize=(11, 4.5), layout="constrained")
    for offset, (name, colour) in enumerate(bars.items()):
        heights = [r["times"]["1"][name] / r["times"]["1"]["pytorch"] for r in results.values()]
        axes.bar(
            [index + 0.2 * offset - 0.3 for index in range(len(results))],
            heights,
            0.2,
            color=colour,
            label=labels[name],
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results), rotation=25, ha="right")
    axes.set_ylabel("Time, PyTorch quantized = 1 (one thread)")
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", help="also write the raw figures here")
    parser.add_argument("--chart", help="also draw a chart here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    measure(speech(1), rounds=1)  # Both exporters import and cache a great deal on their first call.
    results = {}
    for name in arguments.models or CASES:
        torch.manual_seed(0)
        results[name] = measure(CASES[name](), arguments.rounds)
    print(measuring.machine(), end="\n\n")
    print_tables(results)
    if arguments.json:
        pathlib.Path(arguments.json).write_text(json.dumps(results, indent=1))
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
