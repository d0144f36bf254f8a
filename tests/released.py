"""The models behind `data/release-*`. Nothing in them is random or calibrated, so every machine builds the same.

With a release installed, `python tests/released.py` writes that release's folder.
"""

import json
import pathlib
import tempfile

import no_telemetry  # noqa: F401

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao

import torch_onnx_q
from support import Net, archived, dynamic, mlp

DATA = pathlib.Path(__file__).parent / "data"


def pattern(*shape):
    return (torch.arange(torch.Size(shape).numel()) * 37 % 23 - 11).reshape(shape) / 16


def wave(*shape):
    """An input without the ties that `pattern` has."""
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + 0.3).sin().reshape(shape)


def filled(model):
    for parameter in model.parameters():
        parameter.data = pattern(*parameter.shape) / 4
    return model.eval()


def static(last_scale=2**-7):
    """With a tiny scale, a channel's bias overflows int32, and the file holds other codes for that channel."""
    conv = torch.ao.nn.quantized.Conv2d(3, 4, 3)
    scales, zero_points = torch.tensor([2**-7, 2**-7, 2**-7, last_scale]), torch.zeros(4, dtype=torch.int64)
    values = pattern(4, 3, 3, 3) * 16 * scales.reshape(4, 1, 1, 1)
    conv.set_weight_bias(torch.quantize_per_channel(values, scales, zero_points, 0, torch.qint8), pattern(4) / 2)
    conv.scale, conv.zero_point = 0.013, 64
    quantize = torch.ao.nn.quantized.Quantize(0.021, 64, torch.quint8)
    return nn.Sequential(quantize, conv, nn.MaxPool2d(2), torch.ao.nn.quantized.DeQuantize()).eval()


def fake_quantized():
    def on_grid(x, scale):
        return torch.fake_quantize_per_tensor_affine(x, scale, 0, -64, 63)

    def forward(m, x):
        return on_grid(F.linear(on_grid(x, 0.021), on_grid(m.fc.weight, 2**-6), m.fc.bias), 0.037)

    return filled(Net(forward, fc=nn.Linear(16, 8)))


def int4():
    model = filled(mlp())
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)))
    return model


def table():
    bag = filled(nn.Sequential(nn.EmbeddingBag(40, 16, mode="sum")))
    return tq.quantize_dynamic(bag, {"0": tq.float_qparams_weight_only_qconfig_4bit})


def lstm():
    return dynamic(filled(Net(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(8, 8))))


def streaming():
    def forward(m, x):
        m.level = m.level / 2 + m.fc(x)
        return m.level.relu()

    return dynamic(filled(Net(forward, fc=nn.Linear(8, 8), level=torch.full((3, 8), 0.25))))


def by_hand():
    def on_grid(x, scale):
        return (x / scale).round().clamp(-64, 63) * scale

    return filled(Net(lambda m, x: F.linear(on_grid(x, 0.021), on_grid(m.fc.weight, 2**-6)), fc=nn.Linear(16, 8)))


# By name: the model, its input, and the options of its export.
MODELS = {
    "dynamic": (lambda: dynamic(filled(mlp(8))), wave(3, 8), {}),
    "inexact": (lambda: dynamic(filled(mlp(8))), wave(3, 8), {"exact": False, "uint8_weights": True}),
    "lstm": (lstm, wave(5, 2, 8), {}),
    "table": (table, torch.arange(6).reshape(2, 3), {}),
    "static": (lambda: static(2**-36), wave(2, 3, 8, 8), {}),
    "static-openvino": (static, wave(2, 3, 8, 8), {"target": "openvino"}),
    "qat-tensorrt": (fake_quantized, wave(3, 16), {"target": "tensorrt"}),
    "int4-onnxruntime": (int4, wave(3, 32), {"target": "onnxruntime"}),
    "script": (lambda: archived(dynamic(filled(mlp(8)))), wave(3, 8), {}),
    "streaming": (streaming, wave(3, 8), {"expose_state": True}),
    "by-hand": (by_hand, wave(3, 16), {}),
    "static-qnn": (static, wave(2, 3, 8, 8), {"target": "qnn"}),
    "int4-inexact": (int4, wave(3, 32), {"exact": False}),
    "static-web": (static, wave(2, 3, 8, 8), {"target": "web"}),
}
WITH_PROGRAMS = ("dynamic", "lstm", "table", "static", "qat-tensorrt", "int4-onnxruntime", "by-hand")


def schemas():
    every = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in every if schema.name.startswith("torch_onnx_q::"))


def write(folder):
    folder.mkdir()
    (folder / "schemas.json").write_text(json.dumps(schemas(), indent=1) + "\n", encoding="utf-8")
    for name, (build, x, options) in MODELS.items():
        with tempfile.TemporaryDirectory() as artifacts, torch_onnx_q.options(**options):
            settings = {"external_data": False, "dump_exported_program": True, "artifacts_dir": artifacts}
            torch_onnx_q.export(build(), (x,), folder / f"{name}.onnx", **settings)
            if name in WITH_PROGRAMS:
                program = torch.export.load(next(pathlib.Path(artifacts).glob("*.pt2")))
                for node in program.graph.nodes:
                    node.meta.pop("stack_trace", None)  # It has the paths of the machine.
                torch.export.save(program, folder / f"{name}.pt2")


if __name__ == "__main__":
    write(DATA / f"release-{torch_onnx_q.__version__}")
