"""Trains two tasks on one trunk, with PCGrad across ranks.

    torchrun --nproc-per-node 2 examples/multitask.py

Each rank sees a different slice of the input space. The network learns a wave, and which side of
a circle each point is on. Its third head is never trained, which needs no flag.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import ddpnorm


class Network(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(2, width),
            ddpnorm.BatchNorm1d(width, sync=True),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
        )
        self.heads = nn.ModuleDict(
            {name: nn.Linear(width, 1) for name in ("wave", "ring", "spare")}
        )

    def forward(self, points: Tensor) -> dict[str, Tensor]:
        features = self.trunk(points)
        return {name: head(features).squeeze(1) for name, head in self.heads.items()}


def task_losses(model: nn.Module, points: Tensor) -> dict[str, Tensor]:
    outputs = model(points)
    inside = (points.norm(dim=1) < 0.8).float()
    return {
        "wave": F.mse_loss(outputs["wave"], torch.sin(3 * points.sum(1))),
        "ring": F.binary_cross_entropy_with_logits(outputs["ring"], inside),
    }


def this_ranks_points(count: int) -> Tensor:
    points = torch.rand(count, 2)
    points[:, 0] = (points[:, 0] + dist.get_rank()) / dist.get_world_size()
    return 2 * points - 1


@torch.no_grad()
def validate(model: nn.Module, step: int) -> None:
    losses = task_losses(model.eval(), 2 * torch.rand(4096, 2) - 1)
    print(f"step {step:4}:", ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items()))
    model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train two tasks with PCGrad across ranks.")
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    model = ddpnorm.DistributedDataParallel(Network())
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(steps + 1):
        if dist.get_rank() == 0 and (step % 100 == 0 or step == steps):
            validate(model, step)  # On one rank alone: the wrapper's forward makes no collective.
        if step < steps:
            optimizer.zero_grad()
            ddpnorm.multitask_backward(task_losses(model, this_ranks_points(128)), model)
            optimizer.step()

    ddpnorm.check_replicas(model)
    if dist.get_rank() == 0:
        print(f"all {dist.get_world_size()} ranks agree on every parameter, gradient and buffer")
    dist.barrier()


if __name__ == "__main__":
    main()
