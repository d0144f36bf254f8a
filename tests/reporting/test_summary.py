"""The closing summary fits one screen, and has at most one next step."""

import torch

import torch_onnx_q
from support import dynamic, mlp
from torch_onnx_q._findings import Findings
from torch_onnx_q._reporting._summary import summary


def test_it_says_what_was_written_and_whether_it_is_right(path, capsys):
    torch_onnx_q.export(dynamic(mlp()), (torch.randn(4, 32),), path, verify=True)
    written, layers, verdict, *rest = capsys.readouterr().out.split(" s\n")[-1].splitlines()
    assert f"Wrote {path}: 4.5 kB of tensors, 0.27 of the float model's." in written
    assert "2 of 2 layers quantized. All of their" in layers and "Verification passed in ONNX Runtime" in verdict
    assert len(rest) <= 1


def test_many_messages_leave_their_details_to_the_report():
    findings = Findings()
    for number in range(30):
        findings.note(f"Fact {number % 10}. Note's advice.", f"model.layers.{number}")
    findings.warn("It stops. Warning's advice.\nAt a line")
    lines = summary("Wrote it.", [], findings, None)
    assert len(lines) == 8 and "model.layers" not in "".join(lines)
    assert lines[2:4] == ["Warning: It stops.", "Note: Fact 0. That concerns 3 modules."]
    assert lines[-2:] == ["The report has 7 more messages.", "Next: Warning's advice."]
