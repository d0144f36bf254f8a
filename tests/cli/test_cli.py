"""The command line."""

import gzip
import io
import json
import logging
import pickle
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torch_onnx_q
import zoo
from streaming import VoiceDetector
from support import DYNAMIC, File, archived, dynamic, mlp, static
from torch_onnx_q._cli import main
from torch_onnx_q._cli._failure import Failure
from torch_onnx_q._cli._input_spec import InputSpec, parse_input

X = torch.linspace(-1, 2, 96).reshape(3, 32)
FUNCTION = """
import torch
def build():
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(32, 4)))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "mes modèles é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    logging.disable(logging.NOTSET)


def save_archive(model, path):
    with open(path, "wb") as file:
        torch.jit._serialization.save(archived(model), file)


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "torch_onnx_q", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("x:batch=2,3,224,224", InputSpec("x", (2, 3, 224, 224), {0: "batch"}, None)),
        ("1x3x224x224", InputSpec(None, (1, 3, 224, 224), {}, None)),
        ("ids: [1, len = 128] : long", InputSpec("ids", (1, 128), {1: "len"}, "int64")),
        ("(1 3 8):FP32", InputSpec(None, (1, 3, 8), {}, "float32")),
        ("input:0:n=2 x 3:torch.float", InputSpec("input:0", (2, 3), {0: "n"}, "float32")),
        ("x:2xtime=5x4", InputSpec("x", (2, 5, 4), {1: "time"}, None)),
        ("x:2 xs=5", InputSpec("x", (2, 5), {1: "xs"}, None)),
        ("rate:[]:int", InputSpec("rate", (), {}, "int32")),
        ("x:(5,)", InputSpec("x", (5,), {}, None)),
    ],
)
def test_input_spellings(text, expected):
    assert parse_input(text) == expected


@pytest.mark.parametrize("text", ["x", "x:", "x:-1,3", "x:batch,3", "x:1,3:flaot", "x:1.5", "x:1,,3"])
def test_bad_inputs_are_not_guessed_at(text):
    with pytest.raises(Failure, match="is not a"):
        parse_input(text)


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "torch_onnx_q", "export", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0 and "--allow-pickle" in run.stdout
    assert not any(line.endswith(" torch") for line in run.stderr.splitlines())


def test_export_verify_and_mismatch_as_processes(folder):
    model, output = dynamic(mlp()), folder / "sortie é.onnx"
    save_archive(model, folder / "modèle 1.bin")
    save_archive(dynamic(mlp()), folder / "other.pt")
    run = command(
        "export",
        folder / "modèle 1.bin",
        "-o",
        output,
        "--input",
        "x:batch=2,32",
        "--opset",
        "17",
        "--report",
        "--json",
    )
    assert run.returncode == 0 and json.loads(run.stdout)["verification"]["ok"] and len(list(folder.glob("*.md"))) == 1
    file = File(output, model)
    assert file.db(X) > 100 and (file.opset, file.proto.graph.input[0].name) == (17, "x")
    run = command("verify", "other.pt", output, "--input", "2x32")
    assert run.returncode == 3 and "first layer that differs is 0" in run.stdout
    run = command("export", "absent é.pt", "--input", "2x32")
    assert (run.returncode, run.stderr) == (2, "torch-onnx-q: absent é.pt: no such file. Check the path.\n")


def test_each_kind_of_model_and_of_samples(folder, capsys):
    torch.save(dynamic(mlp()), "pickle.onnx2")
    quantized = zoo.pt2e(mlp(), X, zoo.quantizer("x86"))
    with open("program.zip", "wb") as file:
        torch.export.save(torch.export.export(quantized, (X,), dynamic_shapes=({0: DYNAMIC},)), file)
    (folder / "my_models.py").write_text(FUNCTION)
    np.savez("a.npz", input=X.numpy())
    np.save("b.npy", X.double().numpy())
    torch.save([(X,), (X + 1,)], "c.pt")
    for arguments in (
        "export pickle.onnx2 --allow-pickle --inputs a.npz --target onnxruntime --inexact",
        "verify pickle.onnx2 pickle.onnx --allow-pickle --inputs c.pt --report",
        "export program.zip",
        "export my_models:build --inputs b.npy --input n=1,32 --engine qnnpack --no-verify --uint8-weights",
        "analyze my_models:build --input 1,32 --int8-weights",
    ):
        assert main(arguments.split()) == 0, capsys.readouterr()
    assert File("program.onnx", quantized).db(X[:2]) > 40 and File("build.onnx")(X[:1])[0].shape == (1, 4)
    assert "int8 per tensor" in capsys.readouterr().out


class Unsupported(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x)


def test_an_export_failure_has_its_own_status(folder, capsys):
    save_archive(Unsupported(), "m.pt")
    assert main(["export", "m.pt", "--input", "3,3"]) == main(["analyze", "m.pt", "--input", "3,3", "--json"]) == 1
    assert "eigh" in capsys.readouterr().err and not (folder / "m.onnx").exists()


def unimportable(path):
    torch.save(Unsupported(), path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"test_cli", b"gone_mod"))


def truncated(path):
    save_archive(mlp(), path)
    path.write_bytes(path.read_bytes()[:2000])


def ordinary_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("project/models/net.json", "{}")


def with_another_operator(path, name):
    save_archive(nn.Sigmoid(), path)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, old.read(member).replace(b"torch.sigmoid(", b"ops.%s(" % name))


BAD_FILES = {
    "operator": (lambda path: with_another_operator(path, b"mine.gate"), "", "calls mine::gate.*file.py:function"),
    "empty": (lambda path: path.touch(), "", "is empty"),
    "truncated": (truncated, "", "truncated"),
    "lfs": (
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
        "",
        "git lfs pull",
    ),
    "text": (lambda path: path.write_text("<html>"), "", "not a PyTorch model"),
    "gzip": (lambda path: path.write_bytes(gzip.compress(b"model")), "", "ordinary gzip file. Unpack"),
    "zip": (ordinary_zip, "", "ordinary zip file. Unpack"),
    "folder": (lambda path: path.mkdir(), "", "is no model file.*Name the model's file"),
    "state_dict": (lambda path: torch.save(dynamic(mlp()).state_dict(), path), "", "state_dict"),
    "checkpoint": (
        lambda path: torch.save({"epoch": 1, "model": mlp().state_dict()}, path),
        "--allow-pickle",
        "training checkpoint",
    ),
    "onnx": (
        lambda path: torch_onnx_q.export(mlp(), X, path, external_data=False, verbose=False),
        "",
        "ONNX file already",
    ),
    "pickle": (lambda path: torch.save(mlp(), path), "", "runs its code. If you trust it, add --allow-pickle"),
    "class": (unimportable, "--allow-pickle", "gone_mod.*PYTHONPATH"),
    "static_pickle": (
        lambda path: torch.save(static(nn.Conv1d(3, 3, 1), X[None]), path),
        "--allow-pickle",
        "cannot reload.*TorchScript",
    ),
    "shapes": (lambda path: save_archive(dynamic(mlp(8)), path), "", "model itself fails.*--input"),
    "count": (lambda path: save_archive(mlp(), path), "--input 3,32", "too many.*--input"),
    "samples": (lambda path: save_archive(mlp(), path), "--inputs m.pt", "cannot be read as samples"),
    "no_folder": (lambda path: save_archive(mlp(), path), "-o absent/m.pt.onnx", "does not exist"),
    "unwritable": (lambda path: save_archive(mlp(), path), "-o /proc/m.pt.onnx", "cannot be written"),
    "overwrite": (lambda path: save_archive(mlp(), path), "-o m.pt", "would overwrite the model"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_and_no_output(name, folder, capsys):
    make, extra, expected = BAD_FILES[name]
    make(folder / "m.pt")
    assert main(["export", "m.pt", "--input", "3,32", *extra.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "m.pt" in line and re.search(expected, line) and [path.name for path in folder.iterdir()] == ["m.pt"]


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_no_pickle_runs_without_permission(folder):
    torch.save(Payload(), "model.pt")
    save_archive(mlp(), "archive.pt")
    assert (
        main(["export", "model.pt", "--input", "3,32"]) == main(["export", "archive.pt", "--inputs", "model.pt"]) == 2
    )
    program = torch.export.export(mlp(), (X,))
    program._example_inputs = ((Payload(),), {})
    torch.export.save(program, "program.pt2")
    assert main(["export", "program.pt2"]) == 2 and not (folder / "ran").exists()


@pytest.mark.skipif(hasattr(torch.ops.prepacked, "linear_clamp_run"), reason="this torch can load it")
def test_a_mobile_archive_asks_for_torch_2_12(capsys, folder, request):
    assert main(["export", str(request.path.parents[1] / "data" / "mobile.ptl"), "-o", "m.onnx", "--input", "1,4"]) == 2
    assert "needs torch 2.12" in capsys.readouterr().err


def rewritten(source, destination, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for name, content in change({name: old.read(name) for name in old.namelist()}).items():
            new.writestr(name, content)


def pickled_weight(flag):
    def change(members):
        (config,) = (name for name in members if name.endswith("weights_config.json"))
        entries, payload = json.loads(members[config]), io.BytesIO()
        entry = entries["config"]["0.weight"]
        entry["use_pickle"] = flag
        torch.save(Payload(), payload)
        return members | {
            config: json.dumps(entries),
            f"{config.rpartition('/')[0]}/{entry['path_name']}": payload.getvalue(),
        }

    return change


def extra_member(name):
    return lambda members: members | {f"{next(iter(members)).partition('/')[0]}/{name}": pickle.dumps(Payload())}


@pytest.mark.parametrize(
    "change",
    [
        *map(pickled_weight, (True, 1, "yes")),
        *map(extra_member, ("data/constants/opaque_obj_0", "data/aotinductor/model/model.so", "data/weights/model.pt")),
    ],
)
def test_a_program_holds_only_what_is_known_to_be_data(change, folder, capsys):
    torch.export.save(torch.export.export(mlp(), (X,)), "clean.pt2")
    rewritten("clean.pt2", "program.pt2", change)
    assert main(["export", "program.pt2"]) == 2 and not (folder / "ran").exists()
    assert "--allow-pickle" in capsys.readouterr().err


@pytest.mark.parametrize("output, role", [("x.npy", "samples"), ("kept_models.py", "model")])
def test_the_output_overwrites_nothing_that_was_read(output, role, folder, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "kept_models", raising=False)
    (folder / "kept_models.py").write_text(FUNCTION)
    np.save("x.npy", X.numpy())
    before = (folder / output).read_bytes()
    assert main(["export", "kept_models:build", "--inputs", "x.npy", "-o", output]) == 2
    assert f"would overwrite the {role}" in capsys.readouterr().err and (folder / output).read_bytes() == before


class Difference(nn.Module):
    def forward(self, left, right):
        return left - 2 * right


@pytest.mark.parametrize(
    "samples, flags, status",
    [
        ({"right": 2, "left": 1}, "", 0),
        ({"left": 1, "rihgt": 2}, "", 0),
        ({"b": 2, "a": 1}, "--input a:3,32 --input b:3,32", 0),
        ({"right": 2, "lfet": 1}, "", 2),
        ({"b": 2, "a": 1}, "", 2),
    ],
)
def test_samples_are_never_fed_in_another_order(samples, flags, status, folder, capsys):
    save_archive(Difference(), "m.pt")
    np.savez("x.npz", **{name: np.ones((3, 32 if place == 1 else 1)) for name, place in samples.items()})
    assert main(["export", "m.pt", "--inputs", "x.npz", *flags.split()]) == status
    if status:
        assert "no input named" in capsys.readouterr().err and not (folder / "m.onnx").exists()
    else:
        assert [value.shape[1] for value in File("m.onnx").session.get_inputs()] == [32, 1]


@pytest.mark.parametrize(
    "write, expected",
    [
        (lambda path: path.write_text("a,b\n1,2\n"), "no file of tensors"),
        (lambda path: path.write_bytes(gzip.compress(b"samples")), "ordinary gzip file"),
        (ordinary_zip, "ordinary zip file"),
        (lambda path: path.write_bytes(safetensors.torch.save({"x": X})[:-9]), "Save them again"),
    ],
)
def test_samples_in_another_format_get_one_true_line(write, expected, folder, capsys):
    save_archive(mlp(), "m.pt")
    write(folder / "samples")
    assert main(["export", "m.pt", "--inputs", "samples"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line and "pickle" not in line


@pytest.mark.parametrize(
    "text, expected",
    [("x:float32:2,8", "Write x:2,8:float32"), ("float32:2,8", "type comes last"), (f"x:{10**30},8", "too large")],
)
def test_a_misplaced_type_and_a_huge_shape_get_one_line(text, expected, capsys):
    assert main(["export", "m.pt", "--input", text]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


def test_a_function_in_a_file_finds_its_neighbours(folder, capsys):
    (folder / "my nets").mkdir()
    (folder / "my nets" / "neighbouring_net.py").write_text(FUNCTION)
    (folder / "my nets" / "json.py").write_text("from neighbouring_net import build\nassert __name__ != '__main__'")
    safetensors.torch.save_file({"features": X}, "x.safetensors")
    assert main(["export", "my nets/json.py:build", "--inputs", "x.safetensors"]) == 0
    assert File("build.onnx").operators["MatMulInteger"] == 1 and sys.modules["json"] is json
    assert main(["export", "my nets/json.py"]) == main(["export", "my nets/gone.py:build"]) == 2
    assert re.search("json.py:build.*\n.*no such file", capsys.readouterr().err)


class Resampling(nn.Module):
    def forward(self, x: torch.Tensor, rate: int, mask: torch.Tensor, gain: float = 1.0):
        return x[:, :: 16000 // rate] * gain + mask


@pytest.mark.parametrize("is_archive", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        "--inputs s.npz --input x:batch=3,32 --input mask:16",
        "--inputs s.safetensors --input x:batch=3,32 --input mask:16",
        "--inputs s.pt --input x:batch=3,32 --input mask:16",
        "--input x:batch=3,32 --input rate=8000 --input mask:16 --input gain=5e-1",
    ],
)
def test_plain_numbers_among_the_samples(flags, is_archive, folder):
    save_archive(Resampling(), "m.pt")
    sample = {"x": X, "rate": 8000, "mask": X[0, :16].clone(), "gain": 0.5}
    np.savez("s.npz", **sample)
    safetensors.torch.save_file({name: torch.as_tensor(value) for name, value in sample.items()}, "s.safetensors")
    torch.save(tuple(sample.values()), "s.pt")
    assert main(["export", "m.pt" if is_archive else "test_cli:Resampling", "-o", "m.onnx", *flags.split()]) == 0
    file = File("m.onnx")
    assert [(value.name, value.shape) for value in file.session.get_inputs()] == [("x", ["batch", 32]), ("mask", [16])]
    np.testing.assert_allclose(file(X[:2], X[1, :16])[0], Resampling()(X[:2], 8000, X[1, :16], 0.5), rtol=1e-6)


def test_a_mistyped_number_is_not_taken_for_an_axis(folder, capsys):
    assert main(["export", "test_cli:Resampling", "--input", "x:3,32", "--input", "rte=8000"]) == 2
    assert "no input named 'rte'. Did you mean rate=8000?" in capsys.readouterr().err


def test_state_is_exposed_by_a_flag(folder, capsys):
    save_archive(dynamic(VoiceDetector()), "m.pt")
    assert main(["export", "m.pt", "--input", "x:batch=1,4,8"]) == 1 and "--expose-state" in capsys.readouterr().err
    assert main(["export", "m.pt", "--input", "x:batch=1,4,8", "--expose-state"]) == 0
    assert main(["verify", "m.pt", "m.onnx", "--input", "x:3,4,8"]) == 0
    assert [value.name for value in File("m.onnx").session.get_inputs()] == ["x", "_context", "_state"]


def test_an_engine_is_chosen_where_pytorch_has_none(folder, monkeypatch):
    save_archive(dynamic(mlp()), "m.pt")
    selected, select = [0], torch._C._set_qengine  # PyTorch's number for no engine, which it lets nobody set here.
    monkeypatch.setattr(torch._C, "_get_qengine", lambda: selected[-1])
    monkeypatch.setattr(torch._C, "_set_qengine", lambda number: (selected.append(number), select(number)))
    assert main(["export", "m.pt", "--input", "3,32"]) == 0 and torch.backends.quantized.engine == "qnnpack"
