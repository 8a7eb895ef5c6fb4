"""Uneven inputs."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddpnorm
from ddpnorm import DistributedDataParallel

from ..ranks import run_ranks
from .oracle import WIDTH, assert_close, build, collectives_so_far, descend, mlp, ranks, shard
from .test_gradients import loss

Torchs = nn.parallel.DistributedDataParallel


def normalized():
    return nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH), nn.Tanh(), mlp())


def like_torchs(rank, divides):
    results = []
    for wrapper in (DistributedDataParallel, Torchs):
        net = wrapper(build(mlp)[0])
        for batches in ((1, 4, 3), (2, 0, 1)):
            with net.join(divide_by_initial_world_size=divides):
                for step in range(batches[rank]):
                    net.zero_grad()
                    loss(net(shard(rank, step))).backward()
                    descend(net)
        results.append(net.state_dict())
    assert_close(*results)


@pytest.mark.parametrize("divides", [True, False])
def test_it_trains_as_torchs_wrapper_does(divides):
    run_ranks(3, like_torchs, divides)


def with_zero(rank, accumulation):
    batches = [3, 7]
    model, twin = build(normalized)
    net = DistributedDataParallel(ddpnorm.convert(model, sync=True))
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.05)
    with Join([net, optimizer]):
        for step in range(batches[rank]):
            net.require_backward_grad_sync = steps = (step + 1) % accumulation == 0
            loss(net(shard(rank, step))).backward()
            if steps:
                optimizer.step()
                optimizer.zero_grad()

    for step in range(max(batches) // accumulation * accumulation):
        shards = [shard(r, step) for r in ranks() if step < batches[r]]
        outputs = twin(torch.cat(shards)).split([len(x) for x in shards])
        (sum(map(loss, outputs)) / 2).backward()
        if (step + 1) % accumulation == 0:
            descend(twin)
            twin.zero_grad()
    if accumulation == 1:  # Or else torch's optimizer steps once more, for the unfinished tail.
        assert_close(dict(model.state_dict()), dict(twin.state_dict()))
    assert_close(model[1].num_batches_tracked, torch.tensor(7))
    for parameter in model.parameters():
        parameter.grad = None
    ddpnorm.check_replicas(net)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_with_a_sharded_optimizer_and_synchronized_layers(accumulation):
    run_ranks(2, with_zero, accumulation)


def nothing_extra_outside(rank):
    net = DistributedDataParallel(ddpnorm.convert(build(normalized)[0], sync=True))

    def collectives_in_a_step():
        before = collectives_so_far()
        loss(net(shard(rank))).backward()
        return collectives_so_far() - before

    usual = [collectives_in_a_step() for _ in range(2)][-1]
    context = Join([net])
    for _ in range(2):
        with context:
            for _ in range(1 + rank):
                assert collectives_in_a_step() > usual
        assert collectives_in_a_step() == usual
    with net.join(enable=False):
        assert collectives_in_a_step() == usual

    with pytest.raises(RuntimeError, match="exhausted"), net.join(throw_on_early_termination=True):
        for _ in range(1 + rank):
            collectives_in_a_step()
    assert collectives_in_a_step() == usual

    with pytest.raises(RuntimeError, match=r"only ranks \[1\] still have data"), net.join():
        for _ in range(1 + rank):
            collectives_in_a_step()
            ddpnorm.sync_buffers(net)
    assert collectives_in_a_step() == usual


def test_however_it_ends_there_are_no_extra_collectives_afterwards():
    run_ranks(2, nothing_extra_outside)


def buffers_follow_the_active_ranks(rank):
    for sync in (False, True):
        model, twin = build(normalized)
        model.register_buffer("steps", torch.tensor(0))
        options = {"broadcast_buffers": False} if sync else {}
        net = DistributedDataParallel(ddpnorm.convert(model, sync=sync), **options)
        with net.join():
            for step in range(3 * rank):
                model.steps += not sync
                loss(net(shard(rank, step))).backward()
        for step in range(3):
            twin(shard(1, step))
        assert model.steps == (0 if sync else 3)
        assert_close(model[1].state_dict(), twin[1].state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_buffers_come_from_the_ranks_that_still_have_data():
    run_ranks(2, buffers_follow_the_active_ranks)


def two_wrappers_in_subgroups_compiled(rank):
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    results = []
    for compile in (lambda model: torch.compile(model, backend="aot_eager"), lambda model: model):
        models, _ = build(lambda: nn.ModuleList([normalized(), normalized()]))
        ddpnorm.convert(models, sync=True, process_group=groups[rank // 2])
        generator, critic = (DistributedDataParallel(compile(model)) for model in models)
        with Join([generator, critic]):
            for step in range((3, 1, 2)[rank]):
                models.zero_grad()
                loss(critic(generator(shard(rank, step)).detach())).backward()
                loss(critic(generator(shard(rank, step)))).backward()
                descend(models)
        models.zero_grad()
        ddpnorm.check_replicas(models)
        results.append(models.state_dict())
    assert_close(*results)


@pytest.mark.compiler
def test_two_wrappers_with_subgroups_and_compiled_modules():
    run_ranks(3, two_wrappers_in_subgroups_compiled)


class Codebook(nn.Linear):
    def forward(self, x):
        dist.all_reduce(x.sum(0))
        return super().forward(x)


def stopping_early(rank):
    net = DistributedDataParallel(Codebook(WIDTH, 1).double())
    for accumulation, batches in [(1, (0, 2)), (1, (3, 1)), (2, (1, 4)), (2, (4, 2)), (2, (3, 3))]:
        is_even, done = batches[0] == batches[1], 0
        raises = pytest.raises(RuntimeError, match="exhausted")
        with nullcontext() if is_even else raises, net.join(throw_on_early_termination=True):
            for step in range(1, 1 + batches[rank]):
                with net.no_sync() if step % accumulation else nullcontext():
                    loss(net(shard(rank, step))).backward()
                done += 1
        assert done == min(batches)


def test_throwing_comes_before_a_forward_that_makes_collectives_of_its_own():
    run_ranks(2, stopping_early)
