"""The examples in the README and the docs run."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def with_marks(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.libraries] * ("genai" in "".join(examples(page))))


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if examples(page)])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "__main__"})
    output = capsys.readouterr().out
    assert "[torch_onnx_q] translate        ok" in output and "Verification failed" not in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
