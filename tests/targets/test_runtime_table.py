"""Each cell of the table in docs/targets.md is what the real runtime does."""

import pytest

import runtime_table
from flows import FLOWS

pytestmark = pytest.mark.runtimes


@pytest.mark.parametrize("name", FLOWS)
def test_row(name):
    cells = runtime_table.cells(name, runtime_table.USUAL)
    assert "**wrong**" not in cells
    assert cells == runtime_table.documented(name, runtime_table.USUAL), "Run tools/runtime_table.py"
