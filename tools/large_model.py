"""The time and the peak memory to export and verify a Llama with random weights, by the command.

python tools/large_model.py [w4a16 | fp8 | gguf | experts] [LAYERS]

With 32 layers it has 7 billion weights. `experts` is a Mixtral in W4A16, with 0.6 billion in each layer.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import no_telemetry  # noqa: F401

import numpy as np
import psutil
import torch
import transformers
from safetensors.torch import save_file

WIDTH, INNER, VOCABULARY, GROUP = 4096, 11008, 32000, 128
LINEAR = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
}
VERIFYING = r"\] (?:ONNX checker|ONNX Runtime|accuracy|tokens) +ok +([\d.]+) s"
SCHEME = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}}


GGUF_NAMES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
Parts = dict[str, torch.Tensor]


def write_folder(
    folder: pathlib.Path, layers: int, parts_of: Callable[[int, int], Parts], settings: dict, experts: int = 0
) -> None:
    linear = {name: shape for name, shape in LINEAR.items() if not (experts and name.startswith("mlp"))}
    for expert in range(experts):
        shapes = {"w1": (INNER, WIDTH), "w2": (WIDTH, INNER), "w3": (INNER, WIDTH)}
        linear |= {f"block_sparse_moe.experts.{expert}.{name}": shape for name, shape in shapes.items()}
    tensors = {f"{name}.weight": torch.randn(VOCABULARY, WIDTH) / 50 for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.ones(WIDTH)
        if experts:
            tensors[f"model.layers.{layer}.block_sparse_moe.gate.weight"] = torch.randn(experts, WIDTH) / 50
        for name, shape in linear.items():
            tensors |= {f"model.layers.{layer}.{name}.{part}": tensor for part, tensor in parts_of(*shape).items()}
    fields = {"architectures": ["LlamaForCausalLM"], "dtype": "float32", "quantization_config": settings}
    if experts:
        fields |= {"architectures": ["MixtralForCausalLM"], "num_local_experts": experts, "num_key_value_heads": 32}
    kind = transformers.MixtralConfig if experts else transformers.LlamaConfig
    kind(num_hidden_layers=layers, intermediate_size=INNER, **fields).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def w4a16(folder: pathlib.Path, layers: int, experts: int = 0) -> pathlib.Path:
    """As llm-compressor writes it, in float32."""

    def parts_of(rows: int, columns: int) -> Parts:
        low, high = torch.randint(1, 16, (2, rows, columns // 2), dtype=torch.uint8)  # Centred on 8.
        return {
            "weight_packed": (low | high << 4).view(torch.int32),
            "weight_scale": (1 + torch.rand(rows, columns // GROUP)) / 600,
            "weight_shape": torch.tensor([rows, columns]),
        }

    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    settings |= {"quantization_status": "compressed", "config_groups": {"all": SCHEME}}
    write_folder(folder, layers, parts_of, settings, experts)
    return folder


def fp8(folder: pathlib.Path, layers: int) -> pathlib.Path:
    def parts_of(rows: int, columns: int) -> Parts:
        scale = (1 + torch.rand(rows // GROUP, columns // GROUP)) / 8000
        return {"weight": (60 * torch.randn(rows, columns)).to(torch.float8_e4m3fn), "weight_scale_inv": scale}

    write_folder(folder, layers, parts_of, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]})
    return folder


def q4_k_m(folder: pathlib.Path, layers: int) -> pathlib.Path:
    """As llama.cpp mixes it: Q6_K for the head and for half of the value and down projections, and else Q4_K."""
    import gguf

    writer, random = gguf.GGUFWriter(folder / "model.gguf", "llama"), np.random.default_rng(0)
    sizes = {"block_count": layers, "context_length": 2048, "embedding_length": WIDTH, "feed_forward_length": INNER}
    for key, value in (sizes | {"head_count": 32, "layer_norm_rms_eps": 1e-5}).items():
        getattr(writer, f"add_{key}")(value)

    def add(name: str, rows: int, columns: int, is_wider: bool) -> None:
        kind = gguf.GGMLQuantizationType.Q6_K if is_wider else gguf.GGMLQuantizationType.Q4_K
        blocks = random.integers(0, 256, (rows, columns // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        place, scales = (208, [1e-5]) if is_wider else (0, [5e-5, 3.75e-4])
        blocks[..., place : place + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    add("token_embd", VOCABULARY, WIDTH, False)
    add("output", VOCABULARY, WIDTH, True)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        for name, shape in zip(GGUF_NAMES, LINEAR.values()):
            add(f"blk.{layer}.{name}", *shape, name in ("attn_v", "ffn_down") and layer % 2 == 0)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


FORMATS = {"w4a16": w4a16, "fp8": fp8, "gguf": q4_k_m, "experts": functools.partial(w4a16, experts=4)}


def size(folder: pathlib.Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("*")) / 1e9


def resident(process: psutil.Process) -> int:
    """With the runtime's process, and with the pages of mapped files, which the system could drop."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="w4a16", choices=FORMATS)
    parser.add_argument("layers", nargs="?", default=32, type=int)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = pathlib.Path(scratch, "checkpoint"), pathlib.Path(scratch, "out")
        folder.mkdir()
        source = FORMATS[arguments.format](folder, arguments.layers)
        command = [sys.executable, "-m", "torch_onnx_q", "export", source, "-o", output, "--target", "onnxruntime"]
        log = pathlib.Path(scratch, "log")
        with log.open("wb") as stream:
            start, peak, child = time.perf_counter(), 0, subprocess.Popen(command, stdout=stream)
        process = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, resident(process))
            time.sleep(0.1)
        seconds, steps = time.perf_counter() - start, log.read_text("utf-8")
        print(steps, end="")
        print(f"The checkpoint has {size(folder):.2f} GB, and the folder {size(output):.2f} GB.")
    print(f"Exit status {child.returncode} after {seconds / 60:.1f} minutes, with at most {peak / 1e9:.1f} GB.")
    verifying = sum(map(float, re.findall(VERIFYING, steps)))
    print(f"With verification it takes {seconds / (seconds - verifying):.1f} times as long as without.")


if __name__ == "__main__":
    main()
