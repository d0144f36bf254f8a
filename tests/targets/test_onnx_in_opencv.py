"""Static CNNs of the default target in OpenCV."""

import pytest
import torch

import runtimes
import vision
import zoo
from compiled import agreement, written

pytestmark = pytest.mark.runtimes
WAYS = {"fx": zoo.fx_static, "pt2e": lambda model, x: zoo.pt2e(model, x, zoo.quantizer("xnnpack"))}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("build", [vision.resnet18, vision.mobilenet_v2])
def test_a_static_cnn_runs(build, way, path):
    batch = torch.randn(8, 3, 64, 64)
    model, x = WAYS[way](vision.settled(build(), batch), batch), batch[:1]
    floor = written(model, x, path, "onnx").outputs[0].noise_floor
    assert agreement(runtimes.in_opencv, model, x, path) > min(floor - 6, 20)
