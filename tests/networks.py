"""Networks for tests: a MobileNet, and random ones built from the operator table."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq
from torch.ao.nn.quantized import FloatFunctional

from support import Net, static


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
