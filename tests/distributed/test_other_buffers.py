"""Buffers that are neither a norm's nor under a rule, against torch's wrapper."""

import contextlib
import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm import DistributedDataParallel

from ..ranks import run_ranks
from .oracle import WIDTH, assert_close, build, collectives_so_far, descend, shard


class Router(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("load", torch.zeros(WIDTH, dtype=torch.long))
        self.register_buffer("shift", torch.zeros(WIDTH))

    def forward(self, x):
        y = super().forward(x + self.shift)
        if self.training:
            self.load += y.argmax(1).bincount(minlength=WIDTH)
            self.shift = 0.5 * self.shift + x.detach().mean(0)
        return y * (1 + self.load / 10)


def wrapped(wrapper=DistributedDataParallel):
    model = build(lambda: nn.Sequential(Router()))[0]
    return wrapper(model), model[0]


def random_scripts(rank):
    def script(wrapper, draw):
        (net, router), seen = wrapped(wrapper), []
        for step in range(8):
            net.zero_grad()
            for left in reversed(range(draw.randint(1, 3))):
                with net.no_sync() if left else contextlib.nullcontext():
                    net(shard(rank, step + left)).sin().mean().backward()
            seen.append(copy.deepcopy([router.weight.grad, *router.buffers()]))
            for action in draw.sample(["sum", "write", "data", "assign", "nothing"], 2):
                if action == "sum":
                    dist.all_reduce(router.load)
                elif action == "write" and rank == 0:
                    router.shift.fill_(step)
                elif action == "data":
                    router.load.data.zero_()
                elif action == "assign":
                    router.shift = router.shift + rank
            descend(net)
        return seen

    for seed in range(4):
        wrappers = (DistributedDataParallel, nn.parallel.DistributedDataParallel)
        assert_close(*(script(wrapper, random.Random(seed)) for wrapper in wrappers))


def after_a_step(rank):
    """Return a wrapper, its layer, and the layer of a lone rank 0."""
    net, router = wrapped()
    first = copy.deepcopy(router)
    net(shard(rank)).sum().backward()
    first(shard(0))
    return net, router, first.eval()


def all_ranks_validate_on_and_save_the_first_ranks(rank):
    for read in (
        lambda net, router: net.eval()(shard(9)),
        lambda net, router: net.module.eval()(shard(9)),
        lambda net, router: net.state_dict(),
        lambda net, router: router.state_dict(),
        lambda net, router: pickle.loads(pickle.dumps(net.module)).state_dict(),
    ):
        net, router, first = after_a_step(rank)
        ddpnorm.check_replicas(net)
        assert router.load.numpy().sum() == len(shard(rank))
        assert torch.equal(router.shift, shard(rank).mean(0))
        before = collectives_so_far()
        with torch.inference_mode():
            read(net, router)
        assert collectives_so_far() == before
        assert_close(list(router.buffers()), list(first.buffers()))
        net.train()(shard(rank))
        assert not (net.module._forward_pre_hooks or router._state_dict_pre_hooks)


def copies_have_the_first_ranks_and_no_hooks(rank):
    def saved_and_loaded(module):
        torch.save(module, file := io.BytesIO())
        assert b"ddpnorm" not in file.getvalue()
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    for duplicate in (saved_and_loaded, copy.deepcopy):
        for is_whole in (True, False):
            net, router, first = after_a_step(rank)
            clone = duplicate(net.module if is_whole else router)
            assert_close(list(clone.buffers()), list(first.buffers()))
            assert_close(list(router.buffers()), list(first.buffers()))


def trainers_may_sync_by_torchs_method(rank):
    net, router, first = after_a_step(rank)
    ddpnorm.register_buffer_sync(router, "load", "sum")
    before = router.load.clone()
    dist.broadcast(before, 0)
    router.load += 1 + rank
    net._sync_buffers()
    assert_close([router.load, router.shift], [before + 3, first.shift])


def what_the_script_wrote_stands(rank):
    _, router, _ = after_a_step(rank)
    dist.all_reduce(router.load)
    router.shift.mul_(1)
    state = router.state_dict()
    assert state["load"].sum() == len(shard(0)) + len(shard(1))
    assert torch.equal(state["shift"], shard(rank).mean(0))

    net, router, _ = after_a_step(rank)
    dist.all_reduce(router.shift, dist.ReduceOp.MAX)
    pickle.loads(pickle.dumps(net.module)).state_dict()
    assert torch.equal(router.state_dict()["shift"], shard(0).mean(0).maximum(shard(1).mean(0)))

    # Such a collective may leave all of a rank's values as they were.
    net, router = wrapped()
    net(shard(0) + rank).sum().backward()
    dist.all_reduce(router.shift, dist.ReduceOp.MAX)
    assert_close(router.state_dict()["shift"], shard(0).mean(0) + 1)

    # Nothing that was held back outlives a later sync.
    _, router, _ = after_a_step(rank)
    router.shift.data.copy_(shard(1).mean(0))
    ddpnorm.sync_buffers(router)
    assert torch.equal(router.state_dict()["shift"], shard(1).mean(0))


class Growing(Router):
    def forward(self, x):
        self.seen.resize_(len(self.seen) + 100).fill_(1)
        return super().forward(x)


def a_forward_may_resize_a_buffer(rank):
    model = build(Growing)[0]
    model.register_buffer("seen", torch.ones(1, dtype=torch.float64))
    net = DistributedDataParallel(model)
    for step in range(3):
        net(shard(rank, step)).sum().backward()
        net.eval()(shard(9))
        net.train()
    assert model.seen.sum() == 601


def rank_0_validates_alone(rank):
    net, router, _ = after_a_step(rank)
    if rank == 0:
        net.eval()(shard(9))
        with torch.no_grad():
            net.train()(shard(9))
    net(shard(0)).sum().backward()
    assert router.load.sum() == 2 * len(shard(0)) + len(shard(9))


def a_recomputation_sees_the_ranks_own_values(rank):
    net, router = wrapped()
    net.eval()
    router.shift += rank
    output = checkpoint(net, shard(rank), use_reentrant=False).sin().sum()
    output.backward(retain_graph=True)
    once = router.weight.grad.clone()
    output.backward()
    assert_close(router.weight.grad, 2 * once)


def the_script_may_turn_the_broadcast_off(rank):
    net = after_a_step(rank)[0]
    net.require_forward_param_sync, before = False, collectives_so_far()
    net(shard(rank))
    assert collectives_so_far() == before


def wrappers_in_different_orders_raise(rank):
    nets = [wrapped()[0] for _ in range(2)]
    with pytest.raises(RuntimeError, match="called different wrappers"):
        nets[rank](shard(rank))


def a_joined_rank_answers(rank):
    (net, router), twin = wrapped(), build(Router)[0]
    with net.join():
        for step in range(3 * rank):
            net(shard(rank, step)).sum().backward()
    for step in range(3):
        twin(shard(1, step))
    assert_close(router.state_dict(), twin.state_dict())


def every_scenario(rank):
    random_scripts(rank)
    all_ranks_validate_on_and_save_the_first_ranks(rank)
    copies_have_the_first_ranks_and_no_hooks(rank)
    trainers_may_sync_by_torchs_method(rank)
    what_the_script_wrote_stands(rank)
    a_forward_may_resize_a_buffer(rank)
    rank_0_validates_alone(rank)
    a_recomputation_sees_the_ranks_own_values(rank)
    the_script_may_turn_the_broadcast_off(rank)
    wrappers_in_different_orders_raise(rank)
    a_joined_rank_answers(rank)


def test_they_keep_torchs_timing():
    run_ranks(2, every_scenario)
