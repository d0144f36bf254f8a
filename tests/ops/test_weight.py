"""Each kind of Weight gives its library's values, stays small in a file, and names its scheme."""

import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization as tq
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import acme
import torch_onnx_q
from support import dynamic, exported
from torch_onnx_q._ops._elements import E2M1, E8M0, Int, LookupTable, element_of
from torch_onnx_q._ops._weight import Weight

ROWS = 24


def nibbles(codes):
    codes = nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def lookup_table():
    codes, levels, scale = torch.randint(16, (ROWS, 128)), torch.randn(16), torch.rand(ROWS, 2)
    fields = {"element": LookupTable("acme4", levels), "block": (1, 64), "scale": scale, "packed_width": 128}
    return levels[codes] * scale.repeat_interleave(64, 1), {"stored": nibbles(codes), **fields}


def short_last_block():
    codes, scale, zero_point = torch.randint(16, (ROWS, 101)), torch.rand(ROWS, 4), torch.randint(16, (ROWS, 4))
    values = (codes - zero_point.repeat_interleave(32, 1)[:, :101]) * scale.repeat_interleave(32, 1)[:, :101]
    fields = {"block": (1, 32), "scale": scale, "zero_point": zero_point.to(torch.uint8), "packed_width": 101}
    return values, {"stored": nibbles(codes), "element": Int(4, signed=False), **fields}


def short_blocks_on_both_axes():
    codes, scale = (torch.randn(ROWS, 40) * 50).to(torch.float8_e4m3fn), torch.rand(2, 3)
    values = codes.float() * scale.repeat_interleave(16, 0).repeat_interleave(16, 1)[:ROWS, :40]
    return values, {"stored": codes, "element": element_of(codes.dtype), "block": (16, 16), "scale": scale}


def column_order():
    codes, scale, group_of = torch.randint(-4, 4, (ROWS, 128)), torch.rand(ROWS, 4), torch.randperm(128) // 32
    fields = {"block": (1, 32), "scale": scale, "order": group_of.int(), "packed_width": 128}
    return codes * scale[:, group_of], {"stored": nibbles(codes + 8), "element": Int(3, signed=True), **fields}


def nvfp4():
    tensor = NVFP4Tensor.to_nvfp4(torch.randn(ROWS, 128), per_tensor_scale=torch.tensor(0.002))
    scale = Weight.of("0.weight_scale", tensor.scale.reshape(ROWS, 8), tensor.per_tensor_scale)
    fields = {"element": E2M1, "block": (1, 16), "scale": scale, "packed_width": 128}
    return tensor.dequantize(torch.float32), {"stored": tensor.qdata.view(torch.uint8), **fields}


def mxfp4():
    tensor = MXTensor.to_mx(torch.randn(ROWS, 128), torch.float4_e2m1fn_x2, 32)
    exponents = tensor.scale.view(torch.uint8).reshape(ROWS, 4)
    scale = Weight("0.weight_scale", exponents, E8M0, (ROWS, 4), torch.ones(1, 1))
    fields = {"element": E2M1, "block": (1, 32), "scale": scale, "packed_width": 128}
    return tensor.dequantize(torch.float32), {"stored": tensor.qdata.view(torch.uint8), **fields}


# The library's values and the fields of its Weight, the scheme, and the bytes that a code takes.
KINDS = [
    (lookup_table, "acme4 in groups of 64", 0.5),
    (short_last_block, "uint4 in groups of 32", 0.51),
    (short_blocks_on_both_axes, "float8_e4m3fn in blocks of 16 by 16", 1),
    (column_order, "int3 in groups of 32, in activation order", 0.5),
    (nvfp4, "float4_e2m1 in groups of 16, with float8_e4m3fn scales", 0.5),
    (mxfp4, "float4_e2m1 in groups of 32, with float8_e8m0 scales", 0.5),
]


@pytest.mark.parametrize("build, scheme, bytes_per_code", KINDS, ids=[kind[0].__name__ for kind in KINDS])
def test_a_kind_of_weight(build, scheme, bytes_per_code, acme_source, path):
    values, fields = build()
    torch.testing.assert_close(Weight("w", **fields).values(), values, rtol=1e-6, atol=0)
    model, x = acme.linear(values, **fields), torch.randn(3, values.shape[1])
    analysis = torch_onnx_q.analyze(model, (x,))
    assert analysis.error is None
    (layer,) = analysis.layers
    assert (layer.weights, layer.parameters, layer.is_quantized) == (scheme, values.numel(), True)
    for target in ("onnx", "onnxruntime"):
        with torch_onnx_q.options(target=target):
            file = exported(model, x, standard=False, verify=target == "onnx")
        assert file.db(x) > 120
        filled = -values.shape[1] % 32 * ROWS if file.kernels["MatMulNBits"] else 0  # It takes whole blocks.
        assert (
            file.tensors["0.weight"].nbytes <= bytes_per_code * (values.numel() + filled)
            and file.largest_float() <= 256
        )
    # ONNX Runtime would quantize the input of such a file, or lack its types.
    with torch_onnx_q.options(target="openvino"):
        torch_onnx_q.export(model, (x,), path, verbose=False, external_data=False)
    result = torch_onnx_q.verify(model, path, [(x,)])
    assert result.ok and result.layers, result
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
    assert all(tensor.size <= 256 for tensor in stored if tensor.dtype == "float32")


def test_packed_integers_reach_the_block_kernel(acme_source):
    codes, scale = torch.randint(-8, 8, (ROWS, 64)), torch.rand(ROWS, 2)
    fields = {"element": Int(4, signed=True), "block": (1, 32), "scale": scale, "packed_width": 64}
    model, x = (
        acme.linear(codes * scale.repeat_interleave(32, 1), stored=nibbles(codes + 8), **fields),
        torch.randn(3, 64),
    )
    with torch_onnx_q.options(target="onnxruntime"):
        file = exported(model, x, standard=False)
    assert file.db(x) > 120 and file.kernels["MatMulNBits"] == 1


def with_torchao(outputs, granularity, dtype=torch.int4):
    model = nn.Sequential(nn.Linear(128, outputs)).eval()
    ao.quantize_(model, ao.IntxWeightOnlyConfig(dtype, granularity))
    return model


def with_nf4():
    model = nn.Sequential(nn.Linear(128, 128)).eval()
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach()), requires_grad=False)
    return model


SCHEMES = {
    "as_many_groups_as_inputs": (lambda: with_torchao(32, ao.PerGroup(32)), "int4 in groups of 32"),
    "groups": (lambda: with_torchao(48, ao.PerGroup(64)), "int4 in groups of 64"),
    "one_output": (lambda: with_torchao(1, ao.PerGroup(32)), "int4 in groups of 32"),
    "one_group_in_a_row": (lambda: with_torchao(32, ao.PerGroup(128), torch.int8), "int8 per channel"),
    "tensor": (lambda: dynamic(nn.Sequential(nn.Linear(128, 128))), "int8 per tensor"),
    "channel": (lambda: dynamic(nn.Sequential(nn.Linear(128, 8)), tq.per_channel_dynamic_qconfig), "int8 per channel"),
    "nf4": (with_nf4, "nf4 in groups of 64"),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_the_scheme_that_users_see(name):
    build, scheme = SCHEMES[name]
    assert [layer.weights for layer in torch_onnx_q.analyze(build(), (torch.randn(2, 128),)).layers] == [scheme]


def test_codes_that_the_model_packs_are_never_held_at_a_byte_each(tmp_path):
    model, x = with_nf4(), torch.randn(2, 128)
    settings = {"verbose": False, "dump_exported_program": True, "artifacts_dir": tmp_path}
    lowered = torch_onnx_q.export(model, (x,), **settings).exported_program
    captured = torch.export.load(next(tmp_path.glob("*.pt2")))
    for program in (captured, lowered):
        assert max(tensor.nbytes for tensor in program.constants.values()) == 128 * 128 // 2
    torch.testing.assert_close(captured.module()(x), model(x))
    assert torch_onnx_q.analyze(model, (x,)).parameters["nf4"] == 128 * 128


def test_a_table_with_more_levels_than_the_layer_has_bytes(acme_source):
    codes, levels = torch.randint(16, (2, 8)), torch.randn(16)
    fields = {"element": LookupTable("acme4", levels), "block": (2, 8), "scale": torch.ones(1, 1), "packed_width": 8}
    analysis = torch_onnx_q.analyze(acme.linear(levels[codes], stored=nibbles(codes), **fields), (torch.randn(3, 8),))
    assert [layer.weights for layer in analysis.layers] == ["acme4 per tensor"] and not analysis.warnings


def test_a_layer_with_as_many_scales_as_bytes():
    model = nn.Sequential(nn.Linear(8, 4, bias=False)).eval()
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach(), 2, 2), requires_grad=False)
    analysis = torch_onnx_q.analyze(model, (torch.randn(3, 8),))
    assert [layer.weights for layer in analysis.layers] == ["nf4 in groups of 2"]
    assert (analysis.float_bytes, analysis.warnings) == (4 * 8 * 4, [])
