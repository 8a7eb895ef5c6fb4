"""Seeded programs on ranks that differ, against torch's layers on the joined batch."""

import contextlib
import copy
import functools
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..device_thread import THREADS, device_thread
from ..ranks import run_ranks
from .oracle import WIDTH, assert_close, assert_same_gradients, build, descend, mlp, ranks, shard
from .test_gradients import OPTIONS, loss

pytestmark = pytest.mark.slow

BRANCHES = 3


class Model(nn.Module):
    """Each rank picks a branch before a synchronized layer, and one after it."""

    def __init__(self):
        super().__init__()
        self.before, self.after = (nn.ModuleList(mlp() for _ in range(BRANCHES)) for _ in range(2))
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, branches, wrap):
        return wrap(
            lambda x: self.after[branches[1]](wrap(self.norm, self.before[branches[0]](x))), x
        )

    def joined(self, shards, branches):
        hidden = [self.before[chosen[0]](x) for x, chosen in zip(shards, branches, strict=True)]
        hidden = self.norm(torch.cat(hidden)).split([len(x) for x in shards])
        return [self.after[chosen[1]](x) for x, chosen in zip(hidden, branches, strict=True)]


@dataclass
class Step:
    number: int
    active: list[int]
    branches: list[tuple[int, int]]
    reentrant: bool | None
    backwards: int
    local: bool  # Under no_sync.
    restricted: bool
    descends: bool
    device: str

    @classmethod
    def draw(cls, choose, number, active, is_last, device):
        branches = [(choose.randrange(BRANCHES), choose.randrange(BRANCHES)) for _ in ranks()]
        reentrant = choose.choice([None, None, False, True])
        local = not is_last and choose.random() < 0.25
        restricted = not reentrant and choose.random() < 0.2
        descends = is_last or (not local and choose.random() < 0.6)
        how = reentrant, choose.randint(1, 2), local, restricted, descends
        return cls(number, active, branches, *how, device)

    def shard(self, rank):
        return shard(rank, self.number).to(self.device).requires_grad_()

    def backward(self, total, model):
        # Nothing before the synchronized layer, whose backward all ranks must run or none.
        inputs = [p for p in model.after[0].parameters() if p.requires_grad]
        for _ in range(self.backwards):
            total.backward(retain_graph=True, inputs=inputs if self.restricted and inputs else None)

    def on_this_rank(self, net, rank):
        wrap = functools.partial(checkpoint, use_reentrant=self.reentrant)
        wrap = (lambda function, x: function(x)) if self.reentrant is None else wrap
        with net.no_sync() if self.local else contextlib.nullcontext():
            y = net(self.shard(rank), self.branches[rank], wrap)
            self.backward(loss(y), net.module)

    def in_one_process(self, twin):
        shards = [self.shard(rank) for rank in self.active]
        outputs = twin.joined(shards, [self.branches[rank] for rank in self.active])
        self.backward(sum(map(loss, outputs)) / len(ranks()), twin)


def between_epochs(choose, net, twin, options):
    """Gives the wrapper to go on with."""
    change = choose.choice(["unfreeze", "unfreeze", "cast", "wrap again", "copy"])
    frozen = [choose.random() < 0.3 for _ in twin.parameters()]
    for model in (net.module, twin):
        if change == "cast":
            model.float().double()
        elif change != "copy":
            for parameter, is_frozen in zip(model.parameters(), frozen, strict=True):
                parameter.requires_grad_(not is_frozen)
    if change == "wrap again":
        return ddpnorm.DistributedDataParallel(net.module, **options)
    return copy.deepcopy(net) if change == "copy" else net


def follow_one_process(rank, seed, device):
    choose = random.Random(seed)
    options = {**choose.choice(OPTIONS[2]), "find_unused_parameters": True}
    model, twin = build(Model, seed)
    for each in (model, twin):
        each.to(device).before[0].requires_grad_(False)
    net = ddpnorm.DistributedDataParallel(ddpnorm.convert(model, sync=True), **options)
    for epoch in range(5):
        is_uneven = choose.random() < 0.6
        lengths = [choose.randint(2, 6) if is_uneven else 4 for _ in ranks()]
        steps = [
            Step.draw(
                choose,
                10 * epoch + i,
                [r for r in ranks() if i < lengths[r]],
                i + 1 == max(lengths),
                device,
            )
            for i in range(max(lengths))
        ]
        steps[0].local = False  # What was unfrozen is taken in while every rank is there.
        with net.join(enable=is_uneven):
            for step in steps:
                step.in_one_process(twin)
                if rank in step.active:
                    step.on_this_rank(net, rank)
                    if not step.local:
                        assert_same_gradients(net.module, twin)
                for each in [twin, net][: 1 + (rank in step.active)] if step.descends else ():
                    descend(each)
                    each.zero_grad()
        assert_close(dict(net.module.state_dict()), dict(twin.state_dict()))
        assert_same_gradients(net.module, twin)
        net = between_epochs(choose, net, twin, options)


def several(rank, seeds, threaded, device="cpu"):
    with device_thread(threaded):
        for seed in seeds:
            follow_one_process(rank, seed, device)


@THREADS
@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("first", [0, 6])
def test_random_programs(world_size, first, threaded):
    run_ranks(world_size, several, range(first, first + 6), threaded)
