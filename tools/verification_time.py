"""Prints the time of Whisper's verification over that of its export, which has 1,500 positions in each layer.

python tools/verification_time.py
"""

import functools
import tempfile

import no_telemetry  # noqa: F401

import torch
import transformers
from chat_benchmark import seconds

import torch_onnx_q

if __name__ == "__main__":
    plain = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()
    model = torch.ao.quantization.quantize_dynamic(plain, {torch.nn.Linear})
    with tempfile.TemporaryDirectory() as folder:
        export = functools.partial(torch_onnx_q.export_pretrained, model, folder, verbose=False)
        _, alone, both = (seconds(functools.partial(export, verify=verify)) for verify in (False, False, True))
    print(f"Verification takes {(both - alone) / alone:.1f} times the export's {alone:.1f} s.")
