"""What surrounds a backbone: sizes read from tensors, post-processing, and kernels that are wrong in PyTorch."""

import copy
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq

import torch_onnx_q
import zoo
from support import ENGINES, Net, archived, arrays, axes, dynamic, exported, static
from torch_onnx_q import ExportError


@pytest.mark.parametrize(
    "longest", [lambda n: int(n.max().item()), lambda n: int(n.max()), lambda n: int(n.float().max().item() + 0.5)]
)
def test_a_size_read_from_a_tensor(longest):
    def forward(m, x, lengths):
        assert isinstance(x.dim(), int) and int("7") == len(range(7))
        return m.fc(x[:, : longest(lengths)]) * (torch.arange(longest(lengths)) < lengths[:, None])[..., None]

    def make(n):
        return torch.randn(2 + n, 9, 8), 3 + torch.arange(2 + n)

    file = exported(dynamic(Net(forward, fc=nn.Linear(8, 8))), *make(0), verify=True, **axes(0, inputs=2))
    assert file.median_db(make) > 100 and not {"int", "len"} & globals().keys()


def test_a_size_read_from_a_tensor_as_a_float():
    def forward(m, x, lengths):
        longest = int(lengths.max().item())
        return m.fc(x[:, :longest]).sum(1) / float(longest) + float("2") * float(x.mean())

    file = exported(dynamic(Net(forward, fc=nn.Linear(8, 8))), x := torch.randn(2, 9, 8), torch.tensor([5, 3]))
    assert file.db(x + 1, torch.tensor([2, 8])) > 100


def test_len_of_a_dynamic_axis():
    model = dynamic(Net(lambda m, x: m.fc(x.reshape(len(x), -1)) / len(x), fc=nn.Linear(8, 8)))
    assert exported(model, torch.randn(3, 2, 4), **axes(0)).median_db(lambda n: (torch.randn(1 + n, 2, 4),)) > 100


@pytest.mark.parametrize("quantize", [dynamic, lambda model: model])
def test_a_failed_capture_gives_the_users_line(quantize):
    def forward(m, x):
        return m.fc(x) if x.sum() > 0 else x

    with pytest.raises(ExportError, match=r"test_applications.py:\d+: return m.fc\(x\) if x.sum\(\) > 0 else x"):
        exported(quantize(Net(forward, fc=nn.Linear(8, 8))), torch.randn(2, 8))


def test_no_rows_at_run_time_beside_a_minus_one():
    def forward(m, x):
        chosen = m.fc(x)[x[:, 0] > 0]
        return chosen.reshape(chosen.shape[0], -1, 4).sum(1)

    file = exported(dynamic(Net(forward, fc=nn.Linear(8, 8))), torch.rand(5, 8), verify=True)
    assert file(-torch.ones(5, 8))[0].shape == (0, 4)


def test_verify_says_when_it_had_no_detection_to_compare():
    model = dynamic(Net(lambda m, x: m.fc(x)[x[:, 0] > 0], fc=nn.Linear(8, 8)))
    proto = exported(model, x := torch.rand(5, 8)).proto
    nothing, some = (torch_onnx_q.verify(model, proto, [(sample,)]) for sample in (-x, x))
    assert nothing.ok and "No sample has a detection" in str(nothing)
    assert some.ok and "compared as sets" in str(some) and "Its layer agrees" in some.verdict()


def test_layers_are_checked_although_the_outputs_shapes_differ(path):
    model = dynamic(Net(lambda m, x: m.fc(x)[:, : m.width], fc=nn.Linear(8, 8), width=4))
    torch_onnx_q.export(model, x := torch.randn(2, 8), path, verbose=False)
    model.width, model.fc = 5, dynamic(nn.Sequential(nn.Linear(8, 8)))[0]
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.first_divergence.module == "fc" and "[[2, 4]], and the model's [[2, 5]]" in result.problems[-1]


@pytest.mark.parametrize("engine", ["qnnpack", "x86"])
@pytest.mark.parametrize("make, shape", [(lambda: nn.Conv2d(4, 8, 1), (2, 4, 6, 6)), (lambda: nn.Linear(4, 8), (9, 4))])
def test_a_bias_that_pytorch_wraps_around_is_refused(make, shape, engine, path):
    torch.backends.quantized.engine, layer = engine, make()
    layer.weight.data[3], layer.bias.data[3] = 1e-7, 0.9
    observers = tq.MinMaxObserver.with_args(reduce_range=True), tq.default_per_channel_weight_observer
    model = static(layer, x := torch.rand(shape) / 10, tq.QConfig(*observers))
    assert bool((model(x)[:, 3] - 0.9).abs().max() > 0.1) == (engine == "qnnpack")
    if engine == "qnnpack":
        with pytest.raises(ExportError, match="PyTorch's own kernel is wrong"):
            torch_onnx_q.export(model, x, path, verbose=False)
    else:
        np.testing.assert_allclose(exported(model, x, verify=True)(x)[0][:, 3], 0.9, atol=0.02)


def decoder(engine, x):
    torch.backends.quantized.engine = engine
    torch.manual_seed(0)
    layers = (nn.ConvTranspose2d(2 * width, width, 2, 2) for width in (16, 8, 4))
    return static(nn.Sequential(*layers), x)


def test_a_broken_transposed_convolution_is_named_with_an_engine_that_works():
    x, advised = torch.randn(2, 32, 5, 6), set()
    for engine in ENGINES:
        try:
            exported(decoder(engine, x), x, **axes(2, 3))
        except ExportError as error:
            advised.add(re.search(rf"wrong values.*the {engine} engine.*Quantize under (\w+)", str(error))[1])
    if not advised:
        pytest.skip("no engine is broken on these shapes here")
    for engine in advised & {"qnnpack"}:
        assert exported(decoder(engine, x), x, **axes(2, 3)).db(x[:, :, 1:]) > 25


def detector(kind, **settings):
    from torchvision.models import detection

    if kind == "ssdlite":
        model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, **settings)
        for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.momentum = 1.0
        model.head(list(model.backbone(images := torch.rand(4, 3, 320, 320) * 2 - 1).values()))
        weights = tq.PerChannelMinMaxObserver.with_args(
            dtype=torch.qint8, qscheme=torch.per_channel_symmetric, reduce_range=True
        )
        mapping = tq.get_default_qconfig_mapping().set_global(tq.QConfig(tq.default_observer, weights))
        for kind in (nn.Conv2d, nn.BatchNorm2d, nn.ReLU):  # With 7-bit weights, no kernel saturates.
            mapping.set_object_type(kind, mapping.global_qconfig)
        model.backbone = zoo.fx_static(model.eval().backbone, images, mapping)
        return model
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    backbone = zoo.fx_static(nn.Sequential(*layers).eval(), torch.randn(2, 3, 64, 64))
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))
    sizes = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 12}
    return getattr(detection, kind)(backbone, 3, rpn_anchor_generator=anchors, **sizes, **settings).eval()


def share_found(expected, actual):
    """Of PyTorch's detections: those that the file has too, with each of their outputs close."""
    rows = [list(zip(*side)) for side in (expected, actual)]
    is_same = lambda a, b: all(np.abs(u - v).mean() <= 0.03 * max(np.abs(u).max(), 0.3) for u, v in zip(a, b))
    return np.mean([any(is_same(row, other) for other in rows[1]) for row in rows[0]])


@pytest.mark.callers
@pytest.mark.parametrize(
    "kind, is_archive",
    [("FasterRCNN", False), ("FasterRCNN", True), ("MaskRCNN", False), ("ssdlite", False)]
    + [pytest.param(kind, True, marks=pytest.mark.long) for kind in ("MaskRCNN", "ssdlite")],
)
def test_a_detector_exports_with_its_post_processing(kind, is_archive):
    model = detector(kind, **({"score_thresh": 0.42, "detections_per_img": 900} if kind == "ssdlite" else {}))
    model = archived(model) if is_archive else model
    images = [torch.rand(3, 60, 80) * gain for gain in (1, 0.9, 0.7, 0.5)]
    file = exported(model, images[:1], verify=True)
    with torch.no_grad():
        pairs = [(arrays(model([image])), file(image)) for image in images]
    assert file.operators["NonMaxSuppression"] and file.kernels["QLinearConv"] >= 2
    assert len({len(actual[0]) for _, actual in pairs}) > 1
    assert np.median([share_found(*pair) for pair in pairs]) > (0.2 if kind == "ssdlite" else 0.7)


@pytest.mark.callers
@pytest.mark.parametrize("threshold", ["rpn_score_thresh", "box_score_thresh"])
def test_a_detector_that_finds_nothing(threshold):
    file = exported(detector("MaskRCNN", **{threshold: 0.999}), [image := torch.rand(3, 60, 80)])
    assert [array.shape for array in file(image)] == [(0, 4), (0,), (0,), (0, 1, 60, 80)]


@pytest.mark.callers
def test_masks_are_pasted_as_torchvision_pastes_them():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    def forward(m, masks, boxes):
        return m.transform.postprocess([{"boxes": boxes, "masks": m.fc(masks)}], [(20, 25)], [(40, 50)])

    model = dynamic(Net(forward, fc=nn.Linear(8, 8), transform=GeneralizedRCNNTransform(1, 1, [0], [1])))
    inputs = (
        torch.rand(4, 1, 8, 8),
        torch.tensor([[1.0, 2, 10, 15], [0, 0, 25, 20], [5, 5, 5.1, 5.2], [22, 17, 25, 20]]),
    )
    assert exported(model, *inputs).db(*inputs) > 100


@pytest.mark.callers
def test_verify_finds_wrong_detections_behind_right_layers():
    model, image = detector("FasterRCNN"), torch.rand(3, 60, 80)
    right = exported(model, [image]).proto
    assert "compared as sets" in str(result := torch_onnx_q.verify(model, right, [([image],)])) and result.ok
    wrong = copy.deepcopy(right)
    wrong.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.1), "overlap"))
    [node for node in wrong.graph.node if node.op_type == "NonMaxSuppression"][-1].input[3] = "overlap"
    assert "detections match PyTorch's" in torch_onnx_q.verify(model, wrong, [([image],)]).problems[0]


@pytest.mark.callers
def test_a_detector_that_scales_by_the_image_needs_its_size():
    with pytest.raises(ExportError, match=r"transform.*Make the height and width static"):
        exported(detector("FasterRCNN"), [torch.rand(3, 60, 80)], dynamic_shapes=([{1: "height"}],))


@pytest.mark.callers
def test_the_command_loads_an_archive_that_needs_torchvision(tmp_path):
    torch.jit._serialization.save(archived(detector("FasterRCNN")), str(tmp_path / "m.pt"))
    torch.save(([torch.rand(3, 60, 80)],), tmp_path / "x.pt")
    command = [sys.executable, "-m", "torch_onnx_q", "export", "m.pt", "--inputs", "x.pt"]
    assert "Verification passed" in subprocess.check_output(command, cwd=tmp_path, text=True)


HELPERS = """
from typing import Dict, List, Optional, Tuple
import torch

@torch.jit._script.script
class Gain:
    def __init__(self, value: float):
        self.value, self.shift = value, torch.arange(8.0) * value

    def apply(self, x):
        return x * self.value + self.shift

    def louder(self):
        self.value *= 2

class Model(torch.nn.Module):
    some: List[Gain]
    named: Dict[str, Gain]
    pair: Tuple[int, Gain]
    maybe: Optional[Gain]
    absent: Optional[Gain]

    def __init__(self, grows: bool):
        super().__init__()
        self.fc, self.grows = torch.nn.Linear(8, 8), grows
        self.one, self.some, self.named = Gain(2.0), [Gain(3.0), Gain(-1.0)], {"a": Gain(0.5)}
        self.pair, self.maybe, self.absent = (1, Gain(0.25)), Gain(1.5), None

    def forward(self, x):
        if self.grows:
            self.one.louder()
        x = self.pair[1].apply(self.named["a"].apply(self.one.apply(self.fc(x))))
        for gain in self.some:
            x = gain.apply(x)
        for optional in [self.maybe, self.absent]:
            if optional is not None:
                x = optional.apply(x)
        return x

for grows in (False, True):
    model = torch.ao.quantization.quantize_dynamic(Model(grows).eval())
    torch.jit._serialization.save(torch.jit._script.script(model), f"{grows}.pt")
"""


def test_an_archive_holds_objects_whose_classes_are_not_defined_here(tmp_path):
    (tmp_path / "helpers.py").write_text(HELPERS, encoding="utf-8")
    subprocess.run([sys.executable, "helpers.py"], cwd=tmp_path, check=True)
    steady, growing = (torch.jit._serialization.load(tmp_path / f"{grows}.pt") for grows in (False, True))
    x = torch.randn(2, 8)
    assert exported(steady, x, verify=True).db(x) > 100
    with pytest.raises(ExportError, match=r"changes 'one\.value', in an object"):
        exported(growing, x)
