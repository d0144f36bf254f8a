"""The time and the peak memory to export and verify a Llama of 7 billion random 4-bit weights, by the command.

python tools/large_model.py [LAYERS]
"""

from __future__ import annotations

import contextlib
import pathlib
import subprocess
import sys
import tempfile
import time

import no_telemetry  # noqa: F401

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
SCHEME = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}}


def write_checkpoint(folder: pathlib.Path, layers: int) -> None:
    """As llm-compressor writes W4A16, in float32."""
    torch.manual_seed(0)
    tensors = {f"{name}.weight": torch.randn(VOCABULARY, WIDTH) / 50 for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{name}.weight"] = torch.ones(WIDTH)
        for name, (rows, columns) in LINEAR.items():
            low, high = torch.randint(1, 16, (2, rows, columns // 2), dtype=torch.uint8)  # Centred on 8.
            parts = {
                "packed": (low | high << 4).view(torch.int32),
                "scale": (1 + torch.rand(rows, columns // GROUP)) / 600,
                "shape": torch.tensor([rows, columns]),
            }
            tensors |= {f"model.layers.{layer}.{name}.weight_{part}": tensor for part, tensor in parts.items()}
    quantization = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    quantization |= {"quantization_status": "compressed", "config_groups": {"all": SCHEME}}
    settings = {"architectures": ["LlamaForCausalLM"], "dtype": "float32", "quantization_config": quantization}
    transformers.LlamaConfig(num_hidden_layers=layers, **settings).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def resident(process: psutil.Process) -> int:
    """With the runtime's process, and with the pages of mapped files, which the system could drop."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, output = pathlib.Path(scratch, "checkpoint"), pathlib.Path(scratch, "out")
        write_checkpoint(source, int(sys.argv[1]) if len(sys.argv) > 1 else 32)
        command = [sys.executable, "-m", "torch_onnx_q", "export", source, "-o", output, "--target", "onnxruntime"]
        start, peak, child = time.perf_counter(), 0, subprocess.Popen(command)
        process = psutil.Process(child.pid)
        while child.poll() is None:
            peak = max(peak, resident(process))
            time.sleep(0.1)
    minutes = (time.perf_counter() - start) / 60
    print(f"Exit status {child.returncode} after {minutes:.1f} minutes, with at most {peak / 1e9:.1f} GB.")


if __name__ == "__main__":
    main()
