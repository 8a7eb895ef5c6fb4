"""After every backward, `.grad` is that of the mean of all ranks' losses."""

import dataclasses
import random
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from .oracle import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    build,
    descend,
    mlp,
    ranks,
    run_every_rank,
    shard,
)

# The first backward sends one bucket at its end. With this cap, later ones send many, early.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-4}
BUCKET_VIEWS = {**SMALL_BUCKETS, "gradient_as_bucket_view": True}
# With this cap, gradients go to the reducer a few at a time.
NEEDLESS_FLAGS = {"bucket_cap_mb": 9e-4, "find_unused_parameters": True, "static_graph": True}
OPTIONS = {2: [{}, SMALL_BUCKETS, BUCKET_VIEWS], 3: [NEEDLESS_FLAGS]}
STEPS = 4


class Blocks(nn.Module):
    """The caller says which blocks to run, and how."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp() for _ in range(4))

    def forward(self, x, run=lambda blocks, x: blocks[3](blocks[2](blocks[1](blocks[0](x))))):
        return run(self.blocks, x)


def loss(y):
    return y.sin().mean()


def ordinary(net, x, rank, step):
    loss(net(x)).backward()


def retained_graph(net, x, rank, step):
    y = net(x)
    loss(y).backward(retain_graph=True)
    y.square().mean().backward(retain_graph=True)
    y.cos().mean().backward()


def two_forwards_one_backward(net, x, rank, step):
    (loss(net(x)) - loss(net(2 * x))).backward()


def two_forwards_two_backwards(net, x, rank, step):
    first, second = net(x), net(2 * x)
    loss(first).backward()
    loss(second).backward()


def separate_heads(net, x, rank, step):
    def run(blocks, x):
        trunk = blocks[0](x)
        return blocks[1](trunk), blocks[2](trunk)

    first, second = net(x, run)
    loss(first).backward(retain_graph=True)
    loss(second).backward()


def unused_by_rank_and_step(net, x, rank, step):
    loss(net(x, lambda blocks, x: blocks[(rank + step) % 3](x))).backward()


def one_rank_uses_nothing(net, x, rank, step):
    run = (lambda blocks, x: 2 * x) if rank == step % 2 else (lambda blocks, x: blocks[0](x))
    loss(net(x.requires_grad_(), run)).backward()


def gradient_penalty(net, x, rank, step):
    y = net(x.requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    loss(y).backward(retain_graph=True)
    slope.square().mean().backward()


def penalty_without_a_forward(net, x, rank, step):
    loss(net(x)).backward()
    ((rank + 1) * list(net.parameters())[rank].square().sum()).backward()


def backward_with_inputs(net, x, rank, step):
    loss(net(x)).backward(inputs=list(net.parameters())[2:7])


def frozen_for_a_step(net, x, rank, step):
    for index, parameter in enumerate(net.parameters()):
        parameter.requires_grad_(index % 2 == step % 2)
    loss(net(x)).backward()


def checkpointed(net, x, rank, step):
    def run(blocks, x):
        for block in (*blocks, blocks[1]):
            x = checkpoint(block, x, use_reentrant=False)
        return x

    loss(net(x, run)).backward()


def reentrant_reuse(net, x, rank, step):
    def run(blocks, x):
        for block in (*blocks, blocks[1]):
            x = checkpoint(block, x, use_reentrant=True)
        return x

    loss(net(x.requires_grad_(), run)).backward()


def reentrant_reuse_that_starts_late_on_one_rank(net, x, rank, step):
    def run(blocks, x):
        if rank == 1 and step >= 2:
            x = checkpoint(
                blocks[3], checkpoint(blocks[3], x, use_reentrant=True), use_reentrant=True
            )
        return blocks[3](blocks[2](blocks[1](blocks[0](x))))

    loss(net(x.requires_grad_(), run)).backward()


def wrapper_inside_checkpoints(net, x, rank, step):
    def nested(x):
        return checkpoint(net, x + 1, use_reentrant=True)

    x = checkpoint(net, x.requires_grad_(), use_reentrant=False)
    loss(checkpoint(nested, checkpoint(net, x, use_reentrant=True), use_reentrant=True)).backward()


def random_programs(net, x, rank, step):
    choices = random.Random(10 * step + rank)

    def run(blocks, x):
        for block in choices.choices(blocks, k=choices.randint(1, 5)):
            mode = choices.choice([None, None, True, False])
            x = block(x) if mode is None else checkpoint(block, x, use_reentrant=mode)
        return x

    for _ in range(3):
        loss(net(x.requires_grad_(), run)).backward()


@dataclasses.dataclass(slots=True)
class Result:
    value: torch.Tensor


Pair = namedtuple("Pair", "value other")
CONTAINERS = [
    (lambda y: {"a": [(y, None)], "b": "text"}, lambda out: out["a"][0][0]),
    (Result, lambda out: out.value),
    (lambda y: Pair(y, 3), lambda out: out.value),
    (lambda y: SimpleNamespace(d=torch.distributions.Normal(y, 1.0)), lambda out: out.d.loc),
]


def outputs_in_containers_edited_in_place(net, x, rank, step):
    pack, unpack = CONTAINERS[step]
    # Rank 0 uses no parameter, so only the outputs can tell it to take part.
    out = net(x.requires_grad_(), lambda blocks, x: pack((blocks[0](x) if rank else 2 * x)[1:]))
    y = unpack(out)
    y /= 3
    loss(y).backward()


SCENARIOS = [
    ordinary,
    retained_graph,
    two_forwards_one_backward,
    two_forwards_two_backwards,
    separate_heads,
    unused_by_rank_and_step,
    one_rank_uses_nothing,
    gradient_penalty,
    penalty_without_a_forward,
    backward_with_inputs,
    frozen_for_a_step,
    checkpointed,
    reentrant_reuse,
    reentrant_reuse_that_starts_late_on_one_rank,
    wrapper_inside_checkpoints,
    random_programs,
    outputs_in_containers_edited_in_place,
]


def follow_the_oracle(rank, scenario, options, wrapper=ddpnorm.DistributedDataParallel):
    model, twin = build(Blocks)
    net = wrapper(model, **options)
    for step in range(STEPS):
        net.zero_grad()
        scenario(net, shard(rank, step), rank, step)
        run_every_rank(scenario, twin, step)
        assert_same_gradients(model, twin)
        descend(model, twin)


def with_every_option(rank, scenario):
    for options in OPTIONS[len(ranks())]:
        follow_the_oracle(rank, scenario, options)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_gradients_match_one_process(scenario, world_size):
    run_ranks(world_size, with_every_option, scenario)


def torchs_fails(rank):
    torchs = nn.parallel.DistributedDataParallel
    follow_the_oracle(rank, ordinary, {}, torchs)
    with pytest.raises(AssertionError, match="not close"):
        follow_the_oracle(rank, retained_graph, {}, torchs)


def test_the_oracle_catches_torchs_ddp_averaging_only_the_first_backward():
    run_ranks(2, torchs_fails)


def gan_step(nets, x, rank, step):
    generator, critic = nets
    (loss(critic(x)) - loss(critic(generator(x).detach()))).backward()
    critic.requires_grad_(step % 2 == 0)
    loss(critic(generator(x))).backward()
    critic.requires_grad_(True)


def wrappers_in_an_order_that_differs_by_rank(nets, x, rank, step):
    first, second = nets if (rank + step) % 2 else reversed(nets)
    loss(second(first(x))).backward()
    (loss(first(x)) + 2 * loss(second(x))).backward()


def two_wrappers(rank):
    for scenario in (gan_step, wrappers_in_an_order_that_differs_by_rank):
        models, twins = build(lambda: nn.ModuleList([Blocks(), Blocks()]))
        nets = [ddpnorm.DistributedDataParallel(model, **SMALL_BUCKETS) for model in models]
        for step in range(STEPS):
            models.zero_grad()
            scenario(nets, shard(rank, step), rank, step)
            run_every_rank(scenario, twins, step)
            assert_same_gradients(models, twins)
            descend(models, twins)


@pytest.mark.parametrize("world_size", [2, 3])
def test_one_backward_through_two_wrappers(world_size):
    run_ranks(world_size, two_wrappers)


def sparse_embedding(rank):
    def scenario(net, x, rank, step):
        def run(blocks, x):
            return blocks[0](x) + (blocks[4](torch.tensor([rank, 3])).sum() if rank < step else 0)

        y = net(x, run)
        loss(y).backward(retain_graph=True)
        y.square().mean().backward()

    def factory():
        model = Blocks()
        model.blocks.append(nn.Embedding(5, WIDTH, sparse=True))
        return model

    model, twin = build(factory)
    net = ddpnorm.DistributedDataParallel(model, **SMALL_BUCKETS)
    for step in range(STEPS):
        net.zero_grad()
        scenario(net, shard(rank, step), rank, step)
        run_every_rank(scenario, twin, step)
        assert_same_gradients(model, twin)


def test_sparse_gradients_that_some_ranks_lack():
    run_ranks(3, sparse_embedding)


class Branches(nn.Module):
    """Each rank takes its own branch before and after every batch norm."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.ModuleList(mlp() for _ in range(3)) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) for _ in range(2))

    def forward(self, x, branch):
        for stage, norm in zip(self.stages, self.norms, strict=False):
            x = norm(stage[branch](x))
        return self.stages[-1][branch](x)

    def joined(self, shards, branches):
        sizes = [len(x) for x in shards]
        for stage, norm in zip(self.stages, [*self.norms, nn.Identity()], strict=True):
            shards = [stage[branch](x) for x, branch in zip(shards, branches, strict=True)]
            shards = norm(torch.cat(shards)).split(sizes)
        return shards


def synchronized_layers(rank):
    for options in (SMALL_BUCKETS, BUCKET_VIEWS):
        model, twin = build(Branches)
        net = ddpnorm.DistributedDataParallel(ddpnorm.convert(model, sync=True), **options)
        for step in range(STEPS):
            # The first step orders the buckets, and the later ones fill them at different times.
            branches = [r * step % 3 for r in ranks()]
            shards = [shard(r, step).requires_grad_() for r in ranks()]
            model.zero_grad()
            y = net(shards[rank], branches[rank])
            (slope,) = torch.autograd.grad(loss(y), shards[rank], create_graph=True)
            loss(y).backward(retain_graph=True)
            slope.square().sum().backward()

            twin.zero_grad()
            total = sum(loss(y) for y in twin.joined(shards, branches))
            slopes = torch.autograd.grad(total, shards, create_graph=True)
            ((total + sum(s.square().sum() for s in slopes)) / len(shards)).backward()
            assert_same_gradients(model, twin)
            for actual, expected in zip(model.buffers(), twin.buffers(), strict=True):
                assert_close(actual, expected)


@pytest.mark.parametrize("world_size", [2, 3])
def test_unused_parameters_that_differ_by_rank_around_synchronized_layers(world_size):
    run_ranks(world_size, synchronized_layers)


def synchronized_layer_upstream(rank):
    def only(index):
        return lambda blocks, x: blocks[index % 4](x)

    model, twin = build(Blocks)
    net = ddpnorm.DistributedDataParallel(model, **SMALL_BUCKETS)
    norm = ddpnorm.SyncBatchNorm(WIDTH, affine=False).double()
    for step in range(STEPS):
        shards = [shard(r, step).requires_grad_() for r in ranks()]
        model.zero_grad()
        loss(net(norm(shards[rank]), only(rank * step))).backward()

        twin.zero_grad()
        joined = nn.functional.batch_norm(torch.cat(shards), None, None, training=True)
        for r, piece in enumerate(joined.split([len(x) for x in shards])):
            (loss(twin(piece, only(r * step))) / len(shards)).backward(retain_graph=True)
        assert_same_gradients(model, twin)


def test_a_synchronized_layer_that_feeds_the_wrapper():
    run_ranks(2, synchronized_layer_upstream)
