"""Networks for tests: a MobileNet, random ones built from the operator table, and random ones of every flow."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx
from torchao import quantization as ao

import zoo
from support import Net, archived, dynamic, static


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width), nn.Hardswish()),
            nn.Conv2d(2 * width, width, 1),
        )
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width, width, 1), nn.Hardsigmoid())
        self.scale, self.skip = FloatFunctional(), FloatFunctional()

    def forward(self, x):
        y = self.body(x)
        return self.skip.add(x, self.scale.mul(y, self.excite(y)))


class MobileNet(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.ReLU6(inplace=True))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(width, 10))

    def forward(self, x):
        x = self.blocks(self.stem(self.quant(x)))
        return self.dequant(self.head(torch.flatten(F.adaptive_avg_pool2d(x, (1, 1)), 1)))


def eager_mobilenet(x, **size):
    model = MobileNet(**size).eval()
    for block in model.blocks:
        tq.fuse_modules(block.body, ["0", "1", "2"], inplace=True)
    model.qconfig = tq.QConfig(tq.MinMaxObserver.with_args(reduce_range=True), tq.default_per_channel_weight_observer)
    tq.prepare(model, inplace=True)(x)
    return tq.convert(model)


def _function(function):
    return Net(lambda m, x: function(m.f, x), f=FloatFunctional())


def _scalar(r, c):
    name, number = r.choice(["add_scalar", "mul_scalar"]), r.uniform(-4, 4)
    return _function(lambda f, x: getattr(f, name)(x, number))


def _conv(r, c):
    size = r.choice([1, 2, 3])
    conv = nn.Conv2d(
        c, c, size, r.choice([1, 1, 2]), r.choice([size // 2, 1]), groups=r.choice([1, 2, c]), bias=r.random() < 0.8
    )
    return tq.fuse_modules(nn.Sequential(conv, nn.ReLU()).eval(), ["0", "1"]) if r.random() < 0.4 else conv


# Each takes a random source and the number of channels, which it keeps. Sizes may change, and stay at least 1.
LAYERS = {
    "conv": _conv,
    "conv_transpose": lambda r, c: nn.ConvTranspose2d(c, c, r.choice([2, 3]), r.choice([1, 2])),
    "linear": lambda r, c: Net(lambda m, x: m.fc(x.transpose(1, 3)).transpose(1, 3), fc=nn.Linear(c, c)),
    "norm": lambda r, c: r.choice([nn.BatchNorm2d(c), nn.GroupNorm(2, c), nn.InstanceNorm2d(c, affine=True)]),
    "clip": lambda r, c: r.choice([nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.Hardtanh(-r.random(), r.random())]),
    "activation": lambda r, c: r.choice(
        [nn.Hardswish, nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Hardsigmoid, nn.GELU, nn.PReLU, nn.Dropout]
    )(),
    "max_pool": lambda r, c: nn.MaxPool2d(r.choice([2, 3]), r.choice([1, 2]), 1, ceil_mode=r.random() < 0.5),
    "average": lambda r, c: nn.AvgPool2d(r.choice([2, 3]), r.choice([1, 2]), 1, r.random() < 0.5, r.random() < 0.5),
    "adaptive": lambda r, c: nn.AdaptiveAvgPool2d(r.choice([1, 2, 3, (4, 2)])),
    "resize": lambda r, c: nn.Upsample(
        scale_factor=r.choice([1.03, 1.5, 2, 2.03]), mode=r.choice(["nearest", "bilinear"])
    ),
    "pad": lambda r, c: nn.ConstantPad2d((1, 0, r.choice([0, 2]), 1), r.uniform(-1, 1)),
    "add": lambda r, c: _function(
        r.choice([lambda f, x: f.add(x, x.flip(1)), lambda f, x: f.add_relu(x, x[:, :1]), lambda f, x: f.add(x, x)])
    ),
    "mul": lambda r, c: _function(
        r.choice([lambda f, x: f.mul(x, x.sigmoid()), lambda f, x: f.mul(x, x.mean((2, 3), keepdim=True))])
    ),
    "scalar": _scalar,
    "matmul": lambda r, c: _function(lambda f, x: f.matmul(x, x.transpose(2, 3))),
    "cat": lambda r, c: _function(
        r.choice([lambda f, x: f.cat([x, x.tanh()], 2), lambda f, x: torch.cat([x.sigmoid(), x], 3)])
    ),
    "move": lambda r, c: _function(
        r.choice(
            [
                lambda f, x: x.transpose(2, 3),
                lambda f, x: F.channel_shuffle(x, 2),
                lambda f, x: torch.cat(x.chunk(2, 1)[::-1], 1),
                lambda f, x: x[:, :, ::2].contiguous(),
            ]
        )
    ),
}


def random_network(seed):
    """A statically quantized network, and an input."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    torch.backends.quantized.engine = r.choice(["x86", "x86", "fbgemm", "onednn"])
    channels, names = r.choice([4, 16]), r.choices(list(LAYERS), [4] + [1] * (len(LAYERS) - 1), k=r.randint(2, 5))
    body = nn.Sequential(*(LAYERS[name](r, channels) for name in names))
    per_channel = r.random() < 0.5 and not any(isinstance(m, (nn.PReLU, nn.ConvTranspose2d)) for m in body.modules())
    weights = tq.default_per_channel_weight_observer if per_channel else tq.default_weight_observer
    weights = weights.with_args(quant_min=-64, quant_max=63)  # With 8 bits, some of PyTorch's own kernels saturate.
    x = torch.randn(2, channels, r.randint(4, 8), r.randint(4, 8)) * r.choice([0.1, 1, 10]) + r.choice([0, 0, 1])
    return static(body, x, tq.QConfig(tq.MinMaxObserver.with_args(reduce_range=r.random() < 0.7), weights)), x


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class OnChannels(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(1, 3)).transpose(1, 3)


class OnRows(nn.Module):
    """A sequence layer along the height."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        rows = x.mean(3).transpose(1, 2)
        y = self.layer(rows, rows, rows)[0] if isinstance(self.layer, nn.MultiheadAttention) else self.layer(rows)[0]
        return x + y.transpose(1, 2).unsqueeze(3)


def _resize(r):
    mode = r.choice(["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
    settings = {"mode": mode, **r.choice([{"scale_factor": r.choice([0.7, 0.9, 1.1, 1.5, 2, 2.3])}, {"size": (5, 7)}])}
    if mode.startswith("bi"):
        settings |= {"align_corners": r.random() < 0.3, "antialias": r.random() < 0.3}
    return lambda x: F.interpolate(x, **settings)


def _pad(r):
    pads, mode = [r.choice([-1, 0, 1, 2]) for _ in range(4)], r.choice(["constant", "reflect", "replicate", "circular"])
    return lambda x: F.pad(x, pads, mode)


def _average(r):
    settings = (r.choice([2, 3]), r.choice([1, 2]), r.choice([0, 1]), r.random() < 0.5, r.random() < 0.5)
    divisor = r.choice([None, None, 3])
    return lambda x: F.avg_pool2d(x, *settings, divisor)


def _adaptive(r):
    pool, size = r.choice([F.adaptive_avg_pool2d, F.adaptive_max_pool2d]), r.choice([1, 2, 3, 7, (None, 2), (4, 1)])
    return lambda x: pool(x, size)


_ORDER = torch.tensor([3, 0, 2, 1, 7, 6, 4, 5], dtype=torch.int32)
# Ordinary code on an image with 8 channels, which it keeps.
FUNCTIONS = [
    lambda x: F.avg_pool2d(x, x.shape[2:]) + x,
    lambda x: F.max_pool2d(x, (x.shape[2], 1)) * x.sigmoid(),
    lambda x: F.avg_pool2d(x, (x.shape[2] // 2 + 1, 1)),
    lambda x: F.max_pool1d(x.flatten(2), 2, ceil_mode=True).unsqueeze(2),
    lambda x: F.avg_pool1d(x.flatten(2), 3, 2, 1).unsqueeze(3),
    lambda x: F.adaptive_max_pool1d(x.flatten(2), 5).unsqueeze(2),
    lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.interpolate(x[:, :, ::2, ::2], x.shape[2:]) + x,
    lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
    lambda x: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2),
    lambda x: F.group_norm(x, 2) + F.layer_norm(x.transpose(1, 3), [8]).transpose(1, 3),
    lambda x: F.normalize(x, dim=1) + F.softmax(x, 2) + F.log_softmax(x, 1) / 9,
    lambda x: F.gelu(x) + F.silu(x) - F.mish(x) * F.softplus(x),
    lambda x: F.glu(torch.cat([x, x.flip(3)], 1), 1),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    lambda x: F.scaled_dot_product_attention(x.mean(3), x.mean(3), x.amax(3)).unsqueeze(3),
    lambda x: torch.atan2(x.relu(), x.flip(1).abs() + 1),
    lambda x: x[:, _ORDER],
    lambda x: x[:, :, : x.shape[2] // 2 + 1],
    lambda x: x[:, :, -3:, 1:],
    lambda x: x[..., :5] + x[..., -1:],
    lambda x: x.roll(1, 2) + x.cumsum(3) / x.shape[3],
    lambda x: x.mean(3, keepdim=True).squeeze(3).squeeze(1).unsqueeze(2),
    lambda x: x.transpose(0, 2).float().transpose(0, 2).tril(),
    lambda x: x.sort(3)[0] + x.topk(2, 1)[0].sum(1, keepdim=True),
    lambda x: x + x.var(1, keepdim=True) + torch.logsumexp(x, 2, keepdim=True),
    lambda x: x * torch.linspace(0, 1, x.shape[3]) + torch.arange(x.shape[2])[:, None] / x.shape[2],
    lambda x: x.repeat_interleave(2, 2).diff(dim=2),
    lambda x: x.masked_fill(torch.arange(x.shape[3]) % 2 == 0, 0.5).clamp(-2, 2),
    lambda x: torch.stack([row * 2 for row in x]),
    lambda x: torch.stack(x.unbind(1)[::-1], 1),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: torch.einsum("bchw,bcgw->bchg", x, x) / 4,
    lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1)[:, :, :1] * 2, dim=1),
    lambda x: torch.fft.rfft2(x).abs() / 4,
    lambda x: x.reshape(x.shape[0], 8, -1, 1)[:, :, :9],
    lambda x: x.unfold(1, 1, 1).squeeze(4) - x.amax((2, 3), keepdim=True),
]


def _float_step(r):
    kind = r.random()
    if kind < 0.1:
        recurrent = r.choice([nn.GRU, nn.LSTM, nn.RNN, None])
        return OnRows(recurrent(8, 8, batch_first=True) if recurrent else nn.MultiheadAttention(8, 2, batch_first=True))
    return Step(r.choice([_resize, _resize, _pad, _average, _adaptive])(r) if kind < 0.45 else r.choice(FUNCTIONS))


def _by_torchao(config):
    def quantize(model, x):
        ao.quantize_(model, config(), lambda module, name: type(module) is nn.Linear)
        return model

    return quantize


def _around_float_steps(prepare, mapping):
    def quantize(model, x):
        settings = torch.ao.quantization.fx.custom_config.PrepareCustomConfig()
        settings.set_non_traceable_module_classes([Step, OnRows])
        prepared = prepare(model, mapping(), (x,), prepare_custom_config=settings)
        prepared(x)
        return prepared

    return quantize


_fx = _around_float_steps(quantize_fx.prepare_fx, tq.get_default_qconfig_mapping)
_qat = _around_float_steps(quantize_fx.prepare_qat_fx, tq.get_default_qat_qconfig_mapping)


def _pt2e(model, x, axes):
    from torchao.quantization.pt2e import quantize_pt2e

    graph = torch.export.export(model, (x,), dynamic_shapes=(dict.fromkeys(axes, torch.export.Dim.AUTO),)).module()
    prepared = quantize_pt2e.prepare_pt2e(graph, zoo.quantizer("x86"))
    prepared(x)
    return quantize_pt2e.convert_pt2e(prepared)


FLOWS = {
    "dynamic": lambda model, x: dynamic(model),
    "float16": lambda model, x: dynamic(model, tq.float16_dynamic_qconfig),
    "fx": lambda model, x: quantize_fx.convert_fx(_fx(model, x)).eval(),
    "qat": lambda model, x: _qat(model.train(), x).apply(tq.disable_observer).eval(),
    "int8_weights": _by_torchao(ao.Int8WeightOnlyConfig),
    "int4_weights": _by_torchao(lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(4))),
    "int8_activations": _by_torchao(ao.Int8DynamicActivationInt8WeightConfig),
    "traced": lambda model, x: archived(dynamic(model), (x,)),
}


@torch.no_grad()
def mixed_network(seed):
    """Quantized layers of any flow among float operators: its flow, the model, an input, and its dynamic axes."""
    r = random.Random(seed)
    torch.manual_seed(seed)
    torch.backends.quantized.engine = "x86"
    layers = [OnChannels(nn.Linear(8, 8)), *r.choice([[], [nn.Conv2d(8, 8, 3, r.choice([1, 2]), 1), nn.ReLU()]])]
    for _ in range(r.randint(1, 3)):
        layers.insert(r.randint(0, len(layers)), _float_step(r))
    x = torch.randn(r.choice([1, 2, 3]), 8, r.choice([1, 4, 6, 7, 8, 10]), r.choice([4, 6, 7, 9, 10]))
    axes, flow = r.choice([(), (0,), (0,), (2,), (0, 2), (2, 3), (0, 2, 3)]), r.choice([*FLOWS, "pt2e"])
    model = nn.Sequential(*layers).eval()
    return flow, _pt2e(model, x, axes) if flow == "pt2e" else FLOWS[flow](model, x), x, axes
