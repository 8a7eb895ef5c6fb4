"""Inputs of tensor subclasses, which must keep ranks in step as plain ones do."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import EVERY_LAYER, gradients, import_monai
from .oracle import WIDTH, assert_close, collectives_so_far, seeded, shard
from .test_backward_order import several


class Marked(torch.Tensor):
    pass


def marked(x):
    return x.as_subclass(Marked)


def wrapped(x):
    return TwoTensor(x, x.clone())


def with_metadata(x):
    """As MONAI's data loader makes it. Indexing such a batch takes its metadata apart."""
    data = import_monai().data
    return data.list_data_collate([data.MetaTensor(sample) for sample in x])


WITH_METADATA = pytest.param(with_metadata, marks=pytest.mark.outside_models)
KINDS = pytest.mark.parametrize("kind", [marked, wrapped, WITH_METADATA])


def assert_gradient_of_one_process(rank, x):
    joined = torch.cat([shard(0), shard(1)]).requires_grad_()
    nn.BatchNorm1d(WIDTH).double()(joined).sin().sum().backward()
    assert_close(getattr(x.grad, "a", x.grad), joined.grad.split([5, 6])[rank])


def every_layer_matches_a_plain_input(rank, kind, plain_step, step):
    """A step takes `(call, layer, x)` and returns a tensor to differentiate."""
    for (make, call), sync in itertools.product(EVERY_LAYER.values(), [False, True]):
        results = []
        for as_input, run in [(torch.clone, plain_step), (kind, step)]:
            torch.manual_seed(0)
            layer = ddpnorm.convert(make().double(), sync=sync)
            x = as_input(seeded(rank, 4, 3, 5, 5)).requires_grad_()
            output = run(call, layer, x)
            output.sin().sum().backward()
            tensors = output, x.grad, *gradients(layer).values(), *layer.buffers()
            results.append([tensor.as_subclass(torch.Tensor) for tensor in tensors])
        assert_close(*results)


def recomputed(rank, kind):
    layer, counts = ddpnorm.SyncBatchNorm(WIDTH, track_running_stats=False).double(), []
    for call in (lambda function, x: function(x), partial(checkpoint, use_reentrant=False)):
        x, before = kind(shard(rank)).requires_grad_(), collectives_so_far()
        call(lambda x: layer(x).sin(), x).sum().backward()
        counts.append(collectives_so_far() - before)
        assert_gradient_of_one_process(rank, x)
    assert counts[0] == counts[1]


@KINDS
def test_a_recomputation_makes_no_collective(kind):
    run_ranks(2, recomputed, kind)


def recomputed_without_overrides(rank):
    def step(call, layer, x):
        return call(layer, x.cos()).sin()

    checkpointed = partial(checkpoint, step, use_reentrant=False)
    every_layer_matches_a_plain_input(rank, marked, step, checkpointed)


def test_a_recomputation_may_get_a_plain_tensor_where_its_first_run_had_a_subclass():
    run_ranks(2, recomputed_without_overrides)


def compiled(rank, kind, compiler):
    layer, x = ddpnorm.SyncBatchNorm(WIDTH).double(), kind(shard(rank)).requires_grad_()
    torch.compile(layer, backend=compiler, fullgraph=kind is wrapped)(x).sin().sum().backward()
    assert_gradient_of_one_process(rank, x)


@pytest.mark.compiler
@pytest.mark.parametrize(("kind", "compiler"), [(marked, "eager"), (wrapped, "aot_eager")])
def test_a_compiled_layer_matches_one_process(kind, compiler):
    run_ranks(2, compiled, kind, compiler)


def different_calls(rank, kind):
    layer = ddpnorm.SyncBatchNorm(WIDTH, track_running_stats=False).double()
    x = kind(shard(rank)).requires_grad_()
    losses = layer(x).sin().sum(), layer(x).cos().sum()
    with pytest.raises(RuntimeError, match="in the same order"):
        losses[rank].backward()


@KINDS
def test_backwards_of_different_calls_on_the_same_data_raise(kind):
    run_ranks(2, different_calls, kind)


def penalties(rank, kind):
    several(rank, [1], kind=kind)


@pytest.mark.parametrize("kind", [pytest.param(marked, marks=pytest.mark.slow), WITH_METADATA])
def test_random_penalties_match_one_process(kind):
    run_ranks(2, penalties, kind)


def every_layer(rank):
    def keeping_metadata(call, layer, x):
        output = call(layer, x)
        assert output.is_batch and torch.equal(output.affine, x.affine)
        return output

    every_layer_matches_a_plain_input(
        rank, with_metadata, lambda call, layer, x: call(layer, x), keeping_metadata
    )


@pytest.mark.outside_models
def test_every_layer_takes_a_batch_with_metadata():
    run_ranks(2, every_layer)
