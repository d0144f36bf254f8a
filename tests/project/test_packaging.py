"""The package as a user gets it, and a model above 2 GB."""

import os
import pathlib
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import torch_onnx_q

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[2]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, check=True, capture_output=True, text=True
    ).stdout


def test_the_wheel_and_a_git_url_work_outside_the_checkout(tmp_path):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    run(
        sys.executable, "-m", "build", "--outdir", tmp_path, "clone", cwd=tmp_path
    )  # The wheel is built from the sdist.
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    programs = tmp_path / "venv" / "bin"
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(example + "\ndef build():\n    return model\n")
    for source in (next(tmp_path.glob("*.whl")), f"git+{(tmp_path / 'clone').as_uri()}"):
        run(programs / "pip", "uninstall", "-y", "torch_onnx_q", cwd=tmp_path)
        run(programs / "pip", "install", f"torch=={torch.__version__.partition('+')[0]}", source, cwd=tmp_path)
        assert not re.search("torchao|pytest|hypothesis", run(programs / "pip", "list", cwd=tmp_path))
        assert "Verification passed" in run(programs / "python", "example.py", cwd=tmp_path)
        assert "Wrote cli.onnx" in run(
            programs / "torch-onnx-q", "export", "example:build", "--input", "n=2,64", "-o", "cli.onnx", cwd=tmp_path
        )
        assert list((tmp_path / "venv").glob("lib/*/site-packages/torch_onnx_q/py.typed"))


def test_a_model_above_2_gb(path):
    def layer():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8192, 8192)))[0]

    model, x = nn.Sequential(*(layer() for _ in range(33))).eval(), torch.randn(3, 8192)
    torch_onnx_q.export(model, x, path, verbose=False, external_data=False)
    assert path.with_name("model.onnx.data").stat().st_size > 2**31
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.ok and len(result.layers) == 33
