"""The user's model, process and files survive whatever an export or a verification meets."""

import ctypes
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import types

import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_q
from support import File, Net, dynamic, exported, mlp
from torch_onnx_q import ExportError, _runtime, _saving

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


class Scaled(nn.Parameter):
    """As bitsandbytes' parameters do, it carries its scale until the first call."""


class MovesOnFirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.state = Scaled(torch.randn(8, 32), False), types.SimpleNamespace(scale=None, has_run=False)
        self.weight.scale = torch.rand(8)

    def forward(self, x):
        if not self.state.has_run:
            self.state.scale, self.weight.scale, self.state.has_run = self.weight.scale, None, True
            self.weight.data = self.weight.data.flip(0)
        return F.linear(x, self.weight) * self.state.scale


def clamps_its_gain(m, x):
    m.gain.data.clamp_(max=0.5)
    return m.fc(x) * m.gain


def test_a_layer_that_changes_on_its_first_call():
    first = MovesOnFirstCall()
    model, weight, scale = (
        dynamic(nn.Sequential(first, nn.Linear(8, 8)), inplace=True),
        first.weight.clone(),
        first.weight.scale,
    )
    torch_onnx_q.analyze(model, X)
    torch_onnx_q.verify(model, exported(dynamic(mlp()), X).proto, [(X,)])
    assert first.weight.scale is scale and vars(first.state) == {"scale": None, "has_run": False}
    assert torch.equal(first.weight, weight) and model(X).shape == (4, 8)


def test_a_write_to_a_parameters_values():
    model = dynamic(Net(clamps_its_gain, fc=nn.Linear(32, 8), gain=nn.Parameter(torch.ones(8))))
    torch_onnx_q.analyze(model, X)
    torch_onnx_q.verify(model, exported(dynamic(nn.Sequential(nn.Linear(32, 8))), X).proto, [(X,)])
    assert model.gain.min() == 1


def copied_in_c(x):
    copy = torch.empty_like(x)
    ctypes.memmove(copy.data_ptr(), x.contiguous().data_ptr(), 4 * 32)
    return copy


@torch.library.custom_op("testing::in_c", mutates_args=())
def in_c(x: torch.Tensor) -> torch.Tensor:
    return copied_in_c(x)


in_c.register_fake(torch.empty_like)


@pytest.mark.parametrize("quantize", [lambda model: model, dynamic])
@pytest.mark.parametrize("function, name", [(in_c, "testing.in_c"), (copied_in_c, "data_ptr")])
def test_code_that_hands_pointers_to_c(function, name, quantize):
    with pytest.raises(ExportError, match=name):
        exported(quantize(Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(32, 8))), X)


def test_a_crash_of_the_runtime_is_a_failed_verification(monkeypatch):
    model, ask = dynamic(mlp()), _runtime.Runtime.ask
    proto = exported(model, X).proto

    def crash_first(runtime, request, *arguments):
        if request == "run":
            os.kill(runtime._process.pid, signal.SIGSEGV)
        return ask(runtime, request, *arguments)

    monkeypatch.setattr(_runtime.Runtime, "ask", crash_first)
    result = torch_onnx_q.verify(model, proto, [(X,)])
    assert not result.ok and "process crashed (Segmentation fault" in result.verdict()


def test_the_runtime_stays_out_of_the_users_process_and_starts_without_telemetry(tmp_path):
    script = (
        "import subprocess, sys, torch, torch_onnx_q; start = subprocess.Popen;"
        "subprocess.Popen = lambda *a, **k: print(k.get('env', {}).get('ORT_DISABLE_TELEMETRY')) or start(*a, **k);"
        "model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 8))).eval();"
        "torch_onnx_q.export(model, torch.ones(2, 8), verify=True, report=True, verbose=False);"
        "print('onnxruntime' in sys.modules)"
    )
    # Not "1", so that only the package can have set that. ONNX Runtime is not loaded with this value.
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "true"}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert run.stdout.split()[-2:] == ["1", "False"], run.stderr


@pytest.mark.parametrize("writer", ["onnx.save", "onnx_ir.save"])
def test_a_full_temporary_folder_is_not_the_files_fault(writer, monkeypatch):
    def full(*arguments, **settings):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = dynamic(mlp())
    proto = exported(model, X).proto
    monkeypatch.setattr(writer, full)
    result = torch_onnx_q.verify(model, proto, [(X,)])
    assert not result.ok and not result.is_complete
    assert "could not finish" in result.verdict() and "TMPDIR" in result.verdict()


def publish_in_turn(program, path, turn, mine):
    """Lets the other process go first after each of this one's renames, if the other can."""
    move = _saving.move

    def slow_move(source, destination):
        move(source, destination)
        if mine == 0 and destination.suffix == ".data" and "-" not in destination.name:
            turn[1].set()
            turn[0].wait(1.5)

    _saving.move = slow_move
    if mine == 1:
        turn[1].wait(10)
    _saving.save(program, path, external_data=True, with_weights=True, weights_as_inputs=False)
    turn[0].set()


def test_two_processes_that_save_to_one_path(path):
    models = [dynamic(mlp(32)), dynamic(nn.Sequential(nn.Linear(32, 96), nn.Tanh(), nn.Linear(96, 32)))]
    programs = [torch_onnx_q.export(model, X, verbose=False) for model in models]
    context = multiprocessing.get_context("fork")
    turn = [context.Event(), context.Event()]
    processes = [context.Process(target=publish_in_turn, args=(programs[n], path, turn, n)) for n in (0, 1)]
    for action in ("start", "join"):
        for process in processes:
            getattr(process, action)()
    assert File(path, models[1]).db(X) > 100 and ir.load(path).graph.initializers
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_escape_codes_in_names_stay_text(capsys):
    name = "fc\x1b[2J\x07"
    model, other = (dynamic(nn.Sequential()) for _ in range(2))
    for each in (model, other):
        each.add_module(name, dynamic(nn.Sequential(nn.Linear(32, 8)))[0].eval())
    result = torch_onnx_q.verify(other, exported(model, X).proto, [(X,)])
    analysis = torch_onnx_q.analyze(model, X)
    with pytest.raises(ExportError) as caught:
        exported(model, X[:, :5])
    texts = [
        str(result),
        result.verdict(),
        result.to_markdown(),
        str(analysis),
        analysis.to_markdown(),
        str(caught.value),
    ]
    assert all("x1b" in text and "\x1b" not in text and "\x07" not in text for text in texts)
