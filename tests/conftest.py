import collections
import itertools
import sys

import no_telemetry  # noqa: F401

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_onnx_q
from torch_onnx_q import _sources

ACME_SOURCE = """
from torch_onnx_q._ops._weight import Weight
from torch_onnx_q._sources._source import Parts, Source

class Acme(Source):
    subclasses = {"AcmeTensor": lambda name, tensor: Parts(Weight(name, **tensor.fields))}

SOURCE = Acme()
"""
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
torch.manual_seed(0)  # For the inputs that modules draw as they are imported.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long tests, and each case of the sampled ones")


def pytest_collection_modifyitems(config, items):
    positions = collections.defaultdict(itertools.count)

    def is_long(item):
        if sampled := item.get_closest_marker("sampled"):
            return next(positions[item.function]) % sampled.kwargs["every"] != 0
        return item.get_closest_marker("long") is not None

    if not config.getoption("--long"):
        left_out = set(filter(is_long, items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    engine = torch.backends.quantized.engine
    yield
    torch.backends.quantized.engine = engine
    torch_onnx_q.unpatch()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def acme_source(tmp_path, monkeypatch):
    """Adds a library as docs/architecture.md says to: one file in `_sources`."""
    (tmp_path / "acme.py").write_text(ACME_SOURCE, encoding="utf-8")
    monkeypatch.setattr(_sources, "__path__", [*_sources.__path__, str(tmp_path)])
    forget_sources()
    yield
    monkeypatch.undo()
    sys.modules.pop("torch_onnx_q._sources.acme", None)
    forget_sources()


def forget_sources():
    for cached in (_sources.names, _sources.load, _sources.of_operator):
        cached.cache_clear()
