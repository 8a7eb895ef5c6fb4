"""Faulty programs for two ranks. The truth is one process that has both ranks' data."""

import copy
import gc
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ddpnorm

from ..support import gradients
from .local_cases import network, normed

STEPS = range(3)


def batch(step, rank=None, samples=8):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(samples, 4, generator=generator) + 2 * rank


def both(step, samples=8):
    return torch.cat([batch(step, rank, samples) for rank in range(2)])


def train(model, backward, how="step", rate=0.1):
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, rate)
    for step in STEPS:
        optimizer.zero_grad()
        if how == "closure":
            optimizer.step(partial(backward, step))
            continue
        backward(step)
        if how == "by hand":
            for parameter in parameters:
                parameter.detach().sub_(rate * parameter.grad)
        else:
            optimizer.step()
    return [parameter.detach().clone() for parameter in parameters]


def alone(make, loss=lambda output: output.sin().mean()):
    def truth():
        model = make()
        return train(model, lambda step: loss(model(both(step))).backward())

    return truth


def linear():
    return nn.Sequential(nn.Linear(4, 2))


def two_backwards(how):
    def case(advice):
        model = advice.wrap(linear())

        def backward(step):
            output = model(batch(step)).sin() / 2
            output[:, 0].mean().backward(retain_graph=True)
            output[:, 1].mean().backward()

        return train(model, backward, how), alone(linear)

    return case


def never_averaged(wrapper, advice):
    model = wrapper(linear())

    def backward(step):
        if advice.says("outside no_sync()"):
            return model(batch(step)).sin().mean().backward()
        with model.no_sync():
            model(batch(step)).sin().mean().backward()

    return train(model, backward), alone(linear)


def dropped(wrapper, how):
    def case(advice):
        model = wrapper(linear())
        if not advice.says("Keep the wrapper"):
            model = model.module
            gc.collect()
        return train(model, lambda s: model(batch(s)).sin().mean().backward(), how), alone(linear)

    return case


class Shift(nn.Module):
    """Sets its parameter from its first batch, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.shift, self.is_set = nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.is_set:
            self.shift.data.copy_(-x.mean(0))
            self.is_set = True
        return x + self.shift


def first_batch(wrapper, how):
    def set_from_rank_0():
        layer = Shift()
        layer(batch(0, 0))
        return layer

    def case(advice):
        model = wrapper(Shift())
        if advice.lines:
            model.module(batch(0))
            advice.run("for p in", model)
        result = train(model, lambda step: model(batch(step)).sin().mean().backward(), how)
        return result, alone(set_from_rank_0)

    return case


def own_rate(advice):
    model = DistributedDataParallel(linear())
    rate = 0.1 if advice.says("same learning rate") else 0.1 * (1 + dist.get_rank())
    return train(model, lambda s: model(batch(s)).sin().mean().backward(), rate=rate), alone(linear)


class Heads(nn.Module):
    def __init__(self, sync=False):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.left, self.right = (ddpnorm.BatchNorm1d(4, sync=sync) for _ in range(2))

    def forward(self, x, *names):
        return [getattr(self, name)(self.body(x)) for name in names]


def each_rank(model, backward):
    """Return the mean of both ranks' gradients, from one process."""
    for rank in (1, 0):  # rank 1 may be in eval, on statistics that rank 0 has yet to move
        (backward(model, rank) / 2).backward()
    return gradients(model)


def on_ranks(wrap, make, loss, steps=1):
    model = wrap(inner := make())
    for _ in range(steps):
        model.zero_grad()
        loss(model, dist.get_rank()).backward()
    return gradients(inner)


def unused(advice):
    def loss(model, rank):
        return model(batch(0, rank), "left")[0].sin().sum()

    return on_ranks(advice.wrap, Heads, loss, steps=2), lambda: each_rank(Heads(), loss)


def disagreeing(run):
    def loss(model, rank):
        return run(model, batch(0, rank), rank).sin().sum()

    def case(advice):
        def make():
            model = Heads(sync=True)
            if advice.says("layer.sync = False"):
                model.left.sync = model.right.sync = False
            return model

        return on_ranks(ddpnorm.DistributedDataParallel, make, loss), lambda: each_rank(
            Heads(), loss
        )

    return case


def another_width(advice):
    width = 4 + dist.get_rank()
    layer = ddpnorm.BatchNorm1d(width, sync=not advice.says("layer.sync = False"))
    return layer(input := torch.randn(8, width)), lambda: nn.BatchNorm1d(width)(input)


def broadcast(advice):
    """Between a forward and its backward, the next forward brings in rank 0's statistics."""

    def warmed(rank):
        model = normed()
        model(batch(0, rank))
        return model.eval()

    def truth():
        models = [warmed(rank) for rank in range(2) if torch.manual_seed(0)]
        for rank, model in enumerate(models):
            (model(batch(1, rank)).sin().sum() / 2).backward()
        return [a.grad + b.grad for a, b in zip(*(m.parameters() for m in models), strict=True)]

    model = DistributedDataParallel(advice.prepare(normed()))
    with torch.no_grad():
        model(batch(0))
    output = model.eval()(batch(1))
    model(batch(2))
    output.sin().sum().backward()
    return [parameter.grad for parameter in model.parameters()], truth


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def unsynced(model):
    return DistributedDataParallel(model, broadcast_buffers=False)


def own_vectors(norm, wrap):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Sequential(norm(nn.Linear(4, 4)), nn.Linear(4, 2))

    def case(advice):
        model = make(dist.get_rank())
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), 0)
        model = wrap(model)
        advice.run("ddpnorm.sync_buffers", model)
        result = train(model, lambda step: model(batch(step)).sin().mean().backward())
        return [p.full_tensor() if wrap is shard else p for p in result], alone(lambda: make(0))

    return case


def local_statistics(wrap):
    def make():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))

    def case(advice):
        model = wrap(inner := make())
        train(model, lambda step: model(batch(step)).sin().mean().backward())
        advice.run("ddpnorm.sync_buffers", model)
        truth = sum(0.1 * 0.9 ** (2 - step) * both(step).mean(0) for step in STEPS)
        return inner[0].running_mean, lambda: truth

    return case


class Center(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        centered = x - self.center
        self.center.lerp_(x.detach().mean(0), 0.5)
        return centered


def centered():
    return nn.Sequential(nn.Linear(4, 4), Center())


def discarded(wrap):
    def case(advice):
        inner = centered()
        advice.run("ddpnorm.register_buffer_sync", inner, layer=inner[1])
        model = wrap(advice, inner)
        return train(model, lambda s: model(batch(s)).sin().mean().backward()), alone(centered)

    return case


def sharded_codebook(advice):
    model = centered()
    advice.run("ddpnorm.register_buffer_sync", model, layer=model[1])
    plain = copy.deepcopy(model)
    shard(model)(batch(0)).sum().backward()
    advice.run("ddpnorm.sync_buffers", model)
    return model[1].center, lambda: plain[0](both(0)).mean(0).detach() / 2


def few_samples(advice):
    def truth():
        model = normed()
        return train(model, lambda step: model(both(step, 2)).sin().mean().backward())

    model = DistributedDataParallel(advice.prepare(normed()))
    return train(model, lambda step: model(batch(step, samples=2)).sin().mean().backward()), truth


def real_and_fake():
    model = DistributedDataParallel(normed())
    train(model, lambda step: (model(batch(step)) * model(batch(9))).sum().backward())


# Sound programs.


def everyday():
    """Accumulation, a skipped step, rank-local parameters, lone validation and uneven inputs."""
    rank = dist.get_rank()
    for wrapper, sync in (
        (DistributedDataParallel, False),
        (ddpnorm.DistributedDataParallel, True),
    ):
        inner = ddpnorm.convert(network(), sync=True) if sync else network()
        inner[3].bias.data += rank
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["3.bias"])
        model, scaler = wrapper(inner), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in STEPS:
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(model(batch(step)).sum()).backward()
            loss = model(batch(step)).sum() * (torch.inf if (step, rank) == (1, 0) else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if rank == 0:
                inner.eval()(batch(step))
                inner.train()
        model = wrapper(ddpnorm.convert(network(), sync=sync))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            with model.join():
                for step in range(1 + rank):
                    model(batch(step)).sum().backward()
                    optimizer.step()
    return copy.deepcopy(model.state_dict())


def counts_that_the_script_pools():
    model = DistributedDataParallel(inner := centered())

    def backward(step):
        model(batch(step)).sum().backward()
        dist.all_reduce(inner[1].center)
        if dist.get_rank() == 0:
            inner.gain.add_(1)

    inner.register_buffer("gain", torch.ones(()))
    return train(model, backward)


def a_forked_first_pass():
    for wrapper in (DistributedDataParallel, ddpnorm.DistributedDataParallel):
        model = wrapper(ddpnorm.convert(normed()))

        def backward(step, model=model):
            with ddpnorm.fork_state(model), torch.no_grad():
                for chunk in (step, 5 + step):
                    model.module(batch(chunk))
            for chunk in (step, 5 + step):
                model(batch(chunk)).sin().mean().backward()

        result = train(model, backward)
    return result


def a_model_for_each_rank():
    torch.manual_seed(dist.get_rank())
    model = network()
    return train(model, lambda step: model(batch(step)).sin().mean().backward())


def a_trial_before_wrapping_and_other_weights_at_the_end():
    inner = network()
    inner[0].weight_u.normal_(generator=torch.Generator().manual_seed(dist.get_rank()))
    inner(batch(0))
    model = DistributedDataParallel(inner)
    result = train(model, lambda step: model(batch(step)).sin().mean().backward(), how="by hand")
    if dist.get_rank() == 0:
        inner.load_state_dict(network().state_dict())
        inner(batch(0))
    return result


def sharded_checkpoints():
    blocks = [nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)) for _ in "ab"]

    class Stack(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            return x

    model = shard(Stack(*map(shard, blocks)))
    return [p.to_local() for p in train(model, lambda s: model(batch(s)).sin().mean().backward())]
