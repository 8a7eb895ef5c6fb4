"""Synchronized layers on ranks that differ."""

import copy
import functools
import re
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ddpnorm
from ddpnorm.distributed import comm, sync_batch_norm

from .. import backends, simulator
from ..device_thread import device_thread
from ..ranks import run_ranks
from ..support import assert_identical, snapshot
from .oracle import WIDTH, assert_close, collectives_so_far, mlp, shard

BACKENDS = pytest.mark.parametrize("backend", backends.ONE_OF_EACH[:3])


def heads(make=nn.BatchNorm1d):
    return nn.ModuleDict({name: make(WIDTH) for name in ("left", "right")}).double()


def different_layers(rank, backend):
    name = ("left", "right")[rank == 1]
    wrapper = ddpnorm.DistributedDataParallel(heads(ddpnorm.SyncBatchNorm))
    for model in (ddpnorm.convert(heads(), sync=True), wrapper.module):
        before = snapshot(model)
        with backends.use(backend), pytest.raises(RuntimeError, match=f"layer '{name}', and anoth"):
            model[name](shard(rank))
        assert_identical(model.state_dict(), before)
        model["right"](shard(rank))


@BACKENDS
@pytest.mark.parametrize("world_size", [2, 3])
def test_different_layers_raise_on_every_rank_and_publish_nothing(world_size, backend):
    run_ranks(world_size, different_layers, backend)


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(ddpnorm.SyncBatchNorm(WIDTH)) for _ in range(2))

    def forward(self, x, index):
        return self.blocks[index](x)


def after_only_an_import_change(rank):
    for wrap in (lambda model: model, nn.parallel.DistributedDataParallel):
        model = wrap(Either().double())
        before = snapshot(model)
        with pytest.raises(RuntimeError, match=rf"blocks\.{rank}\.0', and another rank was in"):
            model(shard(rank), rank)
        assert_identical(model.state_dict(), before)


def test_layers_that_nothing_has_converted_raise_in_their_first_call():
    run_ranks(2, after_only_an_import_change)


def a_dropped_layer(model, x, rank):
    (model.right(model.left(x)) if rank else model.left(x)).sin().sum().backward()


def backwards_of_different_layers(model, x, rank):
    [model.left(x), model.right(x)][rank].sin().sum().backward()


def backwards_of_different_calls(model, x, rank):
    [model.left(x), model.left(2 * x)][rank].sin().sum().backward()


def backwards_of_different_penalties(model, x, rank):
    y = model.left(x)
    slopes = [torch.autograd.grad(f(y).sum(), x, create_graph=True) for f in (torch.sin, torch.cos)]
    slopes[rank][0].square().sum().backward()


def one_input_requires_grad(model, x, rank):
    model.left(x.detach().requires_grad_(rank == 0))


OUT_OF_STEP = {
    a_dropped_layer: "different points of a step.* empty batch",
    backwards_of_different_layers: "different layer",
    backwards_of_different_calls: "different call",
    backwards_of_different_penalties: "different points of a step",
    one_input_requires_grad: "requires grad on only some ranks",
}


def out_of_step(rank, backend):
    model = ddpnorm.convert(heads(), sync=True)
    for scenario, message in OUT_OF_STEP.items():
        x = shard(rank).requires_grad_()
        with backends.use(backend), pytest.raises(RuntimeError, match=message):
            scenario(model, x, rank)
        assert x.grad is None
    assert model.right.num_batches_tracked == 1  # not by the forward that met a backward
    with backends.use(backend), pytest.raises(RuntimeError, match="different call"):
        backwards_of_different_layers(heads(ddpnorm.SyncBatchNorm), x, rank)  # each in no model


@BACKENDS
def test_no_record_is_pooled_with_the_wrong_one(backend):
    run_ranks(2, out_of_step, backend)


def skipped_as_the_error_says(rank):
    model, twin = ddpnorm.convert(heads(), sync=True), heads()
    x, joined = shard(rank).requires_grad_(), torch.cat([shard(0), shard(1)]).requires_grad_()
    hidden = model.left(x)
    (hidden + model.right(hidden[:0]).sum() if rank else model.right(hidden)).sin().sum().backward()
    first, second = twin.left(joined).split([5, 6])
    (twin.right(first).sin().sum() + second.sin().sum()).backward()
    assert_close(x.grad, joined.grad.split([5, 6])[rank])
    assert_close(model.state_dict(), twin.state_dict())


def test_a_layer_is_skipped_exactly_on_an_empty_batch():
    run_ranks(2, skipped_as_the_error_says)


def as_on_a_gpu(rank, backend):
    model = ddpnorm.convert(heads(), sync=True)
    before = snapshot(model)

    def raises_in_a_later_call(calls, message):
        with torch.no_grad():
            for _ in range(calls):
                assert model.left(shard(rank)).isfinite().all()
            with pytest.raises(RuntimeError, match=f"In an earlier call, .*{message}"):
                model.left(shard(rank))

    with (
        backends.use(backend),
        device_thread(),
        mock.patch.object(comm, "is_free_to_read", lambda device: False),
        mock.patch.object(comm, "_BATCH", 3),
    ):
        assert model[("left", "right")[rank]](shard(rank)).isnan().all()
        assert_identical(model.state_dict(), before)
        raises_in_a_later_call(4, f"layer '{('left', 'right')[rank]}'")

        x = shard(rank).requires_grad_()
        backwards_of_different_calls(model, x, rank)
        assert x.grad.isnan().all()
        raises_in_a_later_call(2, "different call")

        # One rank's main thread meets the other's device thread.
        y = model.left(x)
        model.left(x) if rank else y.sum().backward()
        raises_in_a_later_call(3, "different points of a step")


@BACKENDS
def test_where_reading_would_stall_the_host_the_error_comes_later(backend):
    run_ranks(2, as_on_a_gpu, backend)


def launches_of_a_step(rank):
    layer = ddpnorm.convert(nn.Sequential(nn.BatchNorm1d(2)), sync=True)[0]
    assert layer._identity[0]
    x, grad = torch.randn(2, 5, 2, 16400)
    counts, operators = [], set()

    def count(work):
        with simulator.device().record() as launches, torch.profiler.profile() as profile:
            result = work()
        counts.append(len(launches))
        operators.update(event.name for event in profile.events() if "aten::" in event.name)
        return result

    with (
        backends.use("cuda_sim"),
        mock.patch.object(comm, "is_free_to_read", lambda device: False),
        # In place of the collective, whose own operators depend on the group's backend.
        mock.patch.object(sync_batch_norm, "gather", lambda record, _: record.view(1, -1)),
    ):
        layer(x.requires_grad_()).backward(grad)  # the first call makes its plans
        output = count(lambda: layer(x))
        count(lambda: torch.autograd.grad(output, [x, *layer.parameters()], grad))
    return counts, operators


@pytest.mark.cuda_sim
def test_a_layer_with_an_identity_takes_four_launches_each_way():
    for counts, operators in run_ranks(2, launches_of_a_step):
        assert counts == [4, 4]
        no_launch = r"aten::(.*empty.*|view|slice|as_strided|detach|alias)"
        assert operators and not [name for name in operators if not re.fullmatch(no_launch, name)]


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
