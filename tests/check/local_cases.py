"""Faulty programs for one process. Each applies whatever advice it is given."""

import copy
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..support import gradients

kept = partial(checkpoint, use_reentrant=False)
reentrant = partial(checkpoint, use_reentrant=True)


def plain(function, *args, **_):
    return function(*args)


class Recompute(torch.autograd.Function):
    """A checkpoint as DeepSpeed and guided diffusion write theirs."""

    @staticmethod
    def forward(ctx, function, input):
        ctx.function, ctx.input = function, input.detach()
        return function(input)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            output = ctx.function(ctx.input.requires_grad_())
        output.backward(gradient)
        return None, ctx.input.grad


def network():
    first = nn.utils.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(first, nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


def normed(**options):
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, **options), nn.Tanh(), nn.Linear(4, 2))


def data():
    return (2 * torch.randn(8, 4) + 1).requires_grad_()


def train(model, step, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        step()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


def checkpointed(make, through):
    """The truth has no checkpoint."""

    def run(model, call):
        return train(model, lambda: call(model, data()).sin().sum().backward())

    return lambda advice: (run(advice.prepare(make()), through), lambda: run(make(), plain))


class Scaled(nn.Module):
    """Keeps a moving scale, which is the last thing that it saves."""

    def __init__(self, where):
        super().__init__()
        if where == "buffer":
            self.register_buffer("scale", torch.ones(4))
        else:
            scale = torch.ones(4)
            self.scale = nn.Parameter(scale, False) if where == "parameter" else scale

    def forward(self, x):
        self.scale.data.lerp_(x.detach().abs().mean(0), 0.5)
        return x * self.scale.clone()


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return (x * self.calls).tanh()


class Quantizer(nn.Module):
    """As in MONAI's VQVAE, the parent moves its child's frozen codebook."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Embedding(3, 4).requires_grad_(False)

    def forward(self, x):
        nearest = self.codes(torch.cdist(x.detach(), self.codes.weight).argmin(1))
        self.codes.weight.data.lerp_(x.detach().mean(0), 0.5)
        return (x - nearest).square()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.count += 1
        return x.tanh()


class Block(nn.Module):
    """Checkpoints one of its own methods."""

    def __init__(self, call):
        super().__init__()
        self.linear, self.call = nn.Linear(4, 4), call
        self.register_buffer("gain", torch.ones(4))

    def inner(self, x):
        self.gain = self.gain * 1.5
        return self.linear(x * self.gain).tanh()

    def forward(self, x):
        return self.call(self.inner, x)


def after(layer, *args):
    return lambda: nn.Sequential(nn.Linear(4, 4), layer(*args))


def method(advice):
    def run(model):
        return train(model, lambda: model(data()).sum().backward())

    return run(advice.prepare(Block(kept))), lambda: run(Block(plain))


def nested(model, x):
    return kept(lambda x: kept(model[2:], kept(model[:2], x)).sin(), x).asin()


def outside_state(draw):
    """A checkpoint reads something that no module holds."""

    def run(call, passes_it_in):
        random.seed(0)
        generator, model = torch.Generator().manual_seed(0), nn.Linear(4, 4)

        def step():
            if passes_it_in:
                output = call(lambda x, value: (model(x) * value).tanh(), data(), draw(generator))
            else:
                output = call(lambda x: (model(x) * draw(generator)).tanh(), data())
            output.sum().backward()

        return train(model, step)

    return lambda advice: (run(kept, advice.says("Pass the values in")), lambda: run(plain, False))


def unsaved_generator(advice):
    def run(call, preserves):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        call(model, data(), preserve_rng_state=preserves).sum().backward()
        return gradients(model)

    return run(kept, advice.says("preserve_rng_state=True")), lambda: run(plain, True)


def interrupted(interrupt, words):
    """Something happens to the model between a checkpoint's forward and its backward."""

    def run(call, is_late):
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 2))
        output = call(model, data())
        is_late or interrupt(model)
        output.sin().sum().backward()
        return gradients(model)

    return lambda advice: (run(reentrant, advice.says(words)), lambda: run(plain, True))


def eval_then_training(call, make):
    """A later forward changes the buffers that an earlier one's backward reads."""

    def run(first, second, call):
        inputs = data(), data()
        output = call(first.eval(), inputs[0])
        second.train()(inputs[1])
        first.eval()
        output.sin().sum().backward()
        return gradients(first)

    def case(advice):
        model = advice.prepare(make())
        return run(model, model, call), lambda: run(right := make(), copy.deepcopy(right), plain)

    return case


def trained_network():
    model = network()
    with torch.no_grad():
        model(data())
    return model


class Uncopied(Scaled):
    def forward(self, x):
        self.scale.data.lerp_(x.detach().abs().mean(0), 0.5)
        return x * self.scale


def two_forwards(advice):
    def run(model):
        (model(data()) - model(data())).sum().backward()
        return gradients(model)

    model = advice.prepare(after(Uncopied, "buffer")())
    return run(model), lambda: run(after(Scaled, "buffer")())


def grad_cache(make):
    """The truth keeps every chunk's graph."""

    def loss(features):
        return (features @ features.T).logsumexp(1).mean()

    def case(advice):
        model = advice.prepare(make())

        def step():
            chunks = data().detach().chunk(2)
            with advice.context(model), torch.no_grad():
                features = torch.cat([model(input=chunk) for chunk in chunks])
            loss(features.requires_grad_()).backward()
            for chunk, gradient in zip(chunks, features.grad.chunk(2), strict=True):
                model(input=chunk).backward(gradient)

        def truth():
            model = make()
            return train(model, lambda: loss(torch.cat([*map(model, data().chunk(2))])).backward())

        return train(model, step), truth

    return case


def averaged(make, starts_late=False):
    """An average of the parameters alone. The truth is the same layer on the batch's statistics."""

    def case(advice):
        model, batch = make(), 5 + 3 * torch.randn(50, 4)
        step = lambda: model(batch).sin().sum().backward()  # noqa: E731
        if starts_late:
            train(model, step, steps=1)
        average = copy.deepcopy(model).eval()
        if starts_late:
            average(batch)
        train(model, step, steps=10)
        for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
            mean.detach().lerp_(parameter.detach(), 0.5)
        advice.run("ddpnorm.recalibrate", average, batches=[batch])

        def truth():
            hidden, layer = average[0](batch), average[1]
            normalized = (hidden - hidden.mean(0)) / (hidden.var(0) + layer.eps).sqrt()
            return average[2:](
                normalized * layer.weight + layer.bias if layer.affine else normalized
            )

        return average(batch), truth

    return case


def frozen_backbone(advice):
    """The truth is the pretrained backbone under the trained head, as an adapter's file gives."""
    backbone, head, batch = normed().requires_grad_(False), nn.Linear(2, 1), data()
    pretrained, model = copy.deepcopy(backbone).eval(), nn.Sequential(backbone, head)
    advice.run("layer.eval()", model.train(), layer=backbone[1])
    train(head, lambda: model(data()).sum().backward())
    return model.eval()(batch), lambda: head(pretrained(batch))


def overflow(advice):
    def run(model, overflows):
        batches = [data(), data() / 0, data()]
        for batch in batches if overflows else batches[::2]:
            model(batch)
        return model[1].running_mean, model[1].running_var

    return run(advice.prepare(normed()), True), lambda: run(normed(), False)


class Centered(nn.Module):
    def __init__(self, is_careful=False):
        super().__init__()
        self.is_careful = is_careful
        self.register_buffer("running_mean", torch.zeros(4))

    def forward(self, x):
        if not self.is_careful or x.isfinite().all():
            self.running_mean.lerp_(x.detach().mean(0), 0.5)
        return x - self.running_mean


def overflow_by_hand(advice):
    layer, batch = Centered(advice.says("only from a batch that is finite")), data().detach()
    layer(batch)
    layer(batch / 0)
    return layer.running_mean, lambda: batch.mean(0) / 2


def loaded_overflow(advice):
    layer, batch = ddpnorm.BatchNorm1d(4).eval(), data().detach()
    layer.running_var.fill_(torch.nan)
    advice.run("ddpnorm.recalibrate", layer, batches=[batch])
    layer(batch)
    return layer.running_var, lambda: batch.var(0)


def stalled(advice):
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=0.001)).bfloat16()
    advice.run("layer.float()", model, layer=model[0])
    batch = (data() / 8).bfloat16()
    for _ in range(8):
        model(batch)
    return model[0].running_var.double(), lambda: 0.999**8 + (1 - 0.999**8) * batch.double().var(0)


stalled.tolerance = 1e-6


def stale_vectors(advice):
    layer = nn.utils.spectral_norm(nn.Linear(4, 4)).eval()
    advice.run("ddpnorm.recalibrate", layer, batches=[])
    layer(data())
    return layer.weight, lambda: layer.weight_orig / torch.linalg.matrix_norm(layer.weight_orig, 2)


stale_vectors.tolerance = 1e-6


def idle_hook(advice):
    model = nn.MultiheadAttention(4, 1, bias=False)
    weight = model.out_proj.weight.detach().mul_(5).clone()
    bare = copy.deepcopy(model)
    advice.run("ddpnorm.parametrizations", model, layer=model.out_proj)
    if not advice.lines:
        nn.utils.spectral_norm(model.out_proj)
    for _ in range(50):
        output = model(*[batch := data()] * 3)[0]
    return output, lambda: bare(*[batch] * 3)[0] / torch.linalg.matrix_norm(weight, 2)


idle_hook.tolerance = 1e-6


def gan():
    """Sound, with an unused head, a penalty, a frozen critic and a copied average."""
    generator, critic, average = network(), network(), network().eval()
    critic.add_module("spare", nn.Identity())
    critic.spare.head = nn.utils.spectral_norm(nn.Linear(1, 1))

    def step():
        noise = data()
        with torch.no_grad():
            generator(data())
        critic.requires_grad_(False)
        fake = kept(nn.Dropout(), generator(noise)).repeat(1, 2)
        critic(fake).sum().backward()
        critic.requires_grad_(True)
        score = critic(real := data())
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        (F.softplus(critic(fake.detach()) - score).mean() + slope.square().mean()).backward()
        average.load_state_dict(generator.state_dict())
        average(data())

    return train(nn.ModuleList([generator, critic]), step), torch.rand(1)
