"""What users stored with an earlier release opens and verifies."""

import json

import onnx
import pytest
import torch

import released
import torch_onnx_q
from support import File, exported

FIRST = released.DATA / "release-0.2.0"


def each_stored(pattern):
    paths = sorted(released.DATA.glob(f"release-*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("stored", paths, ids=lambda path: f"{path.parent.name}-{path.stem}")


@each_stored("*.onnx")
def test_a_file_verifies_layer_by_layer(stored):
    build, x, _ = released.MODELS[stored.stem]
    result = torch_onnx_q.verify(build(), stored, [(x,)])
    assert result.ok and result.layers, result
    assert not any("compared by value" in note or "only by running" in note for note in result.notes)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 saved them")
@each_stored("*.pt2")
def test_a_saved_program_runs_and_exports_as_its_model(stored):
    build, x, _ = released.MODELS[stored.stem]
    program, model = torch.export.load(stored), build()
    torch.testing.assert_close(program.module()(x), model(x), rtol=1e-4, atol=1e-5)
    file = exported(program, x)
    file.model = model
    assert file.db(x) > 80
    assert any(tensor.itemsize == 1 and tensor.ndim > 1 for tensor in file.tensors.values())


@each_stored("schemas.json")
def test_no_primitive_has_changed_its_schema(stored):
    assert set(json.loads(stored.read_text(encoding="utf-8"))) <= set(released.schemas())


def test_a_name_alone_exempts_no_weight_from_checking():
    assert "1.weight_coarsened" in File(FIRST / "static.onnx").tensors
    build, x, _ = released.MODELS["static-openvino"]
    proto = onnx.load(FIRST / "static-openvino.onnx")
    weight = next(tensor for tensor in proto.graph.initializer if tensor.name == "1.weight")
    codes = onnx.numpy_helper.to_array(weight).copy()
    codes[0, 0, 0, 0] += 1
    weight.CopyFrom(onnx.numpy_helper.from_array(codes, "1.weight_coarsened"))
    for node in proto.graph.node:
        node.input[:] = [weight.name if name == "1.weight" else name for name in node.input]
    assert "the integers of '1.weight_coarsened' are not" in torch_onnx_q.verify(build(), proto, [(x,)]).verdict()
