"""A ResNet-18's training step with and without `python -m ddpnorm check`. It needs torchvision.

python benchmarks/check_overhead.py
"""

import torch
from host_time import time_in_turn
from torchvision.models import resnet18

from ddpnorm.check.watcher import Watcher


def main() -> None:
    model, watcher = resnet18(), Watcher(None)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for shape in ((2, 3, 32, 32), (8, 3, 112, 112)):

        def step(shape: tuple[int, ...] = shape) -> None:
            optimizer.zero_grad()
            model(torch.randn(shape)).square().mean().backward()
            optimizer.step()

        checked, plain = time_in_turn([watcher.watching()(step), step], rounds=15, calls=1)
        print(f"{shape}: {(checked / plain).median():.2f} times {plain.median() / 1e3:.0f} ms")


if __name__ == "__main__":
    main()
