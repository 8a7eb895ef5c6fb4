"""Synchronized layers on real ranks, against one process on the joined batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ddpnorm

from .. import backends
from ..ranks import run_ranks
from ..support import (
    activate,
    assert_identical,
    assert_same,
    channels_last,
    randomize,
    snapshot,
    textbook_batch_norm,
)

BACKENDS = pytest.mark.parametrize(
    "backend", ["reference", backends.CPU_KERNELS[-1], backends.SIMULATOR]
)


def joined_batch(samples, *shape):
    generator = torch.Generator().manual_seed(5)
    values = torch.randn(samples, *shape, dtype=torch.float64, generator=generator)
    return values + torch.arange(samples).view(-1, *[1] * len(shape))  # so that shards differ


def layer(cls, *args, **kwargs):
    torch.manual_seed(0)
    return randomize(cls(*args, dtype=torch.float64, **kwargs))


def _train(rank, backend, sizes, layout, momentum):
    module = layer(ddpnorm.SyncBatchNorm, 5, momentum=momentum)
    with backends.use(backend):
        for step in (1, 2):
            whole = joined_batch(sum(sizes), 5, 3, 4) * step
            input = layout(whole.split(sizes)[rank]).requires_grad_()
            output = module(input)
            output.sin().sum().backward()
    return output, input.grad, module.weight.grad, module.bias.grad, module.state_dict()


@BACKENDS
@pytest.mark.parametrize(
    ("sizes", "layout", "momentum"),
    [([3, 3], torch.clone, 0.1), ([1, 6], channels_last, None), ([4, 0, 1], torch.clone, None)],
    ids=["equal", "unequal", "one_empty"],
)
def test_equals_batch_norm_over_the_joined_batch(backend, sizes, layout, momentum):
    results = run_ranks(len(sizes), _train, backend, sizes, layout, momentum)
    outputs, grads, weight_grads, bias_grads, states = zip(*results, strict=True)
    torchs = layer(nn.BatchNorm2d, 5, momentum=momentum)
    for step in (1, 2):
        input = (joined_batch(sum(sizes), 5, 3, 4) * step).requires_grad_()
        output = torchs(input)
        output.sin().sum().backward()
    assert_same((torch.cat(outputs), torch.cat(grads)), (output, input.grad))
    assert_same((sum(weight_grads), sum(bias_grads)), (torchs.weight.grad, torchs.bias.grad))
    assert_same(states[0], torchs.state_dict())
    for state in states[1:]:
        assert_identical(state, states[0])


def _derivatives(function, input, weight):
    """The third derivative, through a penalty on a penalty."""
    value = function(input)
    for _ in range(2):
        (value,) = torch.autograd.grad(value.sin().sum(), input, create_graph=True)
    return torch.autograd.grad(value.sin().sum(), (input, weight))


def _penalize(rank, backend, sizes):
    module = layer(ddpnorm.BatchNorm1d, 3, sync=True)
    input = joined_batch(sum(sizes), 3, 2).split(sizes)[rank].requires_grad_()
    with backends.use(backend):
        return _derivatives(module, input, module.weight)


@BACKENDS
def test_higher_derivatives_cross_ranks(backend):
    input_grads, weight_grads = zip(*run_ranks(3, _penalize, backend, [2, 0, 3]), strict=True)
    torchs, input = layer(nn.BatchNorm1d, 3), joined_batch(5, 3, 2).requires_grad_()
    expected = _derivatives(
        lambda x: textbook_batch_norm(x, torchs.weight, torchs.bias), input, torchs.weight
    )
    assert_same((torch.cat(input_grads), sum(weight_grads)), expected)


def _variants(sync, rows):
    """A loss from each variant, for some rows of the joined batch."""
    input = joined_batch(6, 3, 2, 2)[rows].requires_grad_()
    mask, cond = (joined_batch(6, 2, 2).sin() > -0.5)[rows], joined_batch(6, 4)[rows].cos()
    plain = layer(ddpnorm.BatchNorm2d, 3, sync=sync)
    fused = layer(ddpnorm.BatchNormAct2d, 3, activation="silu", sync=sync)
    conditional = layer(ddpnorm.ConditionalBatchNorm2d, 3, 4, sync=sync)
    output = conditional(fused(plain(input, mask), input), cond)
    (slope,) = torch.autograd.grad(output.sin().sum(), input, create_graph=True)
    (output.sin().sum() + activate(slope, "silu").sum()).backward()
    modules = nn.ModuleList([plain, fused, conditional])
    return output, input.grad, [p.grad for p in modules.parameters()], modules.state_dict()


def _variants_on_rank(rank, backend):
    with backends.use(backend):
        return _variants(True, [slice(0, 1), slice(1, 6)][rank])


@BACKENDS
def test_variants_synchronize(backend):
    first, second = run_ranks(2, _variants_on_rank, backend)
    output, grad, parameter_grads, state = _variants(False, slice(None))
    assert_same(
        (torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])), (output, grad)
    )
    assert_same([a + b for a, b in zip(first[2], second[2], strict=True)], parameter_grads)
    assert_same(first[3], state)


def _subgroups(rank):
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    module = layer(ddpnorm.SyncBatchNorm, 3, process_group=groups[rank % 2])
    module = copy.deepcopy(module)  # as for an EMA model
    input = joined_batch(6, 3).split(2)[rank]
    with pytest.raises(ValueError, match="includes this rank"):
        layer(ddpnorm.SyncBatchNorm, 3, process_group=groups[1 - rank % 2])(input)
    return module(input)


def test_subgroups():
    outputs, shards = run_ranks(3, _subgroups), joined_batch(6, 3).split(2)
    torchs = layer(nn.BatchNorm1d, 3)
    assert_same(torch.cat(outputs[::2]), torchs(torch.cat(shards[::2])))
    assert_same(outputs[1], torchs(shards[1]))


def _too_few_values(rank, backend):
    module = layer(ddpnorm.SyncBatchNorm, 3, momentum=None)
    before = snapshot(module)
    with backends.use(backend):
        for total in (0, 1):
            input = torch.ones(total * rank, 3, dtype=torch.float64, requires_grad=True)
            output = module(input)
            output.sum().backward()
            assert_same(output, module.bias.expand_as(output))
            assert_same(input.grad, torch.zeros_like(input))
    return module.state_dict(), before


@BACKENDS
def test_a_count_under_two_leaves_the_statistics(backend):
    for after, before in run_ranks(2, _too_few_values, backend):
        assert_identical(after, before)


def _half_model(rank, backend):
    module = ddpnorm.SyncBatchNorm(1, momentum=1.0).half()
    with backends.use(backend):
        module(torch.full((70_001 * (1 + 2 * rank), 1), 4.0 * rank).half())
    return module.running_mean.item(), module.running_var.item()


@BACKENDS
def test_counts_are_exact_in_a_half_model(backend):
    assert run_ranks(2, _half_model, backend) == [(3.0, 3.0)] * 2


def _count_operators(rank, backend):
    module, counts = layer(ddpnorm.SyncBatchNorm, 3, momentum=None), []
    input = joined_batch(4, 3).requires_grad_()

    def count(work):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = work()
        names = [event.name for event in profile.events()]
        counts.append((sum(n.startswith("c10d::") for n in names), names.count("aten::item")))
        return result

    with backends.use(backend):
        output = count(lambda: module(input))
        count(output.sum().backward)
        count(lambda: module.eval()(input).sum().backward())
    return counts


@pytest.mark.parametrize("backend", ["reference", backends.CPU_KERNELS[-1]])
@pytest.mark.parametrize("ranks", [2, 4])
def test_one_collective_each_way_none_in_eval_and_no_value_read_by_the_host(backend, ranks):
    assert run_ranks(ranks, _count_operators, backend) == [[(1, 0), (1, 0), (0, 0)]] * ranks


class _Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def _traced_on_one_rank(rank):
    module = layer(ddpnorm.SyncBatchNorm, 3)
    input = joined_batch(4, 3).split(2)[rank].requires_grad_()
    with _Watching() if rank else ddpnorm.use_backend("native"):
        module(input).sin().sum().backward()
    return input.grad


def test_ranks_may_take_different_paths():
    input = joined_batch(4, 3).requires_grad_()
    layer(nn.BatchNorm1d, 3)(input).sin().sum().backward()
    assert_same(torch.cat(run_ranks(2, _traced_on_one_rank)), input.grad)


def test_without_a_process_group_it_is_batch_norm(device):
    input = joined_batch(4, 3, 2, 2, 2, 2)
    module, torchs = layer(ddpnorm.SyncBatchNorm, 3).to(device), layer(nn.BatchNorm1d, 3)
    assert_same(module(input.to(device)), torchs(input.flatten(2)).view_as(input))
