"""The architectures that people put on phones, written out because the default torch has no torchvision."""

import torch
from torch import nn


def unit(inputs, outputs, window, stride=1, groups=1, activation=None):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([activation()] if activation else []))


class Residual(nn.Module):
    def __init__(self, body, shortcut=None, after=None):
        super().__init__()
        self.body, self.shortcut, self.after = body, shortcut, after

    def forward(self, x):
        y = self.body(x) + (x if self.shortcut is None else self.shortcut(x))
        return y if self.after is None else self.after(y)


def resnet18():
    layers, width = [unit(3, 64, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        body = nn.Sequential(unit(width, outputs, 3, stride, activation=nn.ReLU), unit(outputs, outputs, 3))
        layers.append(Residual(body, unit(width, outputs, 1, stride) if stride > 1 else None, nn.ReLU()))
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def mobilenet_v2():
    layers, width = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    stages = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for outputs, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            inner = width if outputs == 16 else 6 * width
            body = nn.Sequential(
                *([unit(width, inner, 1, activation=nn.ReLU6)] if inner > width else []),
                unit(inner, inner, 3, stride, inner, nn.ReLU6),
                unit(inner, outputs, 1),
            )
            layers.append(Residual(body) if width == outputs else body)
            width = outputs
    head = unit(width, 1280, 1, activation=nn.ReLU6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return nn.Sequential(*layers, *head)


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        parts = self.qkv(x).reshape(x.shape[0], -1, 3, self.heads, self.width // self.heads).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        return self.out(y.transpose(1, 2).reshape(x.shape[0], -1, self.width))


class VisionTransformer(nn.Module):
    def __init__(self, size=64, width=64, depth=2):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.randn(1, 1, width) * 0.1)
        self.positions = nn.Parameter(torch.randn(1, 1 + (size // 16) ** 2, width) * 0.1)
        blocks = []
        for _ in range(depth):
            mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            blocks.append(Residual(nn.Sequential(nn.LayerNorm(width), SelfAttention(width, 4))))
            blocks.append(Residual(nn.Sequential(nn.LayerNorm(width), *mlp)))
        self.blocks, self.norm, self.head = nn.Sequential(*blocks), nn.LayerNorm(width), nn.Linear(width, 100)

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


@torch.no_grad()
def settled(model, batch):
    """With the statistics of `batch` in its norms, and shifts that keep most channels alive, as training would."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            nn.init.uniform_(module.weight, 0.3, 0.6)
            nn.init.uniform_(module.bias, 0.3, 0.8)
    model.train()(batch)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1
    return model.eval()
