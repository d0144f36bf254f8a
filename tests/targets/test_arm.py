"""Files in ONNX Runtime on Arm, with and without dot-product instructions. The judge is PyTorch on this machine."""

import numpy as np
import onnxruntime
import pytest
import torch

import arm
import runtime_table
import torch_onnx_q
import zoo
from architectures import decoder
from flows import FLOWS
from folders import pretrained
from measuring import sqnr

pytestmark = pytest.mark.arm
SELECTION = ("Static, FX", "Dynamic linear", "int4 weights")


def test_only_one_core_has_dot_products():
    hardware_bits = "import ctypes; print(ctypes.CDLL(None).getauxval(16) >> 20 & 1)"  # HWCAP_ASIMDDP
    assert [arm.python_on(core, hardware_bits).strip() for core in arm.CORES] == ["1", "0"]


@pytest.mark.parametrize(
    "name", [name if name in SELECTION else pytest.param(name, marks=pytest.mark.long) for name in FLOWS]
)
def test_the_tables_column_for_arm_holds(name):
    assert runtime_table.cells(name, ["Arm"]) == runtime_table.documented(name, ["Arm"]) == ["yes"]


@pytest.mark.parametrize(
    ("target", "exact", "decibels"),
    [("onnxruntime", True, 100), ("onnxruntime", False, 25), pytest.param("onnx", True, 100, marks=pytest.mark.long)],
)
def test_a_decoder_gives_pytorchs_logits_for_a_prompt_and_a_later_token(target, exact, decibels, tmp_path):
    model, tokens = zoo.weight_only(decoder(tie_word_embeddings=True), 4), torch.randint(3, 96, (1, 12))
    with torch_onnx_q.options(exact=exact):
        pretrained(model, tmp_path, target, verify=False)
    names = [each.name for each in onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()]
    expected = model(tokens).logits[0].detach().numpy()
    for core in arm.CORES:
        state = [np.zeros((1, 2, 0, 16), np.float32)] * 4
        for start, end in ((0, 11), (11, 12)):
            feeds = dict(zip(names, [tokens[:, start:end].numpy(), np.ones((1, end), np.int64), *state]))
            logits, *state = arm.run_on(core, tmp_path / "model.onnx", feeds)
            assert sqnr(expected[end - 1], logits[0, -1]) > decibels, core
