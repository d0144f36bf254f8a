import no_telemetry  # noqa: F401

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_onnx_q

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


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
