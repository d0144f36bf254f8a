"""This package is the command line. This module imports no torch, so `--help` and usage errors answer at once."""

import argparse
import functools
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from torch_onnx_q._cli._chat import chat
from torch_onnx_q._cli._failure import USAGE, Failure
from torch_onnx_q._cli._input_spec import parse_input
from torch_onnx_q._options import TARGETS
from torch_onnx_q._text._markdown import printable
from torch_onnx_q._text._paths import HUB
from torch_onnx_q._version import VERSION

_EPILOG = (
    "Exit status: 0 passed, 1 the export failed, 2 wrong usage or an unusable file, 3 the file and the model differ."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}. See '{self.prog} --help'.", USAGE)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-onnx-q", description="Export quantized PyTorch models to ONNX.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"torch-onnx-q {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("export", "write an ONNX file, and verify it"),
        ("analyze", "describe a model and list its unsupported operators"),
        ("verify", "compare an ONNX file or folder with its model"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".", epilog=_EPILOG)
        add = command.add_argument
        kinds = "a TorchScript archive, a .pt2 file, a whole-model pickle, file.py:function or package.module:function"
        checkpoints = f"a checkpoint's folder, a GGUF file, {HUB}organisation/name"
        add("model", help=f"{checkpoints}, {kinds}" if name != "analyze" else kinds)
        if name == "verify":
            add("onnx_file", help="the exported file, or a checkpoint's exported folder")
            add("--provider", help="also run it on this provider of ONNX Runtime, such as cuda")
        if name == "export":
            add("-o", "--output", metavar="PATH", help="the file or the folder to write (default: after the model)")
            add("--quantize", choices=["int4", "int8"], help="quantize a float checkpoint, and measure its loss")
            add("--keep", action="append", default=[], metavar="LAYER",
                help="with --quantize: give a layer or a module more bits; * matches any text")  # fmt: skip
            add("--all-logits", action="store_true", help="of a checkpoint: give the logits of each position")
            add("--no-verify", action="store_true", help="skip verification")
        if name != "analyze":
            add("--reference", metavar="MODEL", help="the float model, to measure the loss against it")
            add("--samples", metavar="PATH", help="of a checkpoint: a text or JSONL file, or a folder, for the loss")
            add("--trust-remote-code", action="store_true", help="run the code that a checkpoint brings")
        specs = "one input, such as x:batch=2,3,224,224, ids:1x128:long or the number rate=16000"
        add("--input", action="append", default=[], metavar="NAME:DIMS[:DTYPE]", dest="specs",
            help=f"{specs}; a named axis is dynamic")  # fmt: skip
        add("--inputs", metavar="FILE", help="real samples, from a .npz, .npy, .safetensors or .pt file")
        add("--allow-pickle", action="store_true", help="load pickles, which runs any code that they hold")
        add(
            "--engine",
            choices=["x86", "fbgemm", "onednn", "qnnpack"],
            help="the quantized engine to load weights under",
        )
        if name != "verify":
            add("--target", choices=TARGETS, default="onnx", help="default: onnx")
            add("--inexact", action="store_true", help="allow faster forms that round activations another way")
            storage = functools.partial(
                command.add_mutually_exclusive_group().add_argument, dest="uint8_weights", default=None
            )
            storage("--uint8-weights", action="store_true", help="store uint8 weights, which no x86 CPU saturates")
            storage("--int8-weights", action="store_false", help="store int8 weights, for CPUs with VNNI only")
            add("--expose-state", action=argparse.BooleanOptionalAction,
                help="make state in attributes an input and an output, or else freeze it")  # fmt: skip
            add("--opset", type=int, help="the ONNX opset (default: PyTorch's)")
        add(
            "--report",
            nargs="?",
            const="",
            metavar="FOLDER",
            help="write a Markdown report (default: beside the output)",
        )
        add("--debug", action="store_true", help="log each pass and each fallback on standard error")
        add("--json", action="store_true", help="print the result as JSON, and nothing else, on standard output")
    chatting = commands.add_parser(
        "chat", help="chat with an exported folder", description="Chat in onnxruntime-genai."
    )
    chatting.add_argument("folder", help="the folder that an export wrote")
    chatting.add_argument("message", nargs="?", help="answer this and end (default: read messages from standard input)")
    chatting.add_argument("--max-tokens", type=int, default=512, metavar="N", help="of one answer (default: 512)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        request = _parser().parse_args(arguments)
        if request.command == "chat":
            return chat(request.folder, request.message, request.max_tokens)
        request.specs = [parse_input(text) for text in request.specs]
        return importlib.import_module("torch_onnx_q._cli._commands").run(request)
    except Failure as failure:
        print(printable(f"torch-onnx-q: {failure}"), file=sys.stderr)
        return failure.status
    except KeyboardInterrupt:
        print("torch-onnx-q: interrupted.", file=sys.stderr)
        return 130
