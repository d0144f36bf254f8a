"""A pretrained model's folder appears whole or not at all, and only our own files are replaced."""

import json
import os
import pathlib
import sys

import pytest

import torch_onnx_q
from torch_onnx_q import ExportError
from torch_onnx_q._saving._folder import MANIFEST, drafted_folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def write(folder, files, error=None):
    with drafted_folder(folder) as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)
        if error:
            raise error


def test_an_interrupted_export_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "new" / "out", {"model.onnx": "new"}, KeyboardInterrupt())
    assert not list(tmp_path.iterdir())


def test_a_second_export_replaces_the_first_and_keeps_the_users_files(tmp_path):
    write(tmp_path / "out", {"onnx/model.onnx": "old", "config.json": "old"})
    (tmp_path / "out" / "onnx" / "notes.txt").write_text("mine")
    write(tmp_path / "out", {"model.onnx": "new", "config.json": "new"})
    found = contents(tmp_path / "out")
    assert found.pop(MANIFEST) and found == {"model.onnx": "new", "config.json": "new", "onnx/notes.txt": "mine"}


@pytest.mark.parametrize("manifest", [None, "", '{"files": {"../config.json": ""}}', "[]"])
def test_a_file_that_we_did_not_write_is_not_replaced(manifest, tmp_path):
    (tmp_path / "out").mkdir()
    for name, text in {"config.json": "mine", "out/config.json": "mine", f"out/{MANIFEST}": manifest}.items():
        if text is not None:
            (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ExportError, match=r"config\.json' would be replaced, and no export wrote it"):
        write(tmp_path / "out", {"config.json": "new"})
    assert contents(tmp_path) == before


def test_an_edit_or_a_file_in_a_folders_place_stops_the_export(tmp_path):
    write(tmp_path, {"config.json": "old"})
    (tmp_path / "onnx").write_text("mine")
    with pytest.raises(ExportError, match="onnx' is a file, where a folder must be"):
        write(tmp_path, {"onnx/model.onnx": "new"})
    (tmp_path / "config.json").write_text("edited")
    with pytest.raises(ExportError, match="no export wrote it as it is"):
        write(tmp_path, {"config.json": "new"})
    assert contents(tmp_path)["config.json"] == "edited"


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_while_files_move_puts_the_old_ones_back(failing, tmp_path, monkeypatch):
    write(tmp_path, {"model.onnx": "old", "config.json": "old"})
    before, rename, count = contents(tmp_path), pathlib.Path.rename, iter(range(99))

    def flaky(source, destination):
        if next(count) == failing:
            raise OSError(28, "No space left on device")
        return rename(source, destination)

    monkeypatch.setattr(pathlib.Path, "rename", flaky)
    with pytest.raises(ExportError, match="No space left"):
        write(tmp_path, {"model.onnx": "new", "config.json": "new"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", range(6))
def test_ctrl_c_straight_after_a_move_loses_nothing(failing, tmp_path, monkeypatch):
    write(tmp_path, {"model.onnx": "old", "config.json": "old"})
    before, rename, count = contents(tmp_path), pathlib.Path.rename, iter(range(99))

    def interrupted(source, destination):
        rename(source, destination)
        if next(count) == failing:
            raise KeyboardInterrupt

    monkeypatch.setattr(pathlib.Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, {"model.onnx": "new", "config.json": "new"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_model_that_the_user_has_replaced_stops_the_export(name, tmp_path):
    write(tmp_path, {name: "old"})
    (tmp_path / name).write_text("own")
    with pytest.raises(ExportError, match="no export wrote it as it is"):
        write(tmp_path, {name: "new"})
    assert contents(tmp_path)[name] == "own"


def test_a_folder_whose_manifest_has_no_digest_of_the_model(tmp_path):
    for folder, age in ((tmp_path / "untouched", 60), (tmp_path / "replaced", -60)):
        folder.mkdir()
        (folder / "model.onnx").write_text("old")
        (folder / MANIFEST).write_text(json.dumps({"files": {"model.onnx": ""}}))
        os.utime(folder / "model.onnx", ((folder / MANIFEST).stat().st_mtime - age,) * 2)
    write(tmp_path / "untouched", {"model.onnx": "new"})
    with pytest.raises(ExportError, match="no export wrote it as it is"):
        write(tmp_path / "replaced", {"model.onnx": "new"})
    assert [contents(tmp_path / name)["model.onnx"] for name in ("untouched", "replaced")] == ["new", "old"]


def test_transformers_is_named_where_it_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ExportError, match=r"pip install 'torch_onnx_q\[transformers\]'"):
        torch_onnx_q.export_pretrained(tmp_path, tmp_path / "out")
