"""Times an ordinary training step under ddpnorm's DDP and under torch's.

    torchrun --nproc-per-node 2 benchmarks/ddp_overhead.py

Both wrap torch's own layers, so the wrapper is the only difference. The contenders take turns,
and each round yields one ratio, so a machine whose speed drifts treats them alike. A second copy
of torch's wrapper shows how much of a ratio is noise.
"""

import argparse
import os
import platform
import random
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ddpnorm

WRAPPERS = {
    "torch": nn.parallel.DistributedDataParallel,
    "torch again": nn.parallel.DistributedDataParallel,
    "ddpnorm": ddpnorm.DistributedDataParallel,
}
WARM_UP_ROUNDS = 3


def mlp() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(24)))


def convnet() -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())

    return nn.Sequential(*(block() for _ in range(16)))


MODELS = {"mlp": (mlp, (256,)), "convnet": (convnet, (64, 8, 8))}


def stepper(net: nn.Module) -> Callable[[Tensor], float]:
    """A function that trains on a batch, and returns the seconds that it took."""
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)

    def step(batch: Tensor) -> float:
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def batch_lasting(seconds: float, step: Callable[[Tensor], float], sample: Tensor) -> Tensor:
    """A batch for which `step` takes about that long."""
    size = 8
    for _ in range(8):
        batch = torch.randn(size, *sample.shape, device=sample.device)
        taken = sample.new_tensor(statistics.median(step(batch) for _ in range(15)))
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        size = max(2, round(size * seconds / taken.item()))
        if size == len(batch):
            break
    return batch


def measure(name: str, device: torch.device, seconds: float, rounds: int) -> list[str]:
    build, shape = MODELS[name]
    steps = {}
    for contender, wrapper in WRAPPERS.items():
        torch.manual_seed(0)
        steps[contender] = stepper(wrapper(build().to(device)))
    batch = batch_lasting(seconds, steps["torch"], torch.empty(shape, device=device))

    times: dict[str, list[float]] = {contender: [] for contender in steps}
    shuffler = random.Random(0)  # The same order on every rank.
    for _ in range(WARM_UP_ROUNDS + rounds):
        for contender in shuffler.sample(list(steps), len(steps)):
            steps[contender](batch)  # Untimed, to warm the caches as a training loop does.
            times[contender].append(steps[contender](batch))

    model = build()
    counts = f"{len(list(model.parameters()))} parameters, {len(list(model.buffers()))} buffers"
    lines = [f"{name}: {counts}, batch {len(batch)}"]
    for contender, taken in times.items():
        pairs = list(zip(taken, times["torch"], strict=True))[WARM_UP_ROUNDS:]
        low, middle, high = statistics.quantiles([ours / torchs - 1 for ours, torchs in pairs])
        line = f"  {contender:12} {1e3 * statistics.median(mine for mine, _ in pairs):6.1f} ms"
        if contender != "torch":
            line += f"  {middle:+.1%}  (quartiles {low:+.1%} to {high:+.1%})"
        lines.append(line)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description="ddpnorm's DDP beside torch's. Use torchrun.")
    parser.add_argument("--step-ms", type=float, default=50, help="the length of a step")
    parser.add_argument("--rounds", type=int, default=200, help="timed steps for each contender")
    arguments = parser.parse_args()
    if arguments.step_ms <= 0 or arguments.rounds < 2:
        parser.error("expected a positive --step-ms and at least 2 --rounds")

    device, hardware = torch.device("cpu"), f"{os.cpu_count()} {platform.machine()} CPUs"
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        hardware = torch.cuda.get_device_name(device)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    lines = [f"torch {torch.__version__}, {dist.get_world_size()} ranks, {hardware}"]
    for name in MODELS:
        lines += measure(name, device, arguments.step_ms / 1e3, arguments.rounds)
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.barrier()


if __name__ == "__main__":
    main()
