"""An export leaves nothing behind, depends on nothing before it, and takes odd models."""

import ast
import concurrent.futures
import contextlib
import copy
import functools
import gc
import hashlib
import io
import linecache
import logging
import pathlib
import random
import subprocess
import sys
import threading
import time
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import torch_onnx_q
from support import Net, archived, axes, dynamic, exported, mlp, static, weight
from torch_onnx_q import ExportError, ExportWarning

X = torch.linspace(-1, 2, 96).reshape(3, 32)
Q = torch.ops.quantized


def as_bytes(model, x=X, **settings):
    stream = io.BytesIO()
    torch_onnx_q.export(model, x, stream, verbose=False, **axes(0), **settings)
    return stream.getvalue()


def process_state():
    loggers = {
        n: (x.level, list(x.filters), x.disabled)
        for n, x in logging.root.manager.loggerDict.items()
        if hasattr(x, "level")
    }
    return (
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (torch.backends.quantized.engine, torch.is_grad_enabled(), torch.onnx.is_in_onnx_export()),
        list(nn.modules.module._global_buffer_registration_hooks),
        (list(warnings.filters), {name: state for name, state in loggers.items() if any(state)}),
    )


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.filterwarnings("ignore:Exporting a model while it is in training")
def test_the_model_and_the_process_stay_as_they_were(fails):
    def function(m, x):
        m.seen.append(random.random() + np.random.rand())
        m.latest = m.norm(m.body(x)) + 0 * torch.rand(1)
        return m.latest if not fails or x.sum() > 0 else x

    model = Net(function, body=static(mlp(), X), norm=nn.BatchNorm1d(32), seen=[]).train()
    model.norm.eval()
    as_bytes(dynamic(mlp()))
    weights, attributes, state = (
        copy.deepcopy(model.norm.state_dict()),
        [dict(vars(m)) for m in model.modules()],
        process_state(),
    )
    with pytest.raises(ExportError) if fails else contextlib.nullcontext(), warnings.catch_warnings():
        torch_onnx_q.export(model, X, verbose=False, verify=True)
    assert process_state() == state and model.seen == []
    assert [vars(module).keys() for module in model.modules()] == [old.keys() for old in attributes]
    assert all(module.training != (module is model.norm) for module in model.modules())
    torch.testing.assert_close(model.norm.state_dict(), weights, rtol=0, atol=0)


def test_another_thread_never_gets_a_random_number_twice():
    drawn, is_done = [], threading.Event()

    def draw():
        while not is_done.wait(0.002):
            drawn.append((random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()))

    def function(m, x):
        m.total = m.total + m.body(x) + 0 * torch.rand(1)
        return m.total

    model, thread = Net(function, body=dynamic(mlp()), total=torch.zeros_like(X)), threading.Thread(target=draw)
    thread.start()
    try:
        with torch_onnx_q.options(expose_state=True):
            torch_onnx_q.export(model, X, verbose=False, verify=True)
        time.sleep(0.05)
    finally:
        is_done.set()
        thread.join()
    assert all(len(set(numbers)) == len(drawn) > 10 for numbers in zip(*drawn))


def in_new_process(expression):
    script = f"import sys; sys.path[:0] = sys.argv[1:]; from test_isolation import *; print({expression})"
    here = pathlib.Path(__file__).parent
    command = [sys.executable, "-c", script, here, here.parent, here.parents[1] / "tools"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def digests():
    torch.manual_seed(0)
    return [hashlib.md5(as_bytes(m)).hexdigest() for m in (dynamic(mlp()), static(mlp(), X), mlp()) for _ in "ab"]


def test_the_same_model_gives_the_same_bytes_in_any_process():
    here = digests()
    assert here == ast.literal_eval(in_new_process("digests()")) and len(set(here)) == 3


@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
def test_files_hold_no_paths_or_source_unless_asked(quantize):
    model = quantize(Net(lambda m, x: m.private_layer(x).cos(), private_layer=nn.Linear(32, 4)))
    plain = as_bytes(model)
    assert b"private_layer" in plain and b".py" not in plain and b"cos()" not in plain
    with torch_onnx_q.options(source_metadata=True):
        assert b"support.py" in as_bytes(model) or b"test_isolation.py" in as_bytes(model)


@pytest.mark.parametrize("dynamo", [True, False])
def test_exports_from_several_threads(dynamo):
    models = [dynamic(mlp()), static(mlp(), X), mlp(), mlp(), dynamic(mlp(), dtype=torch.float16)]
    export = functools.partial(as_bytes, dynamo=dynamo)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(export, models * 2)) == list(map(export, models * 2))


def test_an_export_does_not_keep_the_model_alive():
    model = dynamic(nn.Sequential(nn.Linear(32, 8), nn.LayerNorm(8)))
    references = [weakref.ref(model), weakref.ref(model[1].weight)]
    as_bytes(model)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_next_export_frees_the_weights_of_a_large_one():
    model = nn.Sequential(dynamic(mlp()), nn.Linear(32, 150_000)).eval()
    reference = weakref.ref(model[1].weight)
    as_bytes(model)
    del model
    as_bytes(mlp())
    assert reference() is None


def test_an_export_does_not_repeat_a_collection_that_was_just_made(monkeypatch):
    as_bytes(nn.Sequential(dynamic(mlp()), nn.Linear(32, 150_000)).eval())
    gc.collect()
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append("full"))
    as_bytes(mlp())
    assert collections == []


def scripted_loop():
    class Repeat(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            for _ in range(x.size(0)):
                x = self.body(x)
            return x

    return archived(dynamic(Repeat()))


def failing():
    return dynamic(Net(lambda m, x: m.fc(x) if x.sum() > 0 else x, fc=nn.Linear(32, 4)))


def test_exports_leave_no_traces_in_pytorchs_caches():
    def kept_after(count):
        for model in models * count:
            with pytest.raises(ExportError) if model is models[0] else contextlib.nullcontext():
                as_bytes(model)
        while gc.collect():  # Freeing a tensor can free another cycle.
            pass
        environments = sum(type(found) is ShapeEnv for found in gc.get_objects())
        return environments, sum(file.startswith("<eval_with_key>") for file in linecache.cache)

    models = [failing(), mlp(), dynamic(mlp()), static(mlp(), X), scripted_loop()]
    assert kept_after(1) == kept_after(2)


def test_the_returned_exported_program_outlives_the_caches():
    model = mlp()
    program = torch_onnx_q.export(model, X, verbose=False, **axes(0)).exported_program
    torch.testing.assert_close(program.run_decompositions().module()(X.repeat(2, 1)), model(X.repeat(2, 1)))


def peak_megabytes(width):
    """After 40 exports, and after 200 more."""
    import psutil

    def resident():
        as_bytes(dynamic(mlp(width)), torch.randn(2, width))
        return psutil.Process().memory_info().rss / 1e6

    return max(resident() for _ in range(40)), max(resident() for _ in range(200))


@pytest.mark.slow
@pytest.mark.parametrize("width", [32, 512])
def test_200_exports_do_not_grow_memory(width):
    """In a process of its own, because pytest keeps PyTorch's trace log."""
    warm, final = ast.literal_eval(in_new_process(f"peak_megabytes({width})"))
    assert final - warm < 20  # One leaked model per export would be 200 MB.


class TestOddModels:
    @pytest.mark.parametrize("scale", [0.0, float("inf"), float("nan")])
    def test_a_bad_scale(self, scale):
        model = static(mlp(), X)
        model.module[2].scale = scale
        with pytest.raises(ExportError, match=r"(?s)module\.2"):
            exported(model, X)

    def test_a_weight_scale_that_is_not_finite(self):
        codes = torch._make_per_tensor_quantized_tensor(torch.ones(4, 32, dtype=torch.int8), float("inf"), 0)
        with pytest.raises(ExportError, match="not finite"):
            exported(Net(lambda m, x: Q.linear_dynamic(x, m.packed), packed=Q.linear_prepack(codes)), X)

    @pytest.mark.parametrize("quantize", [dynamic, lambda model: static(model, X)])
    @pytest.mark.parametrize("example", [X, X[:0]])
    def test_an_empty_batch(self, quantize, example):
        file = exported(quantize(mlp()), example, **axes(0))
        assert file(X[:0])[0].shape == (0, 32) and file.db(X) > 40

    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
    @pytest.mark.parametrize("dtype, exact", [(torch.qint8, True), (torch.qint8, False), (torch.float16, True)])
    def test_an_empty_batch_of_sequences(self, kind, dtype, exact):
        model = dynamic(Net(lambda m, x: m.rnn(x)[0], rnn=kind(32, 8, batch_first=True)), dtype=dtype)
        with torch_onnx_q.options(target="onnxruntime", exact=exact):
            file = exported(model, x := torch.randn(2, 3, 32), standard=False, **axes(0))
        assert file(x[:0])[0].shape == (0, 3, 8) and file.db(x[:1]) > (100 if exact else 28)

    def test_a_layer_without_outputs(self):
        packed = Q.linear_prepack(torch.quantize_per_tensor(torch.zeros(0, 32), 1.0, 0, torch.qint8))
        model = Net(lambda m, x: torch.cat([Q.linear_dynamic(x, m.packed, True), x], 1), packed=packed)
        assert exported(model, X).db(X) == 200

    def test_unused_inputs_and_repeated_outputs(self):
        model = dynamic(
            Net(
                lambda m, x, unused: (y := m.fc(x), y, x, m.table, None, y.clone()),
                fc=nn.Linear(32, 4),
                table=weight(2, 2),
            )
        )
        file = exported(model, X, X + 1, output_names=list("abcde"))
        assert [value.name for value in file.proto.graph.output] == list("abcde") and file.db(X, X) > 100

    def test_layouts(self):
        x = torch.randn(2, 5, 3, 6).transpose(1, 2)
        float_conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        model = Net(lambda m, x: m.a(x) + m.b(x), a=static(nn.Conv2d(3, 4, 3), x), b=float_conv)
        assert (
            exported(model, x).db(x) > 40
            and exported(model, x.contiguous(memory_format=torch.channels_last)).db(x) > 40
        )

    @pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
    def test_meta_weights(self, quantize):
        model = quantize(nn.Sequential(nn.Linear(32, 32))).append(nn.Linear(32, 4, device="meta")).eval()
        with pytest.raises(ExportError, match=r"'1\.weight' is on the meta device"):
            exported(model, X)

    def test_training_mode_is_pointed_out(self):
        with pytest.warns(ExportWarning, match="training mode") as caught, torch_onnx_q.patch():
            torch.onnx.export(dynamic(mlp()).train(), (X,), verbose=False)
        assert {warning.filename for warning in caught if warning.category is ExportWarning} == {__file__}

    @pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
    def test_inputs_on_which_the_model_fails(self, quantize):
        with pytest.raises(ExportError, match="in module '0': The model itself fails on the example inputs"):
            exported(quantize(mlp()), X[:, :5])

    def test_a_python_loop_that_is_too_long(self):
        model = dynamic(Net(lambda m, x: [m.fc(x) for _ in range(10**8)], fc=nn.Linear(32, 4)))
        with pytest.raises(ExportError, match=r"'fc'.*unroll more than 10,000"):
            exported(model, X)
