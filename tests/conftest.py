import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

import torch_onnx_q

# Before any test module loads a runtime. Child processes inherit the variables.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None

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
