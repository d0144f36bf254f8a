"""Searches along an axis, which PyTorch's exporter lacks."""

import pytest
import torch
from torch import nn

from support import Net, axes, dynamic, exported


def with_ties(x):
    return (x * 2).round()


CALLS = {
    "cummax": lambda x: with_ties(x).cummax(1),
    "cummin of integers": lambda x: with_ties(x).int().cummin(-2),
    "cummax with NaN": lambda x: x.log().cummax(1).indices,
    "searchsorted": lambda x: torch.searchsorted(with_ties(x).mT.sort().values, with_ties(x[:, :4].flip(2))[:, :1].mT),
    "from the right": lambda x: torch.searchsorted(with_ties(x[0, :, 0]).sort().values, with_ties(x), right=True),
    "with a sorter": lambda x: torch.searchsorted(x[0, :, 0], x.long(), sorter=x[0, :, 0].argsort(), out_int32=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_is_one_loop_that_gives_pytorchs_result_at_any_length(name):
    model = dynamic(Net(lambda m, x: (CALLS[name](x), m.fc(x)), fc=nn.Linear(4, 4)))
    file = exported(model, torch.randn(2, 5, 4), **axes(1))
    assert file.operators["Loop"] == 1
    assert min(file.db(torch.randn(2, length, 4)) for length in (1, 2, 7, 8, 9, 70)) > 100
