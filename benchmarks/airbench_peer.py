"""The CIFAR-10 record's recipe (Keller Jordan, arXiv 2404.00498) in tuned PyTorch.

Plain convolutions, bfloat16, channels last. On a GPU the data lies there too, and the steps go
through `torch.compile`, which would slow a CPU's.
"""

import math
import time

import torch
from torch import nn
from torch.nn import functional as F

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SHIFT, WHITENING_EPOCHS = 2, 3
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def identity_conv(inputs, outputs):
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight.data[:inputs])
    return conv


def norm(channels):
    layer = nn.BatchNorm2d(channels, eps=1e-12, momentum=0.4)
    layer.weight.requires_grad = False
    return layer


def whitening(images):
    patches = F.unfold(images, 2).transpose(1, 2).flatten(0, 1)
    variances, basis = torch.linalg.eigh(patches.T @ patches / len(patches))
    kernel = (basis / (variances + 5e-4).sqrt()).T.reshape(-1, 3, 2, 2)
    conv = nn.Conv2d(3, 2 * len(kernel), 2)
    conv.weight = nn.Parameter(torch.cat([kernel, -kernel]), requires_grad=False)
    nn.init.zeros_(conv.bias)
    return conv


class Network(nn.Module):
    def __init__(self, widths, classes, sample):
        super().__init__()
        self.whiten, parts = whitening(sample), [nn.GELU()]
        for inputs, outputs in zip((24, *widths), widths, strict=False):
            parts += [identity_conv(inputs, outputs), nn.MaxPool2d(2), norm(outputs), nn.GELU()]
            parts += [identity_conv(outputs, outputs), norm(outputs), nn.GELU()]
        self.body = nn.Sequential(*parts, nn.MaxPool2d(3), nn.Flatten())
        self.top = nn.Linear(widths[-1], classes, bias=False)
        self.top.weight.data /= self.top.weight.data.std()

    def forward(self, x):
        return self.top(self.body(self.whiten(x))) / self.top.in_features


@torch.compile(disable=not ON_GPU, dynamic=False)
def orthogonalize(x):
    a, b, c = NEWTON_SCHULZ
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


@torch.compile(disable=not ON_GPU, dynamic=False)
def loss_of(model, x, y):
    return F.cross_entropy(model(x), y, label_smoothing=0.2, reduction="sum")


@torch.no_grad()
def muon_step(kernels, velocities, rate, dtype):
    for kernel, velocity in zip(kernels, velocities, strict=True):
        velocity.mul_(0.6).add_(kernel.grad)
        x = orthogonalize(kernel.grad.add(velocity, alpha=0.6).flatten(1).to(dtype))
        kernel.mul_(len(kernel) ** 0.5 / kernel.norm()).sub_(x.view(kernel.shape), alpha=rate)


def batches(padded, labels, batch, epochs):
    """Shuffled and shifted, with flips that alternate by epoch. `padded` is channels last."""
    count, side = len(padded), padded.shape[1] - 2 * SHIFT
    windows = padded.unfold(1, side, 1).unfold(2, side, 1).permute(0, 1, 2, 4, 5, 3)
    mirrored = torch.rand(count, device=DEVICE) < 0.5
    for epoch in range(epochs):
        for rows in torch.randperm(count, device=DEVICE)[: count // batch * batch].view(-1, batch):
            x = windows[rows, *torch.randint(2 * SHIFT + 1, (2, batch), device=DEVICE)]
            x = torch.where((mirrored[rows] ^ bool(epoch % 2)).view(-1, 1, 1, 1), x.flip(2), x)
            yield x.contiguous().permute(0, 3, 1, 2), labels[rows]


def over_views(model, x, views):
    if views == 1:
        return model(x)
    padded = F.pad(x, (1,) * 4, "reflect")
    shifted = ((x, 2), (padded[..., :-2, :-2], 1), (padded[..., 2:, 2:], 1))
    return sum(weight * (model(view) + model(view.flip(-1))) for view, weight in shifted)


def train(data, widths, epochs, batch, seed, bfloat16=True, views=1):
    """Returns the training seconds, and the test accuracy with 1 or 6 views."""
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    images, tests = (
        torch.tensor(data[key], device=DEVICE).permute(0, 3, 1, 2) for key in ("x_train", "x_test")
    )
    labels, answers = (
        torch.tensor(data[key], device=DEVICE).long().flatten() for key in ("y_train", "y_test")
    )
    start = time.perf_counter()
    spread, mean = torch.std_mean(images[:5000].float(), (0, 2, 3), keepdim=True)
    model = Network(widths, int(labels.max()) + 1, (images[:5000] - mean) / spread)
    model.to(DEVICE, memory_format=torch.channels_last)
    padded = F.pad((images - mean) / spread, (SHIFT,) * 4, "reflect").to(dtype)
    kernels = [w for w in model.body.parameters() if w.ndim == 4]
    biases = [w for w in model.body.parameters() if w.ndim == 1 and w.requires_grad]
    velocities = [torch.zeros_like(kernel) for kernel in kernels]
    groups = [([model.whiten.bias], 0.053), (biases, 0.053), ([model.top.weight], 0.67)]
    sgd = torch.optim.SGD(
        [{"params": p, "lr": rate, "weight_decay": 2e-6 * batch / rate} for p, rate in groups],
        momentum=0.85,
        nesterov=True,
        fused=True,
    )
    per_epoch = len(images) // batch
    ends = (min(WHITENING_EPOCHS, epochs) * per_epoch, epochs * per_epoch, epochs * per_epoch)
    stream = batches(padded.permute(0, 2, 3, 1).contiguous(), labels, batch, epochs)
    for step, (x, y) in enumerate(stream):
        model.whiten.bias.requires_grad = step < ends[0]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bfloat16):
            loss_of(model, x, y).backward()
        for group, (_, rate), end in zip(sgd.param_groups, groups, ends, strict=True):
            group["lr"] = rate * max(1 - step / end, 0)
        sgd.step()
        muon_step(kernels, velocities, 0.24 * (1 - step / ends[-1]), dtype)
        model.zero_grad()
    float(model.top.weight.detach()[0, 0])  # Waits for a GPU.
    seconds = time.perf_counter() - start
    with torch.no_grad():
        parts = ((tests - mean) / spread).chunk(math.ceil(len(tests) / 500))
        predicted = torch.cat([over_views(model.eval(), part, views).argmax(1) for part in parts])
    return seconds, float((predicted == answers).float().mean())
