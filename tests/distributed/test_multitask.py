"""`pcgrad` against the paper's algorithm, and `multitask_backward` against one process."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm import multitask_backward, pcgrad

from ..ranks import run_ranks
from .oracle import (
    WIDTH,
    assert_close,
    assert_same_gradients,
    build,
    descend,
    from_every_rank,
    mlp,
    ranks,
    seeded,
    shard,
)

Torchs = nn.parallel.DistributedDataParallel


def surgery(gradients, orders=((1,), (0,))):
    """Algorithm 1 of Yu et al., for given orders."""
    total = 0
    for gradient, order in zip(gradients, orders, strict=True):
        for other in gradients[list(order)]:
            if gradient @ other < 0:
                gradient = gradient - (gradient @ other) / (other @ other) * other
        total = total + gradient
    return total


def conflicting(seed, tasks, size=7):
    gradients = seeded(seed, tasks, size)
    return gradients - 0.9 * gradients.mean(0)


def test_pcgrad_by_hand():
    assert pcgrad(torch.tensor([[1.0, 0.0], [-1.0, 1.0]])).tolist() == [0.5, 1.5]
    assert pcgrad(torch.tensor([[1.0, 0.0], [1.0, 1.0]])).tolist() == [2.0, 1.0]
    assert pcgrad(torch.tensor([[1.0, -2.0], [0.0, 0.0]])).tolist() == [1.0, -2.0]
    assert pcgrad(torch.tensor([[1.0, -2.0]])).tolist() == [1.0, -2.0]


def test_pcgrad_gives_the_papers_result_for_every_order_and_no_other():
    gradients = conflicting(0, 3)
    others = [itertools.permutations({0, 1, 2} - {task}) for task in range(3)]
    outcomes = torch.stack([surgery(gradients, orders) for orders in itertools.product(*others)])
    torch.manual_seed(0)
    results = torch.stack([pcgrad(gradients) for _ in range(200)])
    matches = (results[:, None] - outcomes).abs().amax(2) < 1e-12
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float64, (1e200, 1e200)),
        (torch.float64, (1.0, 1e-200)),
        (torch.float32, (1e30, 1e-30)),
        (torch.float16, (1e3, 1e3)),
        (torch.bfloat16, (1.0, 1.0)),
    ],
)
def test_pcgrad_at_any_scale(dtype, scales):
    scales = torch.tensor(scales, dtype=torch.float64)[:, None]
    gradients = (conflicting(1, 2) * scales).to(dtype)
    first, second = gradients.double() / scales
    assert first @ second < 0
    expected = scales[0] * (first - (first @ second) / (second @ second) * second)
    expected += scales[1] * (second - (first @ second) / (first @ first) * first)
    result = pcgrad(gradients)
    assert result.dtype == dtype
    tolerance = max(torch.finfo(dtype).eps, 1e-14) * expected.abs().max()
    assert (result.double() - expected).abs().max() <= tolerance


def test_pcgrad_on_more_than_one_chunk():
    gradients = conflicting(2, 2, size=2_200_000)
    assert_close(pcgrad(gradients), surgery(gradients))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_pcgrad_does_not_hide_an_overflow(bad):
    assert not pcgrad(torch.tensor([[bad, 1.0], [-1.0, 1.0]])).isfinite().all()


@pytest.mark.parametrize(
    ("gradients", "error"),
    [
        ([[1.0]], TypeError),
        (torch.ones(2, 2, dtype=torch.long), TypeError),
        (torch.ones(3), ValueError),
        (torch.ones(0, 3), ValueError),
    ],
)
def test_pcgrad_refuses_what_is_not_a_matrix(gradients, error):
    with pytest.raises(error, match="expected a"):
        pcgrad(gradients)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(2))
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        features = self.trunk(x)
        return features, *(head(features) for head in self.heads)


def task_losses(features, first, second):
    pull = features.sin().mean()
    return [first.square().mean() + 3 * pull, second.square().mean() - 2 * pull]


def expect(twin, step, aggregator=surgery, world=(0,)):
    """Add to `twin` what one process gets from the joined batch."""
    shards = [shard(rank, step) for rank in world]
    outputs = [output.split([len(x) for x in shards]) for output in twin(torch.cat(shards))]
    by_rank = [task_losses(*own) for own in zip(*outputs, strict=True)]
    parameters = [*twin.trunk.parameters(), *twin.heads.parameters()]
    rows = []
    for task in range(2):
        mean = sum(by_rank[rank][task] for rank in world) / len(world)
        grads = torch.autograd.grad(mean, parameters, retain_graph=True, materialize_grads=True)
        rows.append(nn.utils.parameters_to_vector(grads))
    assert rows[0] @ rows[1] < 0, "the tasks must conflict for this to test anything"
    (nn.utils.parameters_to_vector(parameters) @ aggregator(torch.stack(rows))).backward()


WRAPPERS = [
    ddpnorm.DistributedDataParallel,
    lambda model: ddpnorm.DistributedDataParallel(model, gradient_as_bucket_view=True),
    Torchs,
    lambda model: Torchs(model, find_unused_parameters=True, gradient_as_bucket_view=True),
    lambda model: model,
]


def synchronized(wrap):
    model, twin = build(TwoHeads)
    return model, wrap(ddpnorm.convert(model, sync=True)), twin


def under_every_wrapper(rank):
    for wrap in WRAPPERS:
        model, net, twin = synchronized(wrap)
        for step in range(4):
            if step != 2:  # One step accumulates.
                model.zero_grad()
                twin.zero_grad()
            multitask_backward(task_losses(*net(shard(rank, step))), net)
            expect(twin, step, world=ranks())
            assert_same_gradients(model, twin)
            descend(model, twin)
        ddpnorm.check_replicas(net)


@pytest.mark.parametrize("world_size", [2, 3])
def test_equals_one_process_on_the_joined_batch(world_size):
    run_ranks(world_size, under_every_wrapper)


@pytest.mark.parametrize("container", [list, iter, torch.stack, lambda x: dict(enumerate(x))])
def test_without_a_process_group(container):
    model, twin = build(TwoHeads)
    multitask_backward(container(task_losses(*model(shard(0)))), model)
    expect(twin, 0)
    assert_same_gradients(model, twin)


def torchjd_aggregators(rank):
    from torchjd.aggregation import MGDA, Mean, PCGrad

    for aggregator in (PCGrad(), MGDA(), Mean()):
        model, net, twin = synchronized(ddpnorm.DistributedDataParallel)
        multitask_backward(task_losses(*net(shard(rank))), net, aggregator)
        expect(twin, 0, aggregator, ranks())
        assert_same_gradients(model, twin)


def test_torchjd_aggregators_work_as_they_are():
    run_ranks(2, torchjd_aggregators)


def local_statistics(rank):
    model, twin = build(TwoHeads)
    net = ddpnorm.DistributedDataParallel(model)
    with net.no_sync():
        (rank * model.unused.weight.sum()).backward()
    losses = task_losses(*net(shard(rank)))
    if rank == 1:  # It has no labels for the second task.
        losses[1] = torch.tensor(0.0)
    multitask_backward(losses, model, lambda matrix: matrix[0] + 2 * matrix[1])
    ddpnorm.check_replicas(net)

    first, second = task_losses(*twin(shard(0)))
    other, _ = task_losses(*twin(shard(1)))
    ((first + 2 * second + other + twin.unused.weight.sum()) / 2).backward()
    assert_same_gradients(model, twin)


def test_a_missing_task_earlier_local_gradients_and_buffers():
    run_ranks(2, local_statistics)


def random_choices(rank):
    def draws():
        return [torch.rand(()).item(), random.random(), np.random.rand()]

    def seed():
        for seed_one in (torch.manual_seed, random.seed, np.random.seed):
            seed_one(rank)

    def run():
        model, _ = build(TwoHeads)
        choices = []

        def aggregator(matrix):
            choices.append(draws())
            return pcgrad(matrix) * (1 + rank)  # As if from a generator of its own.

        seed()
        for _ in range(2):
            multitask_backward(task_losses(*model(shard(rank))), model, aggregator)
        after = draws()
        seed()
        assert after == draws()
        grad = model.heads[0].weight.grad
        assert torch.equal(*from_every_rank(grad))
        return choices

    choices = run()
    assert run() == choices
    return choices


def test_random_choices_agree_vary_repeat_and_leave_the_callers_state_alone():
    first, second = run_ranks(2, random_choices)
    assert first == second
    assert all(a != b for a, b in zip(*first, strict=True))


def loss_scaler(rank):
    model, twin = build(TwoHeads)
    net = ddpnorm.DistributedDataParallel(ddpnorm.convert(model, sync=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
    for step in range(3):
        optimizer.zero_grad()
        losses = task_losses(*net(shard(rank, step)))
        if step == 1 and rank == 1:
            losses[0] = losses[0] * torch.inf
        multitask_backward(scaler.scale(losses), net)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            twin.zero_grad()
            expect(twin, step, world=ranks())
            descend(twin)
        assert_close(list(model.parameters()), list(twin.parameters()))
    assert scaler.get_scale() == 2.0**15


def test_a_loss_scaler_skips_an_overflow_on_every_rank():
    run_ranks(2, loss_scaler)


def test_mixed_dtypes_layouts_and_autocast():
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model = nn.ModuleList([conv, nn.Linear(3, 1).bfloat16(), nn.Embedding(4, 3, sparse=True)])
    with torch.autocast("cpu", torch.bfloat16):
        features = conv(torch.randn(5, 2, 2, 2)).flatten(1) + model[2](torch.tensor(1))
        losses = [model[1](features).mean(), model[2](torch.tensor(2)).sum()]
        expected = torch.autograd.grad(sum(losses), list(model.parameters()), retain_graph=True)
        multitask_backward(losses, model, lambda matrix: torch.ones(1, 2).mm(matrix)[0])
    for parameter, grad in zip(model.parameters(), expected, strict=True):
        assert torch.equal(parameter.grad, grad.to_dense())
        assert parameter.grad.stride() == parameter.stride()


def disagreeing_ranks(rank):
    model, _ = build(TwoHeads)
    a, b = task_losses(*model(shard(rank)))
    with pytest.raises(RuntimeError, match=r"same number of losses on every rank, got \[1, 2\]"):
        multitask_backward([a, b][: rank + 1], model)
    with pytest.raises(RuntimeError, match="same losses in the same order"):
        multitask_backward({"a": a, "b": b} if rank else {"b": b, "a": a}, model)


def test_ranks_that_disagree_on_the_tasks_all_raise():
    run_ranks(2, disagreeing_ranks)


def test_bad_arguments_leave_the_gradients_alone():
    model, _ = build(mlp)
    x = shard(0).requires_grad_()
    y = model(x)
    # torch would skip this checkpoint without a word, since no parameter lies beyond it.
    hidden = model[2](checkpoint(model[0], x, use_reentrant=True)).sum()
    for arguments, error, message in [
        ((y.sum(), model), TypeError, "one loss for each task"),
        (([], model), ValueError, "at least one loss"),
        (([y.sum(), 1.0], model), TypeError, "loss 1 to be a tensor, got float"),
        (([y], model), ValueError, r"loss 0 to be a scalar, got shape \[5, 4\]"),
        (([y.sum()], model.parameters()), TypeError, "got generator"),
        (([y.sum()], nn.Tanh()), ValueError, "trainable parameters"),
        (([y.sum()], nn.Linear(1, 1, dtype=torch.cfloat)), TypeError, "weight is torch.complex64"),
        (([y.sum()], model, "pcgrad"), TypeError, "callable aggregator, got str"),
        (([y.sum().detach()], model), RuntimeError, "depends on the model's parameters"),
        (([hidden], model), RuntimeError, "use_reentrant=False"),
        (([y.sum()], model, lambda matrix: matrix), ValueError, r"shape \[58\], got \[1, 58\]"),
    ]:
        with pytest.raises(error, match=message):
            multitask_backward(*arguments)
        assert all(parameter.grad is None for parameter in model.parameters())
