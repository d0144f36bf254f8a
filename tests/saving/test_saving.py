"""Whatever happens during a write, the path holds a whole model."""

import errno
import itertools
import os
import shutil
import sys
import tempfile

import onnx
import pytest
import torch

import torch_onnx_q
from support import File, dynamic, mlp
from torch_onnx_q import ExportError, _saving

X = torch.linspace(-1, 2, 96).reshape(3, 32)
WRITING_STEPS = [
    (os, "replace"),
    (os, "fsync"),
    (shutil, "copyfile"),
    (onnx, "save"),
    (torch.onnx.ONNXProgram, "save"),
]


@pytest.fixture(scope="module")
def versions():
    models = [dynamic(mlp()), dynamic(torch.nn.Sequential(*mlp(), torch.nn.Linear(32, 32)))]
    return [(model, torch_onnx_q.export(model, X, verbose=False)) for model in models]


def save(program, path, external):
    if external != "per tensor":
        return _saving.save(program, path, external_data=external, with_weights=True, weights_as_inputs=False)
    with _saving.drafted(path) as draft:  # As the old exporter writes a model above 2 GB.
        onnx.save(program.model_proto, draft, save_as_external_data=True, all_tensors_to_one_file=False)


def inject(monkeypatch, at, fault):
    calls = itertools.count()
    for owner, name in WRITING_STEPS:
        original = getattr(owner, name)

        def step(*args, real=original, **kwargs):
            if next(calls) == at:
                fault()
            result = real(*args, **kwargs)
            if next(calls) == at:
                fault()
            return result

        monkeypatch.setattr(owner, name, step)


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("fault", [disk_full, ctrl_c, "kill"])
@pytest.mark.parametrize(
    "old_external, new_external", [(True, True), (False, True), (True, False), ("per tensor",) * 2]
)
def test_a_fault_at_each_step(fault, old_external, new_external, versions, tmp_path, monkeypatch):
    held = []
    for at in itertools.count():
        folder, snapshot = tmp_path / str(at), tmp_path / f"{at}-killed"
        folder.mkdir()
        save(versions[0][1], folder / "m.onnx", old_external)

        def kill(folder=folder, snapshot=snapshot):  # A killed process cleans nothing up.
            monkeypatch.undo()
            shutil.copytree(folder, snapshot)
            ctrl_c()

        inject(monkeypatch, at, kill if fault == "kill" else fault)
        try:
            save(versions[1][1], folder / "m.onnx", new_external)
            finished = True
        except (ExportError, KeyboardInterrupt):
            finished = False
        monkeypatch.undo()
        path = (snapshot if snapshot.exists() else folder) / "m.onnx"
        held += [index for index, (model, _) in enumerate(versions) if File(path, model).db(X) > 100]
        if finished:
            break
    assert len(held) == at + 1 > 4 and held == sorted(held) and (held[0], held[-1]) == (0, 1)
    tensors = versions[1][1].model.graph.initializers if new_external == "per tensor" else ["m.onnx.data"]
    assert {path.name for path in folder.iterdir()} <= {"m.onnx", *tensors}


def test_a_failed_export_keeps_the_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(ExportError):
        torch_onnx_q.export(dynamic(mlp()), X[:, :3], path, verbose=False)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_links_and_permissions_stay(versions, path):
    path.touch(0o640)
    link = path.with_name("link.onnx")
    link.symlink_to(path)
    save(versions[0][1], link, False)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and File(path, versions[0][0]).db(X) > 100


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_temporary_file_that_is_held_open_gets_the_model(dynamo, tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        torch_onnx_q.export(mlp(), (X,), file.name, dynamo=dynamo, external_data=False, verbose=False)
        assert len(onnx.load_from_string(file.read()).graph.initializer) == 4


@pytest.mark.parametrize("fault", [disk_full, ctrl_c])
def test_an_empty_file_is_emptied_again_if_filling_it_fails(fault, versions, path, monkeypatch):
    path.touch()
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: (target.write_bytes(b"half"), fault()))
    with pytest.raises((ExportError, KeyboardInterrupt)):
        save(versions[0][1], path, False)
    assert path.read_bytes() == b"" and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs paths for descriptors")
def test_a_descriptor_without_a_name_gets_the_model(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        torch_onnx_q.export(mlp(), (X,), f"/proc/self/fd/{file.fileno()}", verbose=False)
        assert len(onnx.load_from_string(file.read()).graph.initializer) == 4 and not list(tmp_path.iterdir())


def test_a_link_into_another_folder_loads_by_both_paths(versions, path):
    (link := path.parent / "elsewhere" / "link.onnx").parent.mkdir()
    link.symlink_to(path)
    save(versions[0][1], link, True)
    assert link.is_symlink() and min(File(either, versions[0][0]).db(X) for either in (link, path)) > 100
    with pytest.raises(ExportError, match="links to another folder"):
        save(versions[0][1], link, "per tensor")


@pytest.mark.parametrize("dynamo", [True, False])
def test_a_float_model_that_outgrows_the_disk_keeps_the_old_file(dynamo, path):
    """A limit on the size of files stops the real write halfway."""
    resource = pytest.importorskip("resource")
    torch_onnx_q.export(old := mlp(), (X,), path, dynamo=dynamo, verbose=False)
    names, limits = sorted(path.parent.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    larger = torch.nn.Linear(32, 200_000).eval()
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, limits[1]))
    try:
        with pytest.raises(ExportError, match="cannot be written"):
            torch_onnx_q.export(larger, (X,), path, dynamo=dynamo, verbose=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert File(path, old).db(X) > 100 and sorted(path.parent.iterdir()) == names


@pytest.mark.parametrize("name, message", [("missing/m.onnx", "does not exist"), ("", "is a folder")])
def test_a_bad_destination_is_refused_before_the_work(name, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        torch_onnx_q.export(dynamic(mlp()), X[:, :3], tmp_path / name, verbose=False)


@pytest.mark.parametrize("platform, mode", [("win32", 0o777), ("linux", 0o700)])
def test_a_draft_inherits_its_folders_permissions_on_windows(platform, mode, tmp_path, monkeypatch):
    """There, Python gives a folder of mode 0o700 an access list of its own, which a file keeps when it is moved."""
    modes, mkdir = [], os.mkdir
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), mkdir(path, mode)))
        with _saving.drafted(tmp_path / "model.onnx") as draft:
            draft.write_bytes(b"model")
    assert modes[0] == mode and [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
