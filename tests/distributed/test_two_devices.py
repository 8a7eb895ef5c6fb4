"""Backwards on the engine's own threads: the caller's for the CPU, and one for a second device."""

import contextlib
import functools
import threading
import time
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm._compat.autograd import enclosing_node, running_node
from ddpnorm.distributed import backward_order
from ddpnorm.distributed.reducer import tasks

from ..ranks import run_ranks
from ..second_device import SECOND, needs_second_device, with_second_device
from .oracle import WIDTH, shard
from .test_backward_order import several
from .test_gradients import SMALL_BUCKETS, follow_the_oracle, loss

pytestmark = needs_second_device


def run(function, *args):
    return run_ranks(2, with_second_device, function, *args)


def penalties_on_the_device(rank):
    several(rank, [1], device=SECOND, around=contextlib.nullcontext)


def without_renumbering(rank):
    unordered = mock.patch.object(backward_order, "restore_after_this_backward", lambda: None)
    with unordered, pytest.raises(RuntimeError, match="in the same order"):
        penalties_on_the_device(rank)


@pytest.mark.slow
def test_random_penalties_on_one_device_match_one_process():
    run(penalties_on_the_device)


@pytest.mark.slow
def test_those_fall_out_of_step_without_the_renumbering():
    run(without_renumbering)


def overtaken(rank):
    """Rank 0's device is slow, so the newer call's backward becomes ready after the older one's."""
    layer, x = ddpnorm.SyncBatchNorm(WIDTH).double(), shard(rank).requires_grad_()
    older, newer, has_started = layer(x), layer(2 * x), threading.Event()
    older.register_hook(lambda _: has_started.set())
    if rank == 0:
        newer = newer.to(SECOND)
        newer.register_hook(lambda grad: grad if has_started.wait() else None)
    with pytest.raises(RuntimeError, match=r"different call.* spans devices"):
        (loss(older) + loss(newer).cpu()).backward()
    assert x.grad is None


def test_ranks_raise_if_two_threads_put_their_collectives_in_different_orders():
    run(overtaken)


def as_the_error_says(rank):
    def on_one_thread(function):
        def call(*args, **kwargs):
            with torch.autograd.set_multithreading_enabled(False):
                return function(*args, **kwargs)

        return call

    calls = {name: on_one_thread(getattr(torch.autograd, name)) for name in ("backward", "grad")}
    around = functools.partial(mock.patch.multiple, torch.autograd, **calls)
    several(rank, range(3), around=around, detour=lambda x: x.to(SECOND).mul(1).cpu())


@pytest.mark.slow
def test_random_penalties_across_devices_match_one_process_on_one_thread():
    run(as_the_error_says)


def checkpoints_across_devices(rank):
    """The inner backward starts on the thread of `last`, and ends on that of `first`."""

    def scenario(first, last, net, x, rank, step):
        def run(blocks, x):
            def across(x):
                if torch.is_grad_enabled():  # so that the other thread runs out of nodes first
                    x.register_hook(lambda _: time.sleep(0.05))
                return blocks[1](x.sin().cpu()).to(last)

            return blocks[2](checkpoint(across, blocks[0](x).to(first), use_reentrant=True).cpu())

        loss(net(x, run)).backward()

    def noting_the_thread():
        node = enclosing_node()
        found_on_another_thread.append(node is not running_node())
        return node

    found_on_another_thread = []
    with mock.patch.object(tasks, "enclosing_node", noting_the_thread):
        for devices in [(SECOND, "cpu"), ("cpu", SECOND), (SECOND, SECOND)]:
            follow_the_oracle(rank, functools.partial(scenario, *devices), SMALL_BUCKETS)
    return sum(found_on_another_thread)


def test_a_reentrant_checkpoint_may_span_devices_under_the_wrapper():
    assert sum(run(checkpoints_across_devices)) > 0
