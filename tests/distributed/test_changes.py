"""Parameters that are unfrozen or cast, backwards that fail or are restricted, and threads."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from ddpnorm import DistributedDataParallel

from ..ranks import run_ranks
from .oracle import (
    WIDTH,
    assert_same_gradients,
    build,
    collectives_so_far,
    mlp,
    run_every_rank,
    shard,
)
from .test_gradients import BUCKET_VIEWS, Blocks, loss, ordinary
from .test_wrapper import check_a_step, fail


def unfreezing(rank):
    for options, trained_at_first in (({}, 0), (BUCKET_VIEWS, 1)):
        model, twin = build(Blocks)
        hooked = []

        def train(blocks, models=(model, twin)):
            for each in models:
                for index, block in enumerate(each.blocks):
                    block.requires_grad_(index in blocks)

        def hook(group, bucket, hooked=hooked):
            hooked.append(bucket.buffer().numel())
            return allreduce_hook(group, bucket)

        train(range(4 - trained_at_first, 4))
        net = DistributedDataParallel(model, **options)
        net.register_comm_hook(None, hook)
        for step, blocks in enumerate([{3}, {3}, {2, 3}, {2, 3}, {1}, {3}, {0, 1, 2, 3}, {0, 3}]):
            train(blocks)
            hooked.clear()
            check_a_step(net, twin, rank, step)
        assert sum(hooked) == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("world_size", [2, 3])
def test_unfreezing_on_all_ranks_at_one_step(world_size):
    run_ranks(world_size, unfreezing)


def unfreezing_under_power_sgd(rank):
    """At full rank its compression loses nothing, so the gradients are exact."""
    model, twin = build(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))))
    model[:2].requires_grad_(False)
    net = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, WIDTH, start_powerSGD_iter=2, min_compression_rate=0)
    net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for step in range(9):
        for each in (model, twin):
            each.requires_grad_(False)[2 - step // 3 :].requires_grad_(True)
        check_a_step(net, twin, rank, step)
    assert state.total_numel_after_compression


def test_unfreezing_under_power_sgd():
    run_ranks(2, unfreezing_under_power_sgd)


def arming_by_hand(rank):
    """As Lightning, Accelerate, mmcv and pipeline stages do."""
    model, twin = build(mlp)
    net = DistributedDataParallel(model)
    net.require_backward_grad_sync = False
    for step in range(3):
        model.zero_grad()
        before = collectives_so_far()
        ordinary(net, shard(rank, step), rank, step)
        assert collectives_so_far() == before
        model.zero_grad()
        net.reducer._rebuild_buckets()
        output = loss(net(shard(rank, step)))
        net.reducer.prepare_for_backward([output])
        output.backward()
        run_every_rank(ordinary, twin, step)
        assert_same_gradients(model, twin)


def test_other_code_may_arm_the_reducer_for_one_backward():
    run_ranks(2, arming_by_hand)


def unfreezing_that_differs(rank):
    for unfrozen in ([0], [0, 1]):
        model, _ = build(Blocks)
        model.blocks[:2].requires_grad_(False)
        net = DistributedDataParallel(model)
        if rank in unfrozen:
            model.blocks[rank].requires_grad_(True)
        with pytest.raises(
            RuntimeError, match=f"unfroze: {'blocks' if rank in unfrozen else 'none'}"
        ):
            ordinary(net, shard(rank), rank, 0)


def test_unfreezing_that_differs_raises_on_every_rank():
    run_ranks(2, unfreezing_that_differs)


def casts(rank):
    def into_the_module(net, x, rank, step):
        net(x)
        loss(getattr(net, "module", net)(x)).backward(inputs=list(net.parameters()))

    model, twin = build(mlp)
    net = DistributedDataParallel(model)
    for step, scenario in enumerate([ordinary, into_the_module, ordinary]):
        for each in (model, twin):
            each.half().double().zero_grad()
        scenario(net, shard(rank, step), rank, step)
        run_every_rank(scenario, twin, step)
        assert_same_gradients(model, twin)
    with pytest.raises(RuntimeError, match=r"0\.weight to be torch.float64, .* torch.float32"):
        net.float()(shard(rank).float())


def test_a_cast_there_and_back():
    run_ranks(2, casts)


def wrapping_again(rank):
    gc.disable()
    model, twin = build(Blocks)
    cycle = [DistributedDataParallel(model)]
    cycle.append(cycle)
    check_a_step(cycle[0], twin, rank)
    del cycle
    for each in (model, twin):
        each.blocks[0].requires_grad_(False)
    net = DistributedDataParallel(model)
    for step in range(3):
        if step == rank:
            gc.collect()
        check_a_step(net, twin, rank, step)


def test_wrapping_again_after_freezing_whenever_the_old_wrapper_is_collected():
    run_ranks(2, wrapping_again)


def restricted_backwards(rank):
    def into_one_head(net, x, rank, step):
        blocks = getattr(net, "module", net).blocks
        y = net(x, lambda blocks, x: blocks[int(step == rank + 1)](x))
        loss(y.mul_(2)).backward(inputs=list(blocks[0].parameters()))

    for options, steps in (({}, range(4)), ({"find_unused_parameters": True}, range(1, 4))):
        model, twin = build(Blocks)
        model.blocks[3][0].weight.register_hook(lambda grad: 2 * grad)  # It would choke on None.
        net = DistributedDataParallel(model, **options)
        for step in steps:
            net.zero_grad()
            into_one_head(net, shard(rank, step), rank, step)
            run_every_rank(into_one_head, twin, step)
            assert_same_gradients(model, twin)
        loss(net(shard(rank), lambda blocks, x: blocks[0](x))).backward()

    net = DistributedDataParallel(build(Blocks)[0])
    with pytest.raises(RuntimeError, match="find_unused_parameters=True"):
        for step in (1, 2):  # Rank 0 misses the very first.
            into_one_head(net, shard(rank, step), rank, step)


def test_backward_into_parameters_that_a_rank_did_not_use():
    run_ranks(2, restricted_backwards)


def after_a_failure(rank):
    model, twin = build(mlp)
    net = DistributedDataParallel(model)
    hidden = shard(rank).requires_grad_() * 1
    hidden.register_hook(fail)
    first, second = loss(checkpoint(net, hidden, use_reentrant=True)), loss(net(shard(rank)))
    with pytest.raises(ValueError, match="bad batch"):
        first.backward()
    net.zero_grad()
    second.backward()
    run_every_rank(ordinary, twin)
    assert_same_gradients(model, twin)


def test_a_backward_after_a_failed_one_is_averaged():
    run_ranks(2, after_a_failure)


def stepping_in_the_backward(rank):
    for clears in (False, True):
        net = DistributedDataParallel(build(mlp)[0])
        optimizer = torch.optim.SGD([net.module[0].bias], lr=1)

        def step(_, optimizer=optimizer, clears=clears):
            optimizer.step()
            if clears:
                optimizer.zero_grad()

        if rank:
            net.module[0].bias.register_post_accumulate_grad_hook(step)
        with pytest.raises(NotImplementedError, match="step inside the backward"):
            ordinary(net, shard(rank), rank, 0)


def test_a_step_inside_the_backward_is_refused_on_every_rank():
    run_ranks(2, stepping_in_the_backward)


def two_threads(rank, same_wrapper):
    (a, twin_a), (b, twin_b) = build(mlp, 1), build(mlp, 2)
    nets = [DistributedDataParallel(model, process_group=dist.new_group()) for model in (a, b)]
    inside, done = threading.Event(), threading.Event()

    def long_backward():
        x = shard(rank).requires_grad_()

        @x.register_hook
        def pause(_):
            inside.set()
            done.wait(60)

        ordinary(nets[1], x, rank, 0)

    before = collectives_so_far()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(long_backward)
        inside.wait(60)
        try:
            if same_wrapper:
                with pytest.raises(RuntimeError, match="two backwards are running"):
                    ordinary(nets[1], shard(rank), rank, 0)
                return
            check_a_step(nets[0], twin_a, rank)
        finally:
            done.set()
    other.result()
    run_every_rank(ordinary, twin_b)
    assert_same_gradients(b, twin_b)
    assert collectives_so_far() == before


@pytest.mark.parametrize("same_wrapper", [False, True], ids=["a_wrapper_each", "one_wrapper"])
def test_backwards_on_two_threads(same_wrapper):
    run_ranks(2, two_threads, same_wrapper)
