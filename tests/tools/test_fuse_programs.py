"""Random forwards do the same with `fuse` as without it, in float64."""

import contextlib
import copy
import functools
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm.ops.pending import Expected, Outcome

from ..backends import ON_CPU_AND_GPU
from ..support import assert_same, randomize

CHANNELS = 3
ACTIVATION_MODULES = [
    *(
        functools.partial(cls, inplace=inplace)
        for cls in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.LeakyReLU, nn.ELU)
        for inplace in (False, True)
    ),
    nn.GELU,
    functools.partial(nn.GELU, "tanh"),
    nn.Hardtanh,
    nn.Identity,
]
ACTIVATIONS = [
    *(F.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_, F.relu6, F.silu),
    *(F.hardswish, F.gelu, torch.tanh, F.leaky_relu_, lambda x: F.leaky_relu(x, 0.3)),
    lambda x: F.silu(x, inplace=True),
]
SUMS = [
    *(torch.add, torch.Tensor.add_, torch.Tensor.__iadd__, lambda a, b: b + a),
    *(lambda a, b: torch.add(a, b, alpha=2), lambda a, b: a + b[:1], lambda a, b: a + 1),
]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.save_for_backward(input)
        return torch.from_numpy(input.numpy(force=True) ** 2).to(input) / 4

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] / 2


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        ctx.mark_dirty(input)
        return input.div_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return input

    @staticmethod
    def backward(ctx, grad):
        return -grad


class StraightThrough(torch.autograd.Function):
    """Gives a gradient to a tensor that it never looks at."""

    @staticmethod
    def forward(ctx, ignored, values):
        return values.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


@functools.cache
def scripts():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of its deprecation
        unit = torch.jit.CompilationUnit(
            "def pure(x):\n  return x.flip(0)\n"
            "def writes(x):\n  return x.neg_()\n"
            "def same(x):\n  return x\n"
        )
    return [unit.pure, unit.writes, unit.same]


def in_no_grad(tensor):
    with torch.no_grad():
        scale = tensor.relu().mean()
    return tensor * scale


def through_data(tensor):
    tensor.data.clamp_(max=0.5)
    return tensor


def like_an_extension(tensor):
    """Read its strides and then its memory, with no operator and no `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        memory = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        memory.set_(tensor.untyped_storage(), *place)
    return F.relu(tensor) + memory.sin()


USES = [
    like_an_extension,
    *(Square.apply, Halve.apply, lambda x: Reverse.apply(x).clone(), in_no_grad, through_data),
    lambda x: StraightThrough.apply(x, F.silu(x)),
    lambda x: x + float(x.detach().cpu().numpy().mean()),
    lambda x: F.relu(x) * x,
    lambda x: F.silu(x) + F.gelu(x),
    lambda x: x.mul_(0.5),
    lambda x: torch.cat([x, x]).view(2, *x.shape).mean(0),
    lambda x: x + x,
    lambda x: x.as_subclass(torch.Tensor).neg_(),
    lambda x: checkpoint(lambda: F.relu(x).sin(), use_reentrant=False),
]


class Block(nn.Module):
    """Runs the program that its seed and the step's number give. `log` is what else it has seen."""

    def __init__(self, rng, dims, depth, log):
        super().__init__()
        self.seed, self.step, self.log = rng.random(), 0, log
        conv = functools.partial(getattr(nn, f"Conv{dims}d"), CHANNELS, CHANNELS, 1)

        def norm():
            options = rng.choice([{}, {}, {}, {"affine": False}, {"track_running_stats": False}])
            layer = getattr(nn, f"BatchNorm{dims}d")(CHANNELS, momentum=0.3, **options)
            return randomize(layer)

        def activation():
            return rng.choice(ACTIVATION_MODULES)()

        self.convs = nn.ModuleList(conv() for _ in range(3))
        self.norms = nn.ModuleList(norm() for _ in range(3))
        self.activations = nn.ModuleList(activation() for _ in range(2))
        self.parts = nn.ModuleList(
            [nn.Sequential(conv(), norm(), activation()), nn.Sequential(conv(), norm())]
        )
        if depth:
            self.parts.append(Block(rng, dims, depth - 1, log))

    def forward(self, x):
        rng, earlier = random.Random(f"{self.seed} {self.step}"), [x]
        x = x.clone()
        for _ in range(rng.randint(1, 3)):
            x = self.unit(rng, x, earlier)
            earlier.append(x)
        return x

    def unit(self, rng, x, earlier):
        kind, norm = rng.random(), rng.choice(self.norms)
        input = rng.choice(self.convs)(x)
        if kind < 0.3:
            y = rng.choice(self.parts)(input)
        elif kind < 0.4:
            y = checkpoint(rng.choice([*self.parts, norm]), input, use_reentrant=False)
        else:
            y = norm(input)
        residual = rng.choice([*earlier, None])
        if residual is None:
            residual = self.parts[1](x)
        for stage in ("sum", "activation", "end"):
            y = self.distraction(rng, y, input, norm, residual) if rng.random() < 0.25 else y
            if stage == "sum" and rng.random() < 0.5:
                y = rng.choice(SUMS)(y, residual)
            elif stage == "activation" and rng.random() < 0.8:
                y = rng.choice([*ACTIVATIONS, *self.activations, *self.activations])(y)
        return y

    def distraction(self, rng, y, input, norm, residual):
        kind = rng.randrange(10)
        if kind == 0 and norm.running_mean is not None:
            self.log.append(norm.running_mean.clone())
        elif kind == 1:
            self.log.append(y)
        elif kind == 2:
            norm(input * 2)  # and drops the result
        elif kind == 3:  # torch's backward would read what is written through `.data`
            unseen = [] if torch.is_grad_enabled() else [through_data]
            rng.choice([torch.Tensor.neg_, *unseen, *scripts()])(rng.choice([input, residual]))
            self.log.append(input)
        elif kind == 4:
            return rng.choice(scripts())(y)
        elif kind == 5:
            return checkpoint(rng.choice(self.parts), y, use_reentrant=False)
        else:
            return rng.choice(USES)(y)
        return y


def as_a_later_call(is_later):
    """If `is_later`, leave every stand-in without memory, as in a call that follows a fused one."""
    if not is_later:
        return contextlib.nullcontext()
    return mock.patch.object(Outcome, "expected_next", lambda _: Expected(True, True))


def add_hooks(model, rng, log):
    def before(module, args):
        assert type(args[0]) is torch.Tensor
        log.append(args[0].detach().clone())

    def after(module, args, output):
        assert type(args[0]) is type(output) is torch.Tensor
        return output * 0.9

    modules = list(model.modules())
    return [
        rng.choice(modules).register_forward_pre_hook(before),
        rng.choice(modules).register_forward_hook(after, prepend=True),
    ]


def run_step(model, seed, step, shape, device, may_offload):
    """Return all that a step computes, with the error's text in place of gradients that raise."""
    rng, log = random.Random(f"{seed} {step}"), model.log
    torch.manual_seed(seed + step)
    for block in model.modules():
        if isinstance(block, Block):
            block.step = step
    model.train(rng.random() < 0.7)
    handles = add_hooks(model, rng, log) if rng.random() < 0.3 else []
    kind = rng.choice(["plain"] * 3 + ["no grad", "penalty", "retained", "offloaded"])
    input = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    if len(shape) == 4 and rng.random() < 0.5:
        input = input.contiguous(memory_format=torch.channels_last)
    contexts = {"no grad": torch.no_grad}
    if may_offload:  # which would keep torch from raising for a program that is wrong
        contexts["offloaded"] = torch.autograd.graph.save_on_cpu
    log.clear()
    try:
        with contexts.get(kind, contextlib.nullcontext)():
            output = model(input.clone())
        seen = list(log)
        assert {type(tensor) for tensor in (output, *seen)} == {torch.Tensor}
        results = {"output": output, "log": seen, "state": copy.deepcopy(model.state_dict())}
        if kind != "no grad":
            kept = [tensor for tensor in seen if tensor.requires_grad]
            results["gradients"] = gradients(kind, output, [input, *kept, *model.parameters()])
    finally:
        for handle in handles:
            handle.remove()
    return results


def gradients(kind, output, wanted):
    grad = functools.partial(torch.autograd.grad, materialize_grads=True)
    loss = output.sin().sum()
    try:
        if kind == "penalty":
            loss = loss + grad(loss, wanted[0], create_graph=True)[0].square().sum()
        elif kind == "retained":
            grad(output.sum(), wanted, retain_graph=True)
        return grad(loss, wanted)
    except RuntimeError as error:
        if "modified by an inplace" not in str(error):
            raise
        return str(error)


def compare(seed, recompute, device):
    """Return how many gradients were compared, and how many layers were fused."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims = rng.randint(1, 3)
    plain = Block(rng, dims, 1, []).to(device, torch.float64)
    fused = ddpnorm.fuse(copy.deepcopy(plain), recompute=recompute)
    compared = fusions = 0
    for step in range(3):
        plain.load_state_dict(fused.state_dict())  # torch's backward has counted batches again
        shape = (4, CHANNELS, *[3] * dims)
        run = functools.partial(run_step, seed=seed, step=step, shape=shape, device=device)
        expected, actual = run(plain, may_offload=False), run(fused, may_offload=True)
        wanted, got = expected.pop("gradients", None), actual.pop("gradients", None)
        assert_same(actual, expected, 1e-9)
        fusions += repr(fused).count(" fused=")
        if isinstance(wanted, tuple) and not (isinstance(got, str) and "recomputed" in got):
            assert not isinstance(got, str), got
            assert_same(got, wanted, 1e-7)
            compared += 1
    return compared, fusions


@ON_CPU_AND_GPU
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=str
)
def test_random_forwards(seeds, recompute, device):
    compared = fusions = 0
    for seed in seeds:
        try:
            with (
                ddpnorm.use_backend("reference" if seed % 4 == 3 else "native"),
                as_a_later_call(seed % 3 > 0),
            ):
                counts = compare(seed, recompute, device)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        compared, fusions = compared + counts[0], fusions + counts[1]
    assert compared > len(seeds) and fusions > 3 * len(seeds)
