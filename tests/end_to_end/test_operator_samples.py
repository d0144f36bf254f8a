"""Each of PyTorch's own operator samples ends right, at a check in the file, or refused by name."""

import collections

import pytest

from operator_samples import calls_of, sweep

PARTS = 60


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_operators(part, record_property):
    from torch.testing._internal.common_methods_invocations import op_db  # It takes seconds to import.

    counts, wrong = collections.Counter(), []
    for info in op_db[part::PARTS]:
        name, calls = f"{info.name}.{info.variant_test_name}".rstrip("."), calls_of(info, most=12)
        for is_dynamic in (False, True):
            for kind, details in sweep(name, calls, is_dynamic):
                counts[kind] += 1
                wrong += [f"{name} {details}"] if kind == "wrong" else []
    record_property("counts", dict(counts))
    assert wrong == [] and counts["right"] > counts["refused"] / 4, counts
