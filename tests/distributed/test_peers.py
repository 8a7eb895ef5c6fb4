"""Synchronised layers on ranks that differ."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ddpnorm
from ddpnorm.distributed import late_errors, peers

from .. import backends
from ..ranks import run_ranks
from ..support import assert_identical, snapshot
from .oracle import WIDTH, assert_close, collectives_so_far, mlp, shard


def heads(make=nn.BatchNorm1d):
    return nn.ModuleDict({name: make(WIDTH) for name in ("left", "right")}).double()


def different_layers(rank):
    name = ("left", "right")[rank == 1]
    wrapper = ddpnorm.DistributedDataParallel(heads(ddpnorm.SyncBatchNorm))
    for model in (ddpnorm.convert(heads(), sync=True), wrapper.module):
        before = snapshot(model)
        with pytest.raises(RuntimeError, match=f"synchronised layer '{name}'"):
            model[name](shard(rank))
        assert_identical(model.state_dict(), before)
        model["right"](shard(rank))


@pytest.mark.parametrize("world_size", [2, 3])
def test_different_layers_raise_on_every_rank_and_publish_nothing(world_size):
    run_ranks(world_size, different_layers)


def as_on_a_gpu(rank, backend):
    model = ddpnorm.convert(heads(), sync=True)
    before = snapshot(model)
    with (
        backends.use(backend),
        mock.patch.object(peers, "is_free_to_read", lambda device: False),
        mock.patch.object(late_errors, "_BATCH", 3),
    ):
        assert model[("left", "right")[rank]](shard(rank)).isnan().all()
        assert_identical(model.state_dict(), before)
        for _ in range(4):
            assert model["left"](shard(rank)).isfinite().all()
        with pytest.raises(RuntimeError, match="In an earlier call, this rank called"):
            model["left"](shard(rank))


@pytest.mark.parametrize("backend", backends.ONE_OF_EACH[:3])
def test_where_reading_would_stall_the_host_the_error_comes_later(backend):
    run_ranks(2, as_on_a_gpu, backend)


def no_false_alarm(rank):
    expected = nn.functional.batch_norm(torch.cat([shard(0), shard(1)]), None, None, training=True)
    shared = heads(ddpnorm.SyncBatchNorm)
    unconverted = ddpnorm.convert(copy.deepcopy(shared)) if rank else shared
    # Each rank has other layers around the same one.
    surrounded = nn.ModuleList([*list(heads().values())[:rank], nn.BatchNorm1d(WIDTH).double()])
    for layer in (unconverted["right"], ddpnorm.convert(surrounded, sync=True)[-1]):
        assert_close(layer(shard(rank)), expected.split([5, 6])[rank])


def test_ranks_that_were_converted_differently_raise_no_false_alarm():
    run_ranks(2, no_false_alarm)


def recomputations(rank):
    def run(wrap):
        torch.manual_seed(0)
        a, b, extra = *heads(ddpnorm.SyncBatchNorm).values(), mlp().double()

        def outer(x):
            inner = wrap(b, a(x).sin())
            return extra(inner) if rank else inner

        x, before = shard(rank).requires_grad_(), collectives_so_far()
        wrap(outer, x).sin().sum().backward()
        return x.grad, a.state_dict(), b.weight.grad, collectives_so_far() - before

    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.cat.default])
    expected = run(lambda f, x: f(x))
    assert expected[-1] == 4
    for reentrant in (False, True):
        assert_close(run(functools.partial(checkpoint, use_reentrant=reentrant)), expected)

    def selective(f, x):
        is_layer = isinstance(f, nn.Module)
        return checkpoint(f, x, use_reentrant=False, context_fn=contexts) if is_layer else f(x)

    assert_close(run(selective), expected)


def test_a_recomputation_makes_no_collective():
    run_ranks(2, recomputations)
