"""Counts each operation's CUDA launches and bytes moved, on the simulator. Nothing is timed.

    python benchmarks/cuda_counts.py [--quick] [--resnet BATCH] [--json FILE]

A pass is as many bytes as the tensor holds. Every global load and store is counted, whether a GPU
would serve it from a cache or from memory.
"""

import argparse
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ddpnorm
from ddpnorm.backends.interface import (
    PLAIN,
    BatchOptions,
    BatchTensors,
    GradientTensors,
    SpectralOptions,
    SpectralTensors,
    Variant,
    Wanted,
)
from ddpnorm.distributed.records import BACKWARD, FORWARD, TAG_SIZE, Tag, awaiting_verdict
from tests import backends, simulator

# Each operation below is a generator that yields after its forward, and then runs its backward.
Operation = Callable[[torch.Tensor], Iterator[None]]


def spectral_norm(weight: torch.Tensor, iterations: int = 1) -> Iterator[None]:
    backend = simulator.backend()
    u, v = (torch.randn(size, dtype=weight.dtype) for size in weight.shape)
    options = SpectralOptions(dim=0, iterations=iterations, u_first=True, eps=1e-12)
    output, saved = backend.spectral_norm_forward(SpectralTensors(weight, u, v), options)(
        weight, u, v
    )
    yield
    backend.spectral_norm_backward(weight, options)(output, weight, saved)


def batch_norm(
    input: torch.Tensor,
    training: bool = True,
    ranks: int = 0,
    variant: Variant = PLAIN,
    adds: bool = False,
) -> Iterator[None]:
    backend = simulator.backend()
    mean, var = (torch.ones(input.shape[1]) for _ in "mv")
    shape = input.shape[:2] if variant.per_sample else mean.shape
    weight, bias = (torch.ones(shape) for _ in "wb")
    transform = (weight, bias, input.clone() if adds else None, None)
    options = BatchOptions(training, 1e-5, variant=variant)
    tensors = BatchTensors(input, *transform, mean, var, torch.tensor(0))
    forward = backend.batch_norm_forward(tensors, options)
    moments = sums = None
    if ranks:
        moments = awaiting_verdict(forward.moments(tensors, Tag(FORWARD, 1)).repeat(ranks, 1))
    output, statistics = forward.normalize(tensors, 0.1, moments)
    yield
    saved = GradientTensors(output, input, statistics, *transform)
    backward = backend.batch_norm_backward(saved, options, Wanted(True, True, True, adds))
    if moments is not None:
        tag = Tag(BACKWARD, 1, call=moments.verdict[TAG_SIZE:])
        sums = awaiting_verdict(backward.sums(saved, tag)[0].repeat(ranks, 1))
    backward.gradients(saved, sums)


OPERATIONS: dict[str, Operation] = {
    "spectral norm": spectral_norm,
    "spectral norm, eval": partial(spectral_norm, iterations=0),
    "batch norm": batch_norm,
    "batch norm, eval": partial(batch_norm, training=False),
    "batch norm, 8 ranks": partial(batch_norm, ranks=8),
    "batch norm, residual, relu": partial(batch_norm, variant=Variant("relu"), adds=True),
    "batch norm, conditional": partial(batch_norm, variant=Variant(per_sample=True)),
}

# operation, shape, dtype, channels last
PROBLEMS = [
    ("spectral norm", (24, 4), torch.float32, False),
    ("spectral norm", (1, 768), torch.float32, False),
    ("spectral norm", (128, 1152), torch.float32, False),
    ("spectral norm", (768, 6912), torch.float32, False),
    ("spectral norm", (768, 6912), torch.bfloat16, False),
    ("spectral norm, eval", (768, 6912), torch.float32, False),
    ("batch norm", (256, 512), torch.float32, False),
    ("batch norm", (32, 3, 224, 224), torch.float32, False),
    ("batch norm", (32, 64, 56, 56), torch.float32, False),
    ("batch norm", (32, 64, 56, 56), torch.bfloat16, True),
    ("batch norm", (32, 1024, 14, 14), torch.bfloat16, True),
    ("batch norm", (32, 1024, 14, 14), torch.bfloat16, False),
    ("batch norm", (32, 2048, 7, 7), torch.float32, False),
    ("batch norm", (32, 2048, 7, 7), torch.bfloat16, False),
    ("batch norm, eval", (32, 64, 56, 56), torch.float32, False),
    ("batch norm, 8 ranks", (32, 64, 56, 56), torch.float32, False),
    ("batch norm, residual, relu", (32, 64, 56, 56), torch.float32, False),
    ("batch norm, conditional", (32, 64, 56, 56), torch.float32, False),
]


def count(name: str, shape: Sequence[int], dtype: torch.dtype, last: bool) -> dict[str, Any]:
    tensor = torch.randn(shape, dtype=dtype)
    steps = OPERATIONS[name](tensor.to(memory_format=torch.channels_last) if last else tensor)
    row: dict[str, Any] = {
        "operation": name,
        "shape": "x".join(map(str, shape)),
        "type": str(dtype).removeprefix("torch.") + ", channels last" * last,
        "tensor_bytes": tensor.nbytes,
    }
    for direction in ("forward", "backward"):
        with simulator.device().record() as launches:
            next(steps, None)
        row[direction] = [launch._asdict() for launch in launches]
    return row


def table_row(row: dict[str, Any]) -> str:
    def moved(launches: list[dict[str, Any]]) -> int:
        return sum(launch["read"] + launch["written"] for launch in launches)

    directions = row["forward"], row["backward"]
    launches = [*row["forward"], *row["backward"]]
    blocks = max(math.prod(launch["grid"]) for launch in launches)
    cells = (
        *(row["operation"], row["shape"], row["type"]),
        " + ".join(str(len(direction)) for direction in directions),
        str(blocks),
        " + ".join(f"{moved(direction) / row['tensor_bytes']:.2f}" for direction in directions),
        f"{moved(launches):,}",
        f"{sum(launch['wide'] for launch in launches) / moved(launches):.0%}",
    )
    return f"| {' | '.join(cells)} |"


# Torch's kernels can't be simulated, so each counts as the passes that it needs at the least.
TORCH_PASSES = {"aten::add_": 3, "aten::relu_": 2, "aten::threshold_backward": 3}


class Unit(torch.nn.Module):
    """A batch norm of a ResNet, and what follows it."""

    def __init__(self, channels: int, following: str) -> None:
        super().__init__()
        self.bn, self.following = ddpnorm.BatchNorm2d(channels), following

    def forward(self, operands: Iterator[torch.Tensor]) -> torch.Tensor:
        """They come by an iterator, since `fuse` copies the outermost call's own arguments."""
        input, residual = operands
        out = self.bn(input)
        if "sum" in self.following:
            out += residual
        return out.relu_() if "relu" in self.following else out


def resnet50_units() -> Counter[tuple[int, int, str]]:
    """How many layers have each number of channels, side of a map, and following operations."""
    units, side = Counter({(64, 112, "relu"): 1}), 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        units[width, side, "relu"] += 1  # before the stride
        side = side if width == 64 else side // 2
        units[width, side, "relu"] += 2 * blocks - 1
        units[4 * width, side, "sum, relu"] += blocks
        units[4 * width, side, ""] += 1  # the shortcut's
    return units


def resnet50_bytes(fuse: bool, samples: int, layout: torch.memory_format) -> float:
    """The bytes that its norms, sums and activations move in a step, for each float16 image."""
    total = 0
    for (channels, side, following), layers in resnet50_units().items():
        unit = ddpnorm.fuse(Unit(channels, following)) if fuse else Unit(channels, following)
        batch = torch.randn(samples, channels, side, side).to(torch.float16, memory_format=layout)
        inputs = [batch.clone().requires_grad_() for _ in range(2)]
        with backends.use("cuda_sim"):  # a first call also writes what it may not fuse
            unit(iter([input[:2, :, :1] * 1 for input in inputs]))
        with (
            backends.use("cuda_sim"),
            simulator.device().record() as launches,
            torch.autograd.profiler.profile(record_shapes=True) as profile,
        ):
            torch.autograd.grad(
                unit(iter(inputs)), [*inputs, *unit.parameters()], batch, allow_unused=True
            )
        events = (e for e in profile.function_events if e.input_shapes[:1] == [list(batch.shape)])
        moved = sum(TORCH_PASSES.get(event.name, 0) for event in events) * batch.nbytes
        total += layers * (moved + sum(launch.read + launch.written for launch in launches))
    return total / samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only the small problems")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every launch here")
    parser.add_argument("--resnet", type=int, metavar="BATCH", help="also count ResNet-50's layers")
    arguments = parser.parse_args()

    print("Counts from the simulator, forward + backward. These are not timings.\n")
    print("| Operation | Shape | Type | Launches | Most blocks | Passes | Bytes | By 16 bytes |")
    print("|---" * 8 + "|")
    rows = []
    for problem in PROBLEMS:
        if not arguments.quick or math.prod(problem[1]) < 1 << 20:
            rows.append(count(*problem))
            print(table_row(rows[-1]), flush=True)
    if arguments.resnet:
        print(f"\nResNet-50 at batch {arguments.resnet}: MB for each float16 image\n")
        print("| Layout | Converted | Fused |\n|---|--:|--:|")
        for layout in (torch.contiguous_format, torch.channels_last):
            sizes = (resnet50_bytes(fuse, arguments.resnet, layout) / 1e6 for fuse in (False, True))
            print(f"| {layout} | {' | '.join(f'{size:.1f}' for size in sizes)} |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps({"source": "simulator", "counts": rows}, indent=1))


if __name__ == "__main__":
    main()
