"""`ddpnorm.cached` beside torch's spectral norms, on the CPU.

    python benchmarks/cached_norms.py [--quick]

docs/benchmarks.md explains the method. The ConvGRU rows need dgmr.
"""

import argparse
import contextlib
import copy
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from host_time import SHAPE, Step, chain, convolution, time_in_turn
from model_cases import DownBlock
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

import ddpnorm

LAYERS = 48
Row = tuple[str, str, Tensor, Tensor]
Loss = Callable[[nn.Module], Tensor]


def forwards(torchs: nn.Module, loss: Loss) -> list[Callable[[], tuple[Tensor, Any]]]:
    """Ours and torch's. Each gives the loss and the parameters."""

    def forward(model: nn.Module, block: Any) -> Callable[[], tuple[Tensor, Any]]:
        parameters = list(model.parameters())

        def run() -> tuple[Tensor, Any]:
            with block(model):
                return loss(model), parameters

        return run

    ours = ddpnorm.convert(copy.deepcopy(torchs))
    return [forward(ours, ddpnorm.cached), forward(torchs, contextlib.nullcontext)]


def steps(torchs: nn.Module, loss: Loss) -> list[Step]:
    return [lambda run=run: torch.autograd.grad(*run()) for run in forwards(torchs, loss)]


def megabytes_kept(forward: Callable[[], object]) -> float:
    """What is still allocated after a forward, for as long as its graph lives."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = forward()
    del result
    return sum(e.nbytes() for e in profile.kineto_results.events() if e.name() == "[memory]") / 1e6


def small_layers(rounds: int) -> Iterator[Row]:
    input = torch.randn(SHAPE)
    for name, norm in {"hook": nn.utils.spectral_norm, "parametrization": spectral_norm}.items():
        rivals = steps(
            chain(lambda norm=norm: norm(convolution()), LAYERS), lambda m: m(input).sum()
        )
        plain = steps(chain(convolution, LAYERS), lambda m: m(input).sum())[1]
        ours, torchs, bare = time_in_turn([*rivals, plain], rounds, calls=3) / LAYERS
        yield (
            f"{LAYERS} small layers, {name}",
            "µs for each spectral norm",
            ours - bare,
            torchs - bare,
        )


def discriminator(rounds: int) -> Iterator[Row]:
    """SNGAN's for 32x32 images."""
    blocks = [DownBlock(3, 128), DownBlock(128, 128), *(DownBlock(128, 128, False) for _ in "12")]
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), spectral_norm(nn.Linear(128, 1))]
    real, fake = torch.randn(2, 16, 3, 32, 32)

    def hinge(model: nn.Module) -> Tensor:
        return F.relu(1 - model(real)).mean() + F.relu(1 + model(fake)).mean()

    ours, torchs = time_in_turn(steps(nn.Sequential(*blocks, *head), hinge), rounds, calls=1) / 1e3
    yield "SNGAN discriminator, 16 real and 16 fake", "ms for a step", ours, torchs


def recurrent(rounds: int) -> Iterator[Row]:
    """The first of dgmr's generator, at its default width."""
    from dgmr.layers import ConvGRU

    model = ConvGRU(input_channels=768 + 384, output_channels=384, kernel_size=3)
    inputs, hidden = [torch.randn(1, 768, 8, 8)] * 18, torch.randn(1, 384, 8, 8)

    def loss(model: nn.Module) -> Tensor:
        return model(inputs, hidden).square().mean()

    name = "dgmr's ConvGRU, 18 steps"
    ours, torchs = torch.tensor([[megabytes_kept(run)] for run in forwards(model, loss)])
    yield name, "MB kept for the backward", ours, torchs
    ours, torchs = time_in_turn(steps(model, loss), rounds, calls=1) / 1e3
    yield name, "ms for a step", ours, torchs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round, and no dgmr")
    quick, threads = parser.parse_args().quick, torch.get_num_threads()
    suites = [(small_layers, 101, 1), (discriminator, 15, threads)]
    if importlib.util.find_spec("dgmr") and not quick:
        suites.append((recurrent, 5, threads))

    torch.manual_seed(0)
    print("| Model | Measure | Cached | Torch | Ratio |\n|---|---|--:|--:|--:|")
    for suite, rounds, count in suites:
        torch.set_num_threads(count)
        with ddpnorm.use_backend("native"):
            for model, measure, ours, torchs in suite(1 if quick else rounds):
                a, b, ratio = (float(each.median()) for each in (ours, torchs, ours / torchs))
                print(f"| {model} | {measure} | {a:.1f} | {b:.1f} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    main()
