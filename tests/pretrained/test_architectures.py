"""Each model type of transformers is right or refused, and the manual says which."""

import pathlib
import re

import pytest

pytestmark = [pytest.mark.libraries, pytest.mark.slow]
MANUAL = pathlib.Path(__file__).parents[2] / "docs/pretrained.md"


@pytest.mark.parametrize(("group", "row"), [("text", "Causal"), ("images", "Image-to-text")])
def test_no_type_is_wrong(group, row):
    from architectures_sweep import sweep

    found = sweep(group)
    assert (found["wrong"], found["failed"]) == ([], [])
    right, refused = re.search(rf"^\| {row} \| (\d+) .*\| (.*) \|$", MANUAL.read_text(encoding="utf-8"), re.M).groups()
    assert (len(found["right"]), sorted(found["refused"])) == (int(right), refused.split(", "))
