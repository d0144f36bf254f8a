"""The report and the terminal."""

import io
import sys

import pytest
import torch
from torch import nn

import torch_onnx_q
from support import Net, dynamic, mlp
from torch_onnx_q import ExportError, ExportWarning, _fx_passes

X = torch.linspace(-1, 2, 96).reshape(3, 32)


def report_of(folder):
    (path,) = folder.glob("*.md")
    return path.read_text(encoding="utf-8")


def marks(report):
    return "".join(line[2] for line in report.splitlines()[2:8])


def test_success(tmp_path):
    torch_onnx_q.export(
        dynamic(mlp()), X, report=True, verify=True, profile=True, artifacts_dir=tmp_path / "a", verbose=False
    )
    report = report_of(tmp_path / "a")
    assert marks(report) == "✅" * 6
    titles = [
        "## Analysis",
        "## Verification",
        "█",
        "## Versions",
        "<summary>Exported program",
        "<summary>ONNX graph",
        "<summary>Profile",
    ]
    assert [report.index(title) for title in titles] == sorted(report.index(title) for title in titles)


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda m, x: x if x.sum() > 0 else -x, "❌⚪⚪⚪⚪⚪"),
        (lambda m, x: torch.linalg.eigvalsh(x[:, :3]), "✅✅❌⚪⚪⚪"),
    ],
)
def test_failure(function, expected, tmp_path):
    with pytest.raises(ExportError, match="The report is in"):
        torch_onnx_q.export(Net(function), X, report=True, artifacts_dir=tmp_path, verbose=False)
    assert marks(report_of(tmp_path)) == expected and "<summary>Traceback" in report_of(tmp_path)


def test_an_unexpected_error_still_names_its_step(tmp_path, monkeypatch):
    monkeypatch.setattr(_fx_passes, "lower", lambda *args: 1 / 0)
    with pytest.raises(ExportError, match="at step 'decompose': ZeroDivisionError"):
        torch_onnx_q.export(dynamic(mlp()), X, report=True, artifacts_dir=tmp_path, verbose=False)
    assert marks(report_of(tmp_path)) == "✅❌⚪⚪⚪⚪"


def test_module_names_stay_text(tmp_path, capsys):
    name = "a|b`c```<script>[red]*x*\x1b"
    model = nn.Sequential()
    model.add_module(name, nn.Linear(32, 4))
    model.add_module(name + "2", nn.Linear(4, 4))
    torch_onnx_q.export(
        torch.ao.quantization.quantize_dynamic(model.eval(), {name}),
        X,
        report=True,
        verify=True,
        artifacts_dir=tmp_path,
    )
    visible, _, folded = report_of(tmp_path).partition("## Details")
    assert "a&#124;b&#96;c&#96;&#96;&#96;&lt;script&gt;&#91;red&#93;&#42;x&#42;" in visible
    assert "<script>" not in visible and "````text" in folded and "\x1b" not in capsys.readouterr().out


def test_an_unwritable_report_hides_nothing(tmp_path):
    (tmp_path / "file").touch()
    settings = {"report": True, "artifacts_dir": tmp_path / "file", "verbose": False}
    with pytest.raises(ExportError, match="model itself fails"):
        torch_onnx_q.export(dynamic(mlp()), X[:, :5], **settings)
    with pytest.warns(ExportWarning, match="report could not be written"):
        torch_onnx_q.export(dynamic(mlp()), X, **settings)


def test_piped_output_is_plain_and_verbose_false_is_silent(capfd, caplog):
    torch_onnx_q.export(dynamic(mlp()), X, verbose=False, opset_version=19)
    assert capfd.readouterr() == ("", "") and "torchvision" not in caplog.text
    torch_onnx_q.export(dynamic(mlp()), X, profile=True)
    out = capfd.readouterr().out
    assert (
        "capture ok" in " ".join(out.split())
        and "2 of 2 layers quantized." in out
        and "Samples:" in out
        and "\x1b" not in out
    )


def test_a_console_that_is_not_utf_8(monkeypatch, tmp_path):
    class Console(io.TextIOWrapper):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Console(raw := io.BytesIO(), encoding="ascii", write_through=True))
    torch_onnx_q.export(dynamic(mlp()), X, report=True, artifacts_dir=tmp_path / "é")
    assert b"\\xe9" in raw.getvalue() and b"\x1b[" in raw.getvalue()
