"""Training steps of whole models, without the optimizer."""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from layer_cases import ACTIVATIONS, LAYOUTS, Settings, compiled, contenders
from timing import OURS, TORCH, Case, Step
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import ddpnorm

# Rounding flips a few ReLUs, which moves a whole model's gradient far more than it does a layer's.
TOLERANCE = 0.02


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool: bool = True) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(2) if pool else nn.Identity()
        self.skip = spectral_norm(nn.Conv2d(inputs, outputs, 1))
        self.first = spectral_norm(nn.Conv2d(inputs, outputs, 3, padding=1))
        self.second = spectral_norm(nn.Conv2d(outputs, outputs, 3, padding=1))

    def forward(self, input: Tensor) -> Tensor:
        return self.pool(self.skip(input) + self.second(self.first(input.relu()).relu()))


def dgmr_like() -> nn.Module:
    """The widths and depth of dgmr's spatial discriminator, for one 128x128 frame."""
    widths = (4, 48, 96, 192, 384, 768)
    return nn.Sequential(
        nn.AvgPool2d(2),
        nn.PixelUnshuffle(2),
        *map(DownBlock, widths, widths[1:]),
        DownBlock(768, 768, pool=False),
        nn.Flatten(),
        nn.BatchNorm1d(768),
        spectral_norm(nn.Linear(768, 1)),
    )


def dcgan() -> nn.Module:
    """A discriminator for 32x32 images, with both normalizations."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 128), (128, 256)):
        convolution = nn.Conv2d(inputs, outputs, 4, stride=2, padding=1, bias=False)
        layers += [spectral_norm(convolution), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), spectral_norm(nn.Linear(256 * 4 * 4, 1)))


def training_step(call: Any, model: nn.Module, input: Tensor, penalty: bool = False) -> Step:
    parameters = list(model.parameters())

    def step() -> tuple[Tensor, Tensor]:
        score = call(input)
        loss = F.softplus(score).mean()
        if penalty:
            (slope,) = torch.autograd.grad(loss, input, create_graph=True)
            loss = loss + slope.square().sum()
        return score, max(torch.autograd.grad(loss, parameters), key=torch.numel)

    return step


def discriminator(settings: Settings, allocator: str) -> Iterator[Case]:
    input = torch.randn(4, 1, 128, 128, device=settings.device)
    model = dgmr_like().to(settings.device)
    steps = contenders(model, False, lambda f, m: training_step(f, m, input))
    yield Case("whole model", f"dgmr-like, {allocator}", steps, tolerance=TOLERANCE)


def classifiers(settings: Settings, allocator: str) -> Iterator[Case]:
    """These need torchvision."""
    if not importlib.util.find_spec("torchvision"):
        return
    from torchvision import models

    device = settings.device
    samples = 128 if device.type == "cuda" else 2 if settings.quick else 16

    def resnet() -> nn.Module:
        model = models.resnet50()
        for name, parameter in model.named_parameters():
            if name.endswith("bn3.weight"):  # at 1, fifty fresh layers magnify every rounding
                nn.init.constant_(parameter, 0.2)
        return model

    builders: dict[str, Callable[[], nn.Module]] = {
        "ResNet-50": resnet,
        "MobileNetV3": partial(models.mobilenet_v3_large, dropout=0.0),
    }
    for (name, build), (label, layout) in itertools.product(builders.items(), LAYOUTS.items()):
        input = torch.randn(samples, 3, 224, 224, device=device).to(memory_format=layout)
        model = build().to(device, memory_format=layout)
        steps = contenders(model, False, lambda f, m, x=input: training_step(f, m, x))
        title = f"{name}, batch {samples}, {label}, {allocator}"
        yield Case("image classifier", title, steps, tolerance=TOLERANCE)


def penalty(settings: Settings, allocator: str) -> Iterator[Case]:
    device = settings.device
    models = {"DCGAN": (dcgan(), (16, 3, 32, 32))}
    if not settings.quick:
        models["one batch norm"] = (nn.BatchNorm2d(256), ACTIVATIONS["ResNet-50 stage 3"])
    for name, (model, shape) in models.items():
        input = torch.randn(shape, device=device, requires_grad=True)
        steps = contenders(
            model.to(device), False, lambda f, m, x=input: training_step(f, m, x, True)
        )
        yield Case("gradient penalty", f"{name}, {allocator}", steps, tolerance=TOLERANCE)


def under_compile(settings: Settings, allocator: str) -> Iterator[Case]:
    if settings.compile:
        torchs, input = (
            dcgan().to(settings.device),
            torch.randn(32, 3, 32, 32, device=settings.device),
        )
        models = {OURS: ddpnorm.convert(copy.deepcopy(torchs)), TORCH: torchs}
        steps = {name: training_step(compiled(m), m, input) for name, m in models.items()}
        with ddpnorm.use_backend("auto"):  # a compiled graph is the reference, by design
            yield Case("both compiled", f"DCGAN, {allocator}", steps, tolerance=TOLERANCE)
