"""What every way to quantize must get from an export."""

import contextlib
import pathlib
import tempfile
from unittest import mock

import torch

import torch_onnx_q
import zoo
from support import File, axes
from torch_onnx_q import _core
from torch_onnx_q._analysis import from_conversion
from torch_onnx_q._reporting import Reporter

INTEGER_KERNELS = ("MatMulInteger", "MatMulIntegerToFloat", "QGemm", "QLinearConv", "QLinearMatMul")


def _state(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [(name, type(tensor), tensor.dtype, tensor.shape, sorted(vars(tensor))) for name, tensor in tensors]


def kept(model, inputs, db, target="onnx", dynamic=(0,)):
    """Exports and verifies a model before it runs here. Gives the file, with `layers`, `notes` and `verified`."""
    before = _state(model)
    with tempfile.TemporaryDirectory() as folder, torch_onnx_q.options(target=target), _overheard() as heard:
        path = pathlib.Path(folder, "model.onnx")
        torch_onnx_q.export(model, inputs(0), path, verbose=False, verify=True, external_data=False, **axes(*dynamic))
        file = File(path, model)
    (reporter,) = heard
    analysis, file.verified = from_conversion(reporter._conversion, None), reporter.verification
    assert _state(model) == before
    assert file.verified.ok, str(file.verified)
    assert (agreement := file.median_db(inputs, trials=3)) > db, agreement
    assert target != "onnx" or file.domains == {""}
    file.layers, file.notes = [layer for layer in analysis.layers if layer.is_quantized], analysis.notes
    file.schemes = {(layer.weights, layer.activations) for layer in file.layers}
    file.integer_kernels = sum(file.kernels[name] for name in INTEGER_KERNELS)
    return file


@contextlib.contextmanager
def _overheard():
    """An export's own analysis and verification. Asking for them apart would trace the model twice more."""
    heard = []

    def make(*arguments):
        heard.append(Reporter(*arguments))
        return heard[-1]

    with mock.patch.object(_core, "Reporter", make):
        yield heard


def noise(*shape, dtype=torch.float32):
    def inputs(trial):
        generator = torch.Generator().manual_seed(trial)
        return (torch.randn(shape[0] + trial, *shape[1:], generator=generator).to(dtype),)

    return inputs


def greedy_tokens(model, file, count=12):
    """PyTorch's and the file's, for a `zoo.WithCache`."""
    from transformers import AutoTokenizer

    prompts = ["The capital of France is", "One plus one is usually"]
    tokens = AutoTokenizer.from_pretrained(zoo.LANGUAGE_MODEL)(prompts, return_tensors="pt")["input_ids"]
    expected = model.model.generate(tokens, max_new_tokens=count, min_new_tokens=count, do_sample=False)[:, -count:]
    past, actual = model.example(2, 1, 0)[1], []
    for _ in range(count):
        logits, *present = map(torch.from_numpy, file(tokens, past))
        logits[..., model.model.generation_config.eos_token_id] = -torch.inf
        tokens, past = logits[:, -1:].argmax(-1), present
        actual.append(tokens)
    return expected, torch.cat(actual, 1)
