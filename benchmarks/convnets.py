"""Three kinds of convnet that torchvision lacks, each written as its kind usually is."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DoubleConv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for width in (inputs, outputs):
            convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
            self.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.downs = nn.ModuleList(map(DoubleConv, (3, *widths), widths))
        wide, narrow = widths[:0:-1], widths[-2::-1]
        self.ups = nn.ModuleList(nn.ConvTranspose2d(w, w // 2, 2, stride=2) for w in wide)
        self.merges = nn.ModuleList(map(DoubleConv, wide, narrow))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class ConvUnit(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


class CrossStage(nn.Module):
    """Half of the channels pass through residual pairs of convolutions, and half go around."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        half = outputs // 2
        self.through, self.around = ConvUnit(inputs, half), ConvUnit(inputs, half)
        self.pairs = nn.ModuleList(
            nn.Sequential(ConvUnit(half, half), ConvUnit(half, half, 3)) for _ in range(depth)
        )
        self.merge = ConvUnit(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.through(x)
        for pair in self.pairs:
            y = y + pair(y)
        return self.merge(torch.cat([y, self.around(x)], 1))


class Detector(nn.Module):
    """A backbone of the size of YOLOv5s's, a top-down neck, and predictions at three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvUnit(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(ConvUnit(width // 2, width, 3, 2), CrossStage(width, width, depth))
            for width, depth in ((64, 1), (128, 2), (256, 3), (512, 1))
        )
        self.neck = nn.ModuleList(CrossStage(3 * width, width, 1) for width in (256, 128))
        self.heads = nn.ModuleList(nn.Conv2d(width, 255, 1) for width in (512, 256, 128))

    def forward(self, x: Tensor) -> Tensor:
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        scales = [features.pop()]
        for merge in self.neck:
            enlarged = F.interpolate(scales[-1], scale_factor=2.0)
            scales.append(merge(torch.cat([enlarged, features.pop()], 1)))
        maps = (head(scale) for head, scale in zip(self.heads, scales, strict=True))
        return torch.cat([each.flatten(2) for each in maps], 2)


class UpBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, stride: int = 2) -> None:
        convolution = nn.ConvTranspose2d(inputs, outputs, 4, stride, stride - 1, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def generator() -> nn.Module:
    """DCGAN's, from 100 numbers to a 64x64 image."""
    blocks = UpBlock(100, 512, stride=1), *map(UpBlock, (512, 256, 128), (256, 128, 64))
    return nn.Sequential(*blocks, nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh())
