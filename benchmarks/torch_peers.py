"""The same networks in PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F


def unit(inputs, outputs, size=3, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *([activation(True)] if activation else []))


class Block(nn.Module):
    def __init__(self, channels, strides, linear=128, lower=256):
        super().__init__()
        self.L, self.W, self.A, self.A_tilde = (
            nn.Conv2d(channels[i], filters, 3, strides[i], 1)
            for i, filters in ((0, linear), (0, lower), (1, lower), (2, lower))
        )
        self.alpha, self.beta = nn.Parameter(torch.tensor(0.01)), nn.Parameter(torch.tensor(0.01))
        self.norm = nn.BatchNorm2d(linear + lower)

    def forward(self, x, skip, x0):
        lower = torch.maximum(self.W(x), F.leaky_relu(self.A(skip), 0.15))
        lower = self.beta * torch.exp(self.alpha * self.A_tilde(x0)) + lower
        return F.leaky_relu(self.norm(torch.cat([self.L(x), lower], 1)), 0.15)


class DepthStudy(nn.Module):
    def __init__(self, counts):
        super().__init__()
        front, channels = [], 3
        for filters, count in zip((64, 128, 256), counts, strict=False):
            for _ in range(count):
                front.append(unit(channels, filters))
                channels = filters
            front.append(nn.MaxPool2d(2))
        self.front, self.stages = nn.Sequential(*front), nn.ModuleList()
        x, skip = (256, 1), (256, 1)
        for stride, count in zip((1, 2), counts[3:], strict=True):
            self.stages.append(nn.ModuleList())
            for _ in range(count):
                self.stages[-1].append(Block((x[0], skip[0], 256), (1, stride // skip[1], stride)))
                skip, x = (x[0], stride), (384, stride)
        self.top = nn.Linear(384, 10)

    def forward(self, x):
        x = skip = x0 = self.front(x)
        for stage in self.stages:
            for block in stage:
                skip, x = x, block(x, skip, x0)
            x = F.max_pool2d(x, 2)
        return self.top(x.flatten(1))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride, *branch):
        super().__init__()
        self.branch = nn.Sequential(*branch)
        same = inputs == outputs
        self.shortcut = nn.Identity() if same else unit(inputs, outputs, 1, stride, activation=None)

    def forward(self, x):
        return F.relu(self.branch(x) + self.shortcut(x))


def basic(inputs, outputs, stride):
    last = unit(outputs, outputs, activation=None)
    return Residual(inputs, outputs, stride, unit(inputs, outputs, 3, stride), last)


def bottleneck(inputs, outputs, stride):
    inner = 2 * outputs
    front = unit(inputs, inner, 1), unit(inner, inner, 3, stride, groups=8)
    return Residual(inputs, outputs, stride, *front, unit(inner, outputs, 1, activation=None))


class Headed(nn.Module):
    def __init__(self, make, widths, repeats, filters):
        super().__init__()
        self.stem = unit(3, 64)
        self.stages = nn.ModuleList(
            nn.Sequential(
                make(inputs, outputs, 2 if index else 1),
                *(make(outputs, outputs, 1) for _ in range(repeats - 1)),
            )
            for index, (inputs, outputs) in enumerate(zip((64, *widths), widths, strict=False))
        )
        early, middle, deep = widths[-3:]
        self.first = Block((deep, middle, early), (1, 2, 4), *filters)
        self.second = Block((sum(filters), deep, early), (2, 2, 8), *filters)
        self.top = nn.Linear(sum(filters), 10)

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        x0, skip, x = maps[-3:]
        return self.top(self.second(self.first(x, skip, x0), x, x0).mean((2, 3)))


def network(name):
    if name == "resnet18_mcn":
        return Headed(basic, (64, 128, 256, 512), 2, (128, 256))
    if name == "resnext29_mcn":
        return Headed(bottleneck, (256, 512, 1024), 3, (256, 1792))
    doubled = int(name.removeprefix("mcn")) - 6
    return DepthStudy([1] * (5 - doubled) + [2] * doubled)
