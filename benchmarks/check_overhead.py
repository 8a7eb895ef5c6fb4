"""A ResNet-18's training step with and without `python -m ddpnorm check`. It needs torchvision.

python benchmarks/check_overhead.py
torchrun --nproc-per-node 2 benchmarks/check_overhead.py
"""

import itertools
import os
from functools import partial

import torch
import torch.distributed as dist
from host_time import time_in_turn
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18

from ddpnorm.check.watcher import Watcher


def step(model: nn.Module, optimizer: torch.optim.Optimizer, shape: tuple[int, ...]) -> None:
    optimizer.zero_grad()
    model(torch.randn(shape)).square().mean().backward()
    optimizer.step()


def main() -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for shape, checkpoints in itertools.product([(2, 3, 32, 32), (8, 3, 112, 112)], [False, True]):
        model, watcher = resnet18(), Watcher(None)
        for stage in (model.layer1, model.layer2, model.layer3, model.layer4) * checkpoints:
            for block in stage:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if dist.is_initialized():
            with watcher.watching():
                model = nn.parallel.DistributedDataParallel(model)
        unchecked = partial(step, model, torch.optim.SGD(model.parameters(), 1e-3), shape)

        def checked(watcher: Watcher = watcher, unchecked: partial[None] = unchecked) -> None:
            with watcher.watching():
                unchecked()

        slow, fast = time_in_turn([checked, unchecked], rounds=15, calls=1)
        if os.environ.get("RANK", "0") == "0":
            case = f"{shape}{', each block checkpointed' * checkpoints}"
            print(f"{case}: {(slow / fast).median():.2f} times {fast.median() / 1e3:.0f} ms")


if __name__ == "__main__":
    main()
