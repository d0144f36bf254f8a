"""Quantization in plain arithmetic, however it is spelled."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_onnx_q
from promise import kept, noise
from support import File, Net, exported, mlp
from torch_onnx_q._custom_quantizers._qparams import find_qparams
from torch_onnx_q._custom_quantizers._rule import follow

ROWS, IMAGES = noise(6, 64), noise(2, 16, 6, 6)


class RoundThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.round())
    backward = staticmethod(lambda context, gradient: gradient)


@torch.library.custom_op("testing::fake_quantize", mutates_args=())
def custom(x: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    return (x / step).round().clamp(-127, 127) * step


custom.register_fake(lambda x, step: torch.empty_like(x))


def learned(x, step):
    step = (step - step / 100).detach() + step / 100
    x = (x / step).clamp(-128, 127)
    return ((x.round() - x).detach() + x) * step


def by_where(x, step):
    codes = torch.round(x * (1 / step))
    return torch.where(codes > 127, 127.0, torch.where(codes < -127, -127.0, codes)).mul(step)


SPELLINGS = {
    "learned step": learned,
    "function": lambda x, step: RoundThrough.apply(x / step).clamp(-127, 127) * step,
    "outer estimator": lambda x, step: x + ((x / step).round().clip(-127, 127) * step - x).detach(),
    "in place": lambda x, step: x.clone().div_(step).round_().clamp_(-127, 127).mul_(step),
    "zero point": lambda x, step: step * (((x / step).round() + 120).clamp(0, 255) - 120),
    "integers": lambda x, step: (x / step).round().clamp(-127, 127).to(torch.int8) * step,
    "half up": lambda x, step: (x / step + 0.5).floor().clamp(-127, 127) / (1 / step),
    "where": by_where,
    "operator": custom,
}


def by_hand(layer, on_weight, on_input):
    def run(m, x):
        step = m.layer.weight.abs().amax(tuple(range(1, m.layer.weight.dim())), keepdim=True) / 127
        operands = on_input(x, m.step), on_weight(m.layer.weight, step), m.layer.bias
        return F.linear(*operands) if isinstance(m.layer, nn.Linear) else m.layer._conv_forward(*operands)

    return Net(run, layer=layer, step=nn.Parameter(torch.tensor(0.03)))


def perceptron(on_weight, on_input):
    first, second = (by_hand(nn.Linear(*sizes), on_weight, on_input) for sizes in ((64, 96), (96, 32)))
    return nn.Sequential(first, nn.ReLU(), second).eval()


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reaches_integer_kernels(name):
    file = kept(perceptron(SPELLINGS[name], SPELLINGS[name]), ROWS, 40)
    assert {activations for _, activations in file.schemes} == {"static, 8 bits"}
    assert file.integer_kernels == 2 and not file.float_kernels and file.largest_float() <= 96


@pytest.mark.parametrize(
    "layer, inputs", [(lambda: nn.Linear(64, 64), ROWS), (lambda: nn.Conv2d(16, 16, 3, padding=1), IMAGES)]
)
def test_layers_with_nothing_between_them(layer, inputs):
    model = nn.Sequential(*(by_hand(layer(), learned, lambda x, step: x) for _ in range(3))).eval()
    file = kept(model, inputs, 100)
    assert file.schemes == {("int8 per channel", "float")} and len(file.verified.layers) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_convolutions(dtype):
    first, second = (by_hand(nn.Conv2d(16, 16, 3, padding=1), learned, learned) for _ in range(2))
    model = nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second).eval().to(dtype)
    file = kept(model, noise(2, 16, 6, 6, dtype=dtype), 40 if dtype == torch.float32 else 28)
    assert file.schemes == {("int8 per channel", "static, 8 bits")} and not file.float_kernels


def per_token(x, _):
    scale = 127 / x.abs().max(-1, keepdim=True).values.clamp(min=1e-5)
    return x + ((x * scale).round().clamp(-128, 127) / scale - x).detach()


def asymmetric(x, _):
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    step = (high - low) / 255
    zero_point = (-low / step).round()
    return (((x / step).round() + zero_point).clamp(0, 255) - zero_point) * step


def unclamped(x, _):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round() * step


@pytest.mark.parametrize("on_input", [per_token, asymmetric, unclamped])
def test_ranges_chosen_at_run_time(on_input):
    file = kept(perceptron(learned, on_input), noise(2, 5, 64), 60, dynamic=(0, 1))
    assert file.schemes == {("int8 per channel", "dynamic, 8 bits")} and not file.float_kernels


def test_ties_of_another_rounding_are_kept():
    model = perceptron(learned, lambda x, _: (x * 16 + 0.5).floor().clamp(-128, 127) / 16)
    file = kept(model, ROWS, 60)
    assert not file.float_kernels and file.db(torch.arange(-64, 64).reshape(2, 64) / 32) > 100


def from_the_minimum(x, _):
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    zero_point = (-low / step).round()
    return (((x / step).round() + zero_point).clamp(0, 15) - zero_point) * step


def half_up(x, step):
    return (x / step + 0.5).floor().clamp(-127, 127) * step


def with_a_dead_zone(x, _):
    steps = (x / 0.003).round().clamp(-2047, 2047)
    return torch.where(steps.abs() <= 2, 0, steps) * 0.003


@pytest.mark.parametrize(
    "on_input, change",
    [
        (from_the_minimum, lambda x: (x * 0.05).sigmoid()),
        (lambda x, _: (x / (x.std() / 4)).round() * (x.std() / 4), lambda x: F.pad(x[:, 1:], (0, 1), value=1e3)),
        (lambda x, _: half_up(half_up(x, 0.1), 0.2), lambda x: x),
        (with_a_dead_zone, lambda x: x / 100),
    ],
)
def test_what_only_resembles_a_grid_keeps_its_arithmetic(on_input, change):
    file = kept(by_hand(nn.Linear(64, 32), learned, on_input).eval(), ROWS, 60)
    assert file.db(change(noise(200, 64)(0)[0])) > 60


def above_the_minimum(x, _):
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 255
    return ((x - low) / step).round().clamp(0, 255) * step + low


def with_a_learned_offset(x, step):
    return ((x - 0.31) / step).round().clamp(-128, 127) * step + 0.31


@pytest.mark.parametrize("on_input", [from_the_minimum, above_the_minimum, with_a_learned_offset])
def test_inputs_without_a_code_for_zero(on_input):
    file = kept(by_hand(nn.Linear(64, 32), learned, on_input).eval(), ROWS, 60)
    assert file.integer_kernels and not file.float_kernels and file.db(ROWS(0)[0] / 100 + 1) > 60


def test_a_short_example_does_not_hide_the_levels_of_a_range_over_its_axis():
    def per_column(x, _):
        low, high = x.aminmax(dim=0, keepdim=True)
        width = (high - low).clamp(min=1e-8)
        return (((x - low) / width).clamp(0, 1) * 255 + 0.5).floor() / 255 * width + low

    file = kept(by_hand(nn.Linear(64, 32), learned, per_column).eval(), noise(2, 64), 60)
    assert file.db(*noise(16, 64)(0)) > 60


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x: F.linear(above_the_minimum(x, None), dorefa(m.layer.weight[0], None)),
        lambda m, x: F.linear(learned(x, m.step) + 1 / x.shape[0], learned(m.layer.weight, m.step / 30)),
    ],
)
def test_an_offset_beside_a_vector_or_from_a_size(product):
    model = Net(product, layer=nn.Linear(64, 32), step=nn.Parameter(torch.tensor(0.03)))
    assert kept(model.eval(), ROWS, 60).layers


def dorefa(weight, _):
    unit = weight.tanh() / (2 * weight.tanh().abs().max()) + 0.5
    return 2 * (unit * 15).round() / 15 - 1


@pytest.mark.parametrize("on_input", [learned, asymmetric])
@pytest.mark.parametrize("layer, inputs", [(nn.Linear(64, 32), ROWS), (nn.Conv2d(16, 8, 3, padding=1), IMAGES)])
def test_weights_with_an_offset(layer, inputs, on_input):
    file = kept(by_hand(layer, dorefa, on_input).eval(), inputs, 60)
    assert file.integer_kernels and not file.float_kernels


def asymmetric_over(x, axes):
    low, high = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
    step = (high - low) / 255
    zero_point = (-low / step).round()
    return (((x / step).round() + zero_point).clamp(0, 255) - zero_point) * step


@pytest.mark.parametrize("axes, is_integer", [((0, 1, 2, 3), True), ((1, 2, 3), True), ((0, 2, 3), False), (3, False)])
def test_convolutions_with_ranges_chosen_at_run_time(axes, is_integer):
    """A scale that differs within a window cannot be taken out of its sum."""
    model = by_hand(nn.Conv2d(16, 8, 3, padding=1), learned, lambda x, _: asymmetric_over(x, axes))
    assert kept(model.eval(), IMAGES, 60).float_kernels == (not is_integer)


PRODUCTS = {
    "right": lambda x, w: x @ w.T,
    "left": lambda x, w: (w @ x.mT).mT,
    "einsum": lambda x, w: torch.einsum("bti,oi->bot", x, w),
    "einsum, weight first": lambda x, w: torch.einsum("io, ...i -> ...o", w.T, x),
    "einsum, inner axis": lambda x, w: torch.einsum("bit,oi->bto", x.transpose(1, 2), w),
}


@pytest.mark.parametrize(
    "on_input, dtype", [(learned, torch.float32), (per_token, torch.float32), (learned, torch.bfloat16)]
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_form_of_a_product_reaches_integer_kernels(name, on_input, dtype):
    model = Net(
        lambda m, x: PRODUCTS[name](on_input(x, m.step), learned(m.layer.weight, m.step / 30)),
        layer=nn.Linear(64, 32),
        step=nn.Parameter(torch.tensor(0.03)),
    )
    file = kept(
        model.eval().to(dtype), noise(2, 5, 64, dtype=dtype), 60 if dtype == torch.float32 else 28, dynamic=(0, 1)
    )
    assert file.integer_kernels and not file.float_kernels and not file.kernels["Einsum"]


def test_a_convolution_after_another_rounding_stays_on_integers():
    assert not kept(by_hand(nn.Conv2d(16, 16, 3), learned, half_up).eval(), IMAGES, 60).float_kernels


def test_a_write_to_a_parameter_is_refused_by_name():
    def binarised(m, x):
        m.layer.weight.data = m.layer.weight.data.sign()
        return m.layer(x)

    model = nn.Sequential(Net(binarised, layer=nn.Linear(64, 8))).eval()
    before = model[0].layer.weight.clone()
    with pytest.raises(torch_onnx_q.ExportError, match=r"module '0'.*assigns to `.data`"):
        exported(model, *ROWS(0))
    assert torch.equal(model[0].layer.weight, before)


def test_codes_without_bounds_are_not_clipped():
    file = kept(perceptron(learned, lambda x, step: (x / step).round() * step), ROWS, 60)
    assert file.schemes == {("int8 per channel", "rounded in float")} and file.db(ROWS(0)[0] * 100) > 80


def ternary(weight, _):
    scale = weight.abs().mean()
    return weight + ((weight / scale).round().clamp(-1, 1) * scale - weight).detach()


def in_groups(bits, length=16):
    def fake(weight, _):
        groups = weight.reshape(-1, length)
        low, high = groups.aminmax(dim=1, keepdim=True)
        step = (high - low) / (2**bits - 1)
        return (((groups - low) / step).round() * step + low).reshape(weight.shape)

    return fake


def as_float8(weight, step):
    return (weight / step).to(torch.float8_e4m3fn).float() * step


@pytest.mark.parametrize(
    "on_weight, scheme, bits",
    [
        (ternary, "int2 per tensor", 2),
        (lambda w, step: w.sign() * step, "int2 per channel", 2.5),
        (in_groups(1), "uint1 in groups of 16", 5),
        (in_groups(3), "uint3 in groups of 16", 7),
        (in_groups(6), "uint6 in groups of 16", 10),
        (as_float8, "float8_e4m3fn per channel", 8.5),
    ],
)
def test_weights_take_their_own_width(on_weight, scheme, bits):
    file = kept(perceptron(on_weight, lambda x, _: x), ROWS, 100)
    assert file.schemes == {(scheme, "float")} and file.bytes <= 96 * 96 * bits / 8 + 800


def stored(function, **tensors):
    module = Net(function)
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return nn.Sequential(module).eval()


def codes(dtype=torch.int8):
    return torch.randn(64, 64).mul(30).clamp(-127, 127).to(dtype)


def nibbles(m, x):
    unpacked = (m.packed[..., None] >> torch.arange(0, 32, 4)) & 15
    return x @ ((unpacked.flatten(1) - 8) * m.scale).T


def halves(m, x):
    weight = torch.empty(64, 64)
    weight[:32], weight[32:] = m.packed >> 4, m.packed & 15
    return x @ ((weight - 8) * m.scale).T


def in_order(m, x):
    return x @ (m.scale[m.groups] * (m.codes - m.zeros[m.groups]))


def shuffled(width):
    tensors = {"scale": torch.rand(4, 64), "zeros": torch.randint(16, (4, 64), dtype=torch.int8)}
    groups = torch.randperm(width) // 16
    return stored(in_order, codes=torch.randint(16, (width, 64), dtype=torch.int8), groups=groups, **tensors)


def scale():
    return torch.rand(64, 1)


STORED = {
    "int8": (
        lambda: stored(lambda m, x: F.linear(x, m.codes * m.scale), codes=codes(), scale=scale()),
        "int8 per channel",
    ),
    "scaled after": (lambda: stored(lambda m, x: x @ m.codes.float() * 0.1, codes=codes()), "int8 per tensor"),
    "on the left": (lambda: stored(lambda m, x: (m.codes.float() @ x.T).T, codes=codes()), "int8 per tensor"),
    "einsum": (
        lambda: stored(lambda m, x: torch.einsum("bi,oi->bo", x, m.codes / 9), codes=codes()),
        "int8 per tensor",
    ),
    "nibbles": (
        lambda: stored(nibbles, packed=torch.randint(2**31, (64, 8)).int(), scale=scale()),
        "uint4 per channel",
    ),
    "halves": (
        lambda: stored(halves, packed=codes()[:32].view(torch.uint8).clone(), scale=scale()),
        "uint4 per channel",
    ),
    "float8": (
        lambda: stored(lambda m, x: F.linear(x, m.codes.float()), codes=codes(torch.float8_e4m3fn)),
        "float8_e4m3fn per tensor",
    ),
    "codebook": (
        lambda: stored(lambda m, x: F.linear(x, m.book[m.codes.long()]), book=torch.randn(16), codes=codes() % 16),
        "table16 per tensor",
    ),
    "signs": (lambda: stored(lambda m, x: x @ torch.where(m.signs, 1.0, -1.0), signs=codes() > 0), "int2 per tensor"),
    "order": (lambda: shuffled(64), "uint4 in groups of 16, in activation order"),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_codes(name):
    make, scheme = STORED[name]
    model = make()
    file = kept(model, ROWS, 100)
    assert file.schemes == {(scheme, "float")} and file.bytes <= sum(tensor.nbytes for tensor in model.buffers()) + 400


@pytest.mark.parametrize("width", [64, 56])
def test_a_column_order_and_a_short_group_stay_packed_in_onnx_runtime(width):
    file = kept(shuffled(width), noise(6, width), 100, target="onnxruntime")
    assert file.kernels["MatMulNBits"] == 1 and not file.float_kernels


def test_a_bias_that_is_broadcast_in_onnx_runtime():
    model = stored(lambda m, x: torch.addmm(m.bias, x, m.codes / 3), codes=codes() % 16, bias=torch.ones(1))
    assert kept(model, ROWS, 100, "onnxruntime").kernels["MatMulNBits"] == 1


def test_a_weight_that_onnx_runtime_expands_is_named():
    (note,) = [
        note for note in kept(STORED["float8"][0](), ROWS, 100, "onnxruntime").notes if "no packed kernel" in note
    ]
    assert "float8_e4m3fn" in note and note.endswith("In: 0.")


def test_a_program_and_the_old_flag_take_the_same_route(path):
    model, (x,) = perceptron(learned, learned), ROWS(0)
    assert not exported(torch.export.export(model, (x,)), x).float_kernels
    torch_onnx_q.export(model, (x,), path, dynamo=False)
    file = File(path, model)
    assert not file.float_kernels and file.db(x) > 40


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.body((x * 9).round().clamp(-9, 9) / 9),
        lambda m, x: m.body(x).round(),
    ],
)
@pytest.mark.filterwarnings("ignore::torch_onnx_q.ExportWarning")
def test_a_float_model_that_rounds_keeps_its_stock_graph(function):
    model, (x,) = Net(function, body=mlp(64)), ROWS(0)
    stock = torch.onnx.export(model, (x,), verbose=False).model_proto.graph
    assert [node.op_type for node in exported(model, x).proto.graph.node] == [node.op_type for node in stock.node]


def test_a_matrix_of_zeros_and_ones_is_no_weight():
    model = stored(lambda m, x: x @ m.neighbours.float(), neighbours=torch.randn(64, 64) > 0)
    assert not any(layer.is_quantized for layer in torch_onnx_q.analyze(model, ROWS(0)).layers)


def test_a_wrong_reading_is_not_accepted():
    values, other = codes(), torch.randn(64, 64)

    def changed_through_a_view():
        weight = values * 0.1
        weight[3] = other[3]
        return weight

    assert follow(lambda: values * 0.1) is not None and follow(changed_through_a_view) is None


@given(st.integers(2, 8), st.sampled_from([4, 16, 24]), st.booleans(), st.integers(0, 99))
def test_the_rule_gives_back_the_codes_that_went_in(bits, group, transposed, seed):
    torch.manual_seed(seed)
    given_codes, blocks = torch.randint(2**bits, (12, 64), dtype=torch.uint8), torch.arange(64) // group
    scales, zeros = torch.rand(12, 16) + 0.1, torch.randint(1, 2**bits, (12, 16))

    def compute():
        if transposed:
            return (scales.T[blocks] * (given_codes.T - zeros.T[blocks])).T
        return (given_codes.float() - zeros[:, blocks]) * scales[:, blocks]

    weight = follow(compute)
    assert torch.equal(weight.codes, given_codes) and weight.block == (1, group)
    assert torch.equal(weight.scales, scales[:, : blocks.max() + 1]) and torch.equal(weight.values(), compute())


@given(st.floats(1e-4, 10), st.integers(0, 255))
def test_the_grid_of_pytorchs_fake_quantizer(step, zero_point):
    def quantize(x):
        return torch.fake_quantize_per_tensor_affine(x, step, zero_point, 0, 255)

    grid, x = find_qparams(quantize), (torch.arange(-300, 300) + 0.3).reshape(2, -1) * step
    assert grid.high - grid.low == 255 and torch.allclose(grid.round_trip(x), quantize(x), rtol=1e-6)
