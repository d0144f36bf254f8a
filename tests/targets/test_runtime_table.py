"""Each cell of the table in docs/targets.md is what the real runtime does."""

import pytest

import runtime_table
from flows import FLOWS

pytestmark = pytest.mark.runtimes
LINES = runtime_table.PAGE.read_text("utf-8").splitlines()


@pytest.mark.parametrize("name", FLOWS)
def test_row(name):
    row = runtime_table.row(name)
    assert "wrong" not in row
    assert row in LINES[LINES.index(runtime_table.HEADER) :], "Run tools/runtime_table.py"
