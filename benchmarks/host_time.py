"""What one more tiny layer costs the host, beside torch's. A GPU waits for this.

    python benchmarks/host_time.py [--quick] [--json FILE]

docs/benchmarks.md explains the method. The ResNet-50 row needs torchvision.
"""

import argparse
import copy
import importlib.util
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

LAYERS = 24
SHAPE = (4, 8, 2, 2)

Step = Callable[[], object]
Work = Callable[[nn.Module], Step]
Layer = Callable[[], nn.Module]


def training(model: nn.Module, call: Any = None, shape: tuple[int, ...] = SHAPE) -> Step:
    input = torch.randn(shape, requires_grad=True)
    call = call or model
    wanted, grad = [input, *model.parameters()], torch.randn_like(call(input))
    return lambda: torch.autograd.grad(call(input), wanted, grad)


def checkpointed(model: nn.Module) -> Step:
    return training(model, lambda input: checkpoint(model, input, use_reentrant=False))


def inference(model: nn.Module) -> Step:
    input = torch.randn(SHAPE)
    model(input)  # a hook that has never trained would converge its vectors in each call
    model.eval()
    return torch.no_grad()(lambda: model(input))


def on_default_device(model: nn.Module) -> Step:
    """Training under the function mode that `torch.set_default_device` installs."""
    step = training(model)

    def run() -> object:
        with torch.device("cpu"):
            return step()

    return run


def lengths(sizes: list[tuple[int, int]]) -> Work:
    """Training on sequences, with the next of these numbers of samples and steps each time."""

    def work(model: nn.Module) -> Step:
        parameters = list(model.parameters())
        batches = itertools.cycle(
            [torch.randn(samples, 8, steps, requires_grad=True) for samples, steps in sizes]
        )

        def step() -> object:
            input = next(batches)
            return torch.autograd.grad(model(input), [input, *parameters], input)

        return step

    return work


class Activated(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu_()


class Pair(nn.Module):
    def __init__(self, inplace: bool = True) -> None:
        super().__init__()
        self.bn, self.relu = nn.BatchNorm2d(8), nn.ReLU(inplace)

    def forward(self, input: Tensor) -> Tensor:
        return self.relu(self.bn(input))


def flat_and_fused(work: Work, recompute: bool | None) -> Work:
    """Work on one Sequential of the pairs' layers, which is fused unless `recompute` is None."""
    return lambda pairs: fused(work, recompute)(
        nn.Sequential(*(layer for pair in pairs for layer in pair.children()))
    )


def fused(work: Work, recompute: bool | None) -> Work:
    return work if recompute is None else lambda m: work(ddpnorm.fuse(m, recompute=recompute))


def convolution() -> nn.Module:
    return nn.Conv2d(8, 8, 1)


def chain(layer: Layer, length: int = LAYERS) -> nn.Module:
    return nn.Sequential(*(layer() for _ in range(length)))


def time_in_turn(steps: list[Step], rounds: int, calls: int) -> Tensor:
    """Microseconds for each step, as [steps, rounds]."""
    times = torch.empty(len(steps), rounds)
    for turn, (index, step) in itertools.product(range(rounds), enumerate(steps)):
        step()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        times[index, turn] = (time.perf_counter() - start) / calls * 1e6
    return times


def marginal(rivals: list[tuple[Work, Layer]], rounds: int) -> Tensor:
    """A chain's time less that of its first layer, for each layer that follows."""
    steps = [work(chain(layer, length)) for work, layer in rivals for length in (LAYERS, 1)]
    times = time_in_turn(steps, rounds, calls=3)
    return (times[::2] - times[1::2]) / (LAYERS - 1)


def rows(rounds: int) -> Iterator[tuple[str, str, Tensor, Tensor]]:
    """The layer, the work, and our time and the rival's in each round."""
    works = {"training step": training, "inference": inference, "checkpointed step": checkpointed}
    batch_norms = {
        "batch norm": (lambda: ddpnorm.BatchNorm2d(8), lambda: nn.BatchNorm2d(8)),
        "batch norm and ReLU": (lambda: ddpnorm.BatchNormAct2d(8), lambda: Activated(8)),
    }
    batch_norms["protected subclass"] = (
        lambda: ddpnorm.convert(Activated(8)),
        lambda: Activated(8),
    )
    for (name, layers), (label, work) in itertools.product(batch_norms.items(), works.items()):
        ours, torchs = marginal([(work, layer) for layer in layers], rounds)
        yield name, label, ours, torchs

    ours, torchs = marginal(
        [(on_default_device, make) for make in batch_norms["batch norm"]], rounds
    )
    yield "batch norm", "training step, with a default device set", ours, torchs

    for name, arranged in (("in a Sequential", flat_and_fused), ("in a forward", fused)):
        for label, work, recompute in (
            ("training step", training, False),
            ("training step, recompute=True", training, True),
            ("inference", inference, False),
        ):
            rivals = [(arranged(work, each), Pair) for each in (recompute, None)]
            yield f"fused with ReLU, {name}", label, *marginal(rivals, rounds)

    spectral_norms = {
        "spectral norm, hook": (ddpnorm.spectral_norm, nn.utils.spectral_norm),
        "spectral norm, parametrization": (
            ddpnorm.parametrizations.spectral_norm,
            nn.utils.parametrizations.spectral_norm,
        ),
    }
    for (name, norms), (label, work) in itertools.product(spectral_norms.items(), works.items()):
        layers = [convolution, *(lambda norm=norm: norm(convolution()) for norm in norms)]
        plain, ours, torchs = marginal([(work, layer) for layer in layers], rounds)
        yield name, label, ours - plain, torchs - plain

    # Both have the same mean size, so that the arithmetic is alike.
    changing = lengths(list(itertools.product(range(2, 7), range(2, 31))))
    rivals = [(work, lambda: ddpnorm.BatchNorm1d(8)) for work in (changing, lengths([(4, 16)]))]
    ours, fixed = marginal(rivals, rounds)
    yield "batch norm", "a new size at each step, beside our own at one size", ours, fixed

    if importlib.util.find_spec("torchvision"):
        from torchvision.models import resnet50

        model = resnet50()
        # Shared, since where 100 MB of weights happen to lie moves a step by a per cent or two.
        weights = {id(weight): weight for weight in model.parameters()}
        models = ddpnorm.convert(copy.deepcopy(model, weights)), model
        steps = [training(each, shape=(2, 3, 32, 32)) for each in models]
        ours, torchs = time_in_turn(steps, rounds, calls=1)
        yield "ResNet-50 on 2x3x32x32", "whole training step", ours, torchs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few rounds")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    print("| Layer | Work | ddpnorm, µs | Torch, µs | Ratio |\n|---|---|--:|--:|--:|")
    results = []
    with ddpnorm.use_backend("native"):
        for layer, work, ours, rival in rows(3 if arguments.quick else 101):
            # A shared machine's speed drifts, so each ratio is of two times from one round.
            a, b, ratio = (float(each.median()) for each in (ours, rival, ours / rival))
            print(f"| {layer} | {work} | {a:.1f} | {b:.1f} | {ratio:.2f} |", flush=True)
            results.append({"layer": layer, "work": work, "ours": a, "rival": b, "ratio": ratio})
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
