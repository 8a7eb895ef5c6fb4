"""Single layers, forward plus backward through the modules, at shapes from real models."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from timing import COMPILED, FLOOR, LARGE, OURS, TORCH, Case, Step
from torch import Tensor, nn

import ddpnorm

WEIGHTS = {
    "dgmr 24x4": (24, 4, 1, 1),
    "dgmr 1x768": (1, 768),
    "dgmr 96x864": (96, 96, 3, 3),
    "dgmr 384x3456": (384, 384, 3, 3),
    "dgmr 768x6912": (768, 768, 3, 3),
    "SNGAN 128x27": (128, 3, 3, 3),
    "SNGAN 128x1152": (128, 128, 3, 3),
    "SNGAN 512x4096": (512, 256, 4, 4),
    "HiFi-GAN 128x1312": (128, 32, 41),
    "HiFi-GAN 1024x5120": (1024, 1024, 5),
}
ACTIVATIONS = {
    "ResNet-50 stem": (16, 64, 112, 112),
    "ResNet-50 stage 2": (16, 512, 28, 28),
    "ResNet-50 stage 3": (16, 256, 14, 14),
    "ResNet-50 stage 4": (16, 2048, 7, 7),
    "MobileNet early": (16, 24, 56, 56),
    "MobileNet late": (16, 160, 7, 7),
    "DCGAN 4x4": (64, 512, 4, 4),
    "DCGAN 32x32": (64, 64, 32, 32),
    "2-D small": (32, 128),
    "2-D large": (1024, 2048),
}
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
QUICK = {"dgmr 24x4", "dgmr 384x3456", "ResNet-50 stage 4", "DCGAN 32x32", "2-D small"}


@dataclass
class Settings:
    device: torch.device
    quick: bool
    compile: bool

    def shapes(self, shapes: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, shape in shapes.items() if name in QUICK or not self.quick}


class Weight(nn.Module):
    """A layer without its convolution: it only computes its weight."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self) -> Tensor:
        return self.weight


def both_ways(
    call: Callable[..., Tensor], module: nn.Module, grad: Tensor, *inputs: Tensor
) -> Step:
    wanted = (*inputs, *module.parameters())

    def step() -> tuple[Tensor, ...]:
        output = call(*inputs)
        return output, *torch.autograd.grad(output, wanted, grad)

    return step


def compiled(module: Callable[..., Tensor]) -> Any:
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, dynamic=False)


def contenders(
    torchs: nn.Module, compile: bool, make_step: Callable[[Any, nn.Module], Step]
) -> dict[str, Step]:
    ours, twin = ddpnorm.convert(copy.deepcopy(torchs)), copy.deepcopy(torchs)
    steps = {OURS: make_step(ours, ours), TORCH: make_step(torchs, torchs)}
    if compile:
        steps[COMPILED] = make_step(compiled(twin), twin)
    return steps


def floor(input: Tensor, grad: Tensor, loops: str, residual: Tensor | None = None) -> Step:
    """A kernel's passes with nothing to compute, as a word for each of its loops.

    A word names the tensors that are read: x, g or r. If it ends in `!`, a result is written.
    """
    given = {"x": input, "g": grad, "r": input if residual is None else residual}
    flat = {
        n: t.detach().as_strided((t.numel(),), (1,)).view(torch.float32) for n, t in given.items()
    }
    writers = {1: torch.neg, 2: torch.add, 3: torch.addcmul}

    def loop(word: str) -> Tensor:
        tensors = [flat[name] for name in word.removesuffix("!")]
        if word.endswith("!"):
            return writers[len(tensors)](*tensors)
        return tensors[0].sum() if len(tensors) == 1 else torch.dot(*tensors)

    return lambda: [loop(word) for word in loops.split()]


def spectral_norm(settings: Settings) -> Iterator[Case]:
    apis = {"hook": nn.utils.spectral_norm, "param.": nn.utils.parametrizations.spectral_norm}
    for (name, shape), api in itertools.product(settings.shapes(WEIGHTS).items(), apis):
        torchs = apis[api](Weight(shape).to(settings.device))
        weight, grad = next(torchs.parameters()), torch.randn(shape, device=settings.device)
        steps = contenders(torchs, settings.compile, lambda f, m, g=grad: both_ways(f, m, g))
        steps[FLOOR] = floor(weight, grad, "x x x! xg g!")
        yield Case("spectral norm", f"{name}, {api}", steps, weight.nbytes)


def batches(settings: Settings, shapes: dict[str, Any]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A name, an input and a gradient, in each type and layout."""
    for (name, shape), dtype in itertools.product(shapes.items(), ("float32", "bfloat16")):
        for label, layout in LAYOUTS.items() if len(shape) == 4 else [("NC", LAYOUTS["NCHW"])]:
            options = {"dtype": getattr(torch, dtype), "memory_format": layout}
            input, grad = (torch.randn(shape, device=settings.device).to(**options) for _ in "xg")
            yield f"{name}, {dtype} {label}", input.requires_grad_(), grad


def torch_batch_norm(input: Tensor) -> nn.Module:
    cls = nn.BatchNorm2d if input.dim() == 4 else nn.BatchNorm1d
    return cls(input.shape[1], device=input.device)


def case(group: str, name: str, steps: dict[str, Step], input: Tensor) -> Case:
    return Case(group, name, steps, input.nbytes, 1e-3 if input.dtype == torch.float32 else 0.1)


def batch_norm(settings: Settings) -> Iterator[Case]:
    for name, input, grad in batches(settings, settings.shapes(ACTIVATIONS)):
        steps = contenders(
            torch_batch_norm(input),
            settings.compile,
            lambda f, m, g=grad, x=input: both_ways(f, m, g, x),
        )
        yield case("batch norm", name, {**steps, FLOOR: floor(input, grad, "x x! xg xg!")}, input)


def batch_norm_eval(settings: Settings) -> Iterator[Case]:
    for name, input, grad in batches(settings, settings.shapes(ACTIVATIONS)):
        torchs = torch_batch_norm(input).eval()
        steps = contenders(torchs, False, lambda f, m, g=grad, x=input: both_ways(f, m, g, x))
        yield case("eval with grad", name, {**steps, FLOOR: floor(input, grad, "x! xg!")}, input)
        steps = contenders(torchs, False, lambda f, m, x=input: torch.no_grad()(lambda: (f(x),)))
        yield case("eval without grad", name, {**steps, FLOOR: floor(input, grad, "x!")}, input)


def reference(settings: Settings) -> Iterator[Case]:
    """Plain batch norm on large inputs, as those without the kernels have it."""
    for suite in (batch_norm, batch_norm_eval):
        for each in suite(replace(settings, compile=False)):
            if each.size >= LARGE:
                steps = {name: each.contenders[name] for name in (OURS, TORCH)}
                with ddpnorm.use_backend("reference"):
                    yield replace(each, group=f"reference, {each.group}", contenders=steps)


def variants(settings: Settings) -> Iterator[Case]:
    names = ["DCGAN 32x32"] if settings.quick else ["ResNet-50 stage 2", "DCGAN 32x32"]
    for name, input, grad in batches(settings, {name: ACTIVATIONS[name] for name in names}):
        for activation, operands in (("relu", 1), ("relu", 2), ("silu", 1)):
            inputs = (input, torch.randn_like(input).requires_grad_())[:operands]
            label = f"{name}, {activation}{' + residual' * (operands - 1)}"
            steps = _fused(activation, grad, inputs, settings.compile)
            loops = "x xr! xgr! xg!" if operands == 2 else "x x! xg xg!"
            steps[FLOOR] = floor(input, grad, loops, inputs[-1])
            fused = case("fused activation", label, steps, input)
            if activation == "relu":  # each sign that rounding flips moves a gradient by about 1e-3
                fused.tolerance = max(fused.tolerance, 0.01)
            yield fused
        yield case("conditional", name, _conditional(grad, input, settings.compile), input)


def _fused(
    activation: str, grad: Tensor, inputs: tuple[Tensor, ...], compile: bool
) -> dict[str, Step]:
    ours = ddpnorm.BatchNormAct2d(grad.shape[1], device=grad.device, activation=activation)
    torchs = torch_batch_norm(grad)

    def sequence(input: Tensor, residual: Tensor | None = None) -> Tensor:
        output = torchs(input)  # in place from here on, as torchvision and timm write it
        return getattr(F, activation)(output if residual is None else output.add_(residual), True)

    rivals = {
        name: both_ways(call, torchs, grad, *inputs) for name, call in _rivals(sequence, compile)
    }
    return {OURS: both_ways(ours, ours, grad, *inputs), **rivals}


def _conditional(grad: Tensor, input: Tensor, compile: bool) -> dict[str, Step]:
    ours = ddpnorm.ConditionalBatchNorm2d(input.shape[1], 128, device=input.device)
    torchs = nn.BatchNorm2d(input.shape[1], affine=False, device=input.device)
    cond = torch.randn(len(input), 128, device=input.device, requires_grad=True)

    def sequence(input: Tensor, cond: Tensor) -> Tensor:
        gain, shift = (f(cond).to(input.dtype)[..., None, None] for f in (ours.gain, ours.shift))
        return torchs(input) * (1 + gain) + shift

    calls = [(OURS, ours), *_rivals(sequence, compile)]
    return {name: both_ways(call, ours, grad, input, cond) for name, call in calls}


def _rivals(sequence: Any, compile: bool) -> list[tuple[str, Any]]:
    return [(TORCH, sequence), (COMPILED, compiled(sequence))] if compile else [(TORCH, sequence)]


def scaling(settings: Settings) -> Iterator[Case]:
    """The largest shapes, and ten times those."""
    device = settings.device
    for times in () if settings.quick else (1, 10):
        layer = ddpnorm.spectral_norm(Weight((768 * times, 6912)).to(device))
        grad = torch.randn_like(layer.weight)
        yield Case(
            "scaling",
            f"spectral norm, {times}x",
            {OURS: both_ways(layer, layer, grad)},
            grad.nbytes,
        )
        for label, layout in LAYOUTS.items():
            grad = torch.randn(16 * times, 64, 112, 112, device=device).to(memory_format=layout)
            norm, input = (
                ddpnorm.BatchNorm2d(64, device=device),
                torch.randn_like(grad).requires_grad_(),
            )
            steps = {OURS: both_ways(norm, norm, grad, input)}
            yield Case("scaling", f"batch norm {label}, {times}x", steps, grad.nbytes)
