"""The memory and speed of a training step with `fuse` and its rivals, as ratios to torch's.

    python benchmarks/fused_models.py [--quick] [--only MODEL ...] [--json FILE]

docs/fuse.md explains the method. The first four models need torchvision.
"""

import argparse
import copy
import importlib.util
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import convnets
import report
import torch
from timing import TORCH, Case, Step, check, peak_memory, relative_error, time_calls, without_tf32
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

RUNS, ROUNDS = 5, 3
GPU_BATCH_FACTOR = 8
LOSS_SCALE = 1024  # or float16 gradients would round to zero


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    block: str  # the class that the rival checkpoints
    sample: tuple[int, ...] = (3, 224, 224)
    batch: int = 16


def from_torchvision(name: str) -> nn.Module:
    return importlib.import_module("torchvision.models").get_model(name)


MODELS = {
    "ResNet-50": Model(partial(from_torchvision, "resnet50"), "Bottleneck"),
    "DenseNet-121": Model(partial(from_torchvision, "densenet121"), "_DenseLayer"),
    "EfficientNet-B0": Model(partial(from_torchvision, "efficientnet_b0"), "MBConv"),
    "MobileNetV2": Model(partial(from_torchvision, "mobilenet_v2"), "InvertedResidual"),
    "U-Net": Model(convnets.UNet, "DoubleConv"),
    "YOLO-like": Model(convnets.Detector, "CrossStage"),
    "DCGAN generator": Model(convnets.generator, "UpBlock", (100, 1, 1), 64),
}


def with_checkpoints(model: nn.Module, block: str) -> nn.Module:
    def run(forward: Callable[..., Tensor], input: Any) -> Tensor:
        input = list(input) if isinstance(input, list) else input  # DenseNet goes on adding to it
        return checkpoint(forward, input, use_reentrant=False)

    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(run, module.forward)
    return model


def training_step(model: Any, input: Tensor, is_mixed: bool) -> Step:
    parameters = list(model.parameters())

    def step() -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)  # for dropout and stochastic depth
        with torch.autocast(input.device.type, torch.float16, is_mixed):
            output = model(input)
            loss = LOSS_SCALE * output.float().square().mean()
        return output, torch.autograd.grad(loss, parameters)[-1]

    return step


def contenders(model: Model, batch: int, device: torch.device, compile: bool) -> dict[str, Step]:
    """Steps that have been checked against torch's in float32. A GPU's are in mixed precision."""
    original = model.build().to(device, memory_format=torch.channels_last)
    for module in original.modules() if device.type == "cuda" else ():
        module.training = not isinstance(module, nn.Dropout)  # whose mask may depend on the type
    input = torch.randn(batch, *model.sample).to(device, memory_format=torch.channels_last)
    changes: dict[str, Callable[[nn.Module], Any]] = {
        TORCH: lambda same: same,
        "fuse": ddpnorm.fuse,
        "fuse, recompute=True": partial(ddpnorm.fuse, recompute=True),
        "a checkpoint around each block": partial(with_checkpoints, block=model.block),
    }
    if compile:
        torch.compiler.reset()
        changes["torch.compile"] = partial(torch.compile, options={"fallback_random": True})
    steps = {
        name: training_step(change(copy.deepcopy(original)), input, input.is_cuda)
        for name, change in changes.items()
    }
    exact = training_step(original, input, False)
    with without_tf32():
        rounding = max(map(relative_error, steps[TORCH](), exact()))
        check(Case("fuse", model.block, {**steps, TORCH: exact}, tolerance=0.02 + 2 * rounding))
    return steps


def speeds(steps: dict[str, Step], device: torch.device, runs: int) -> dict[str, list[float]]:
    """Each run's speed-ups. A shared machine drifts, so each ratio is of times from one round."""
    rounds = []
    for turn in range(runs * ROUNDS):
        order = list(steps)[:: 1 if turn % 2 else -1]
        rounds.append({name: time_calls(steps[name], 1, device) for name in order})
    return {
        name: [
            statistics.median(times[TORCH] / times[name] for times in rounds[at : at + ROUNDS])
            for at in range(0, len(rounds), ROUNDS)
        ]
        for name in steps
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="batch 2, one run, no compiling")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--batch", type=int, help="the default is 16, or 128 on a GPU")
    parser.add_argument("--runs", type=int, default=RUNS, help="0 measures only memory")
    parser.add_argument("--only", nargs="+", choices=MODELS, metavar="MODEL", default=MODELS)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device, quick = torch.device(arguments.device), arguments.quick
    has_torchvision = importlib.util.find_spec("torchvision") is not None

    print("| Model | With | Peak MB | Peak memory | Speed | Slowest run | Fastest |")
    print("|---|---|--:|--:|--:|--:|--:|")
    rows = []
    for name in arguments.only:
        model = MODELS[name]
        if getattr(model.build, "func", None) is from_torchvision and not has_torchvision:
            continue
        torch.manual_seed(0)
        usual = 2 if quick else model.batch * (GPU_BATCH_FACTOR if device.type == "cuda" else 1)
        compile = not (quick or arguments.no_compile)
        steps = contenders(model, arguments.batch or usual, device, compile)
        peaks = {way: peak_memory(step, device) for way, step in steps.items()}
        for way, runs in speeds(steps, device, 1 if quick else arguments.runs).items():
            rows.append({"model": name, "with": way, "peak_bytes": peaks[way], "speeds": runs})
            figures = [f(runs) for f in (statistics.median, min, max) if runs]
            ratios = " | ".join(f"{x:.2f}" for x in (peaks[way] / peaks[TORCH], *figures))
            print(f"| {name} | {way} | {peaks[way] / 1e6:.0f} | {ratios} |", flush=True)
        if arguments.json:
            record = {"environment": report.environment(device), "rows": rows}
            draft = arguments.json.with_suffix(".draft")  # the GPU report reads it at any moment
            draft.write_text(json.dumps(record, indent=1))
            draft.replace(arguments.json)


if __name__ == "__main__":
    with ddpnorm.use_backend("native"):
        main()
