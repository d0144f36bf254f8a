"""Builds quantized models, and judges files without any help from the exporter."""

import collections
import io
import math
import pathlib
import statistics
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.utils._pytree import tree_leaves

import torch_onnx_q
from measuring import sqnr

DYNAMIC = torch.export.Dim.DYNAMIC
FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "GRU", "LSTM"}
ENGINES = ["x86", "fbgemm", "onednn", "qnnpack"]


class Net(nn.Module):
    """Named layers, and a function `(self, *inputs)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.training = False

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)).eval()


def cnn():
    layers = (
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.ZeroPad2d(1),
        nn.Conv2d(16, 16, 3),
        nn.Flatten(),
        nn.Linear(784, 8),
    )
    return nn.Sequential(*layers).eval()


def dynamic(model, qconfig=None, **settings):
    kinds = (nn.Linear, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.RNNCell)
    return tq.quantize_dynamic(model.eval(), qconfig and dict.fromkeys(kinds, qconfig), **settings)


def static(body, x, qconfig=None):
    model = tq.QuantWrapper(body).eval()
    default = tq.QConfig(tq.MinMaxObserver.with_args(reduce_range=True), tq.default_weight_observer)
    model.qconfig = model.quant.qconfig = model.dequant.qconfig = qconfig or default
    prepared = tq.prepare(model)
    with torch.no_grad():
        prepared(x)
    return tq.convert(prepared)


def archived(model, example=None):
    """Through the private names, which are the ones that every supported torch has."""
    compiled = torch.jit._trace.trace(model, example) if example else torch.jit._script.script(model)
    saved = io.BytesIO()
    torch.jit._serialization.save(compiled, saved)
    return torch.jit._serialization.load(io.BytesIO(saved.getvalue()))


def axes(*dynamic_axes, inputs=1):
    """`dynamic_axes` work for any forward signature, so tests use them unless the form is the point."""
    names = [f"x{index}" for index in range(inputs)]
    return {"input_names": names, "dynamic_axes": {name: list(dynamic_axes) for name in names}}


def arrays(values):
    tensors = [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
    tensors = [t.int_repr() if t.is_quantized else t.float() if t.dtype == torch.bfloat16 else t for t in tensors]
    return [tensor.numpy().copy() for tensor in tensors]


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


class File:
    """A checked ONNX file, opened with default optimizations."""

    def __init__(self, path, model=None):
        onnx.checker.check_model(path, full_check=True)
        self.model, self.proto = model, onnx.load(path)
        self.operators = collections.Counter(node.op_type for node in all_nodes(self.proto.graph))
        self.tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in self.proto.graph.initializer}
        self.bytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.opset = next(entry.version for entry in self.proto.opset_import if not entry.domain)
        self.domains = {node.domain for node in all_nodes(self.proto.graph)}
        with tempfile.TemporaryDirectory() as folder:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
            optimized = onnx.load(options.optimized_model_filepath, load_external_data=False)
        self.kernels = collections.Counter(node.op_type for node in all_nodes(optimized.graph))
        self.float_kernels = sum(self.kernels[name] for name in FLOAT_KERNELS)

    def __call__(self, *inputs):
        names = [value.name for value in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays(inputs), strict=True)))

    def pairs(self, *inputs):
        actual = self(*inputs)
        with torch.no_grad():
            expected = arrays(self.model(*inputs))
        assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
        return list(zip(expected, actual))

    def db(self, *inputs):
        return min(sqnr(*pair) for pair in self.pairs(*inputs))

    def median_db(self, make_inputs, trials=5):
        """A last-bit difference now and then flips a code, so one trial may drop."""
        return statistics.median(self.db(*make_inputs(trial)) for trial in range(trials))

    def stops(self, *inputs, because=""):
        with pytest.raises(Exception, match=f"The file cannot serve this input.*{because}"):
            self(*inputs)
        return True

    def steps(self, *inputs):
        """The largest difference of the outputs, which are codes."""
        return max(int(np.abs(e.astype(np.int64) - a).max(initial=0)) for e, a in self.pairs(*inputs))

    def share_off(self, *inputs):
        """Of the codes of the worst output. One flip in a small output does not count."""
        return max(max(np.count_nonzero(e != a) - 1, 0) / max(e.size, 1) for e, a in self.pairs(*inputs))

    def largest_float(self):
        return max((tensor.size for tensor in self.tensors.values() if tensor.dtype == np.float32), default=0)


def exported(model, *inputs, standard=True, **settings):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "model.onnx")
        torch_onnx_q.export(model, inputs, path, verbose=False, **{"external_data": False, **settings})
        file = File(path, model.module() if isinstance(model, torch.export.ExportedProgram) else model)
    assert not standard or file.domains <= {""}
    return file


def quantized(*shape, scale=0.05, zero_point=110, dtype=torch.quint8):
    return torch.quantize_per_tensor(torch.randn(shape) * 2, scale, zero_point, dtype)


def weight(*shape, per_channel=False, zero_point=0):
    values = torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
    if not per_channel:
        return torch.quantize_per_tensor(values, float(values.abs().max()) / 63, zero_point, torch.qint8)
    scales = values.flatten(1).abs().amax(1) / 63
    return torch.quantize_per_channel(values, scales, torch.full([shape[0]], zero_point), 0, torch.qint8)
