"""Two gloo ranks on one device, so that a machine with one GPU can test what needs two ranks."""

import pytest
import torch
from torch import nn

import ddpnorm
from ddpnorm.distributed import comm

from .. import backends
from ..ranks import run_ranks
from ..support import assert_same, gradients
from .oracle import WIDTH, build, descend, mlp, ranks, shard
from .test_backward_order import run_ahead
from .test_compiled_sync import in_checkpoints
from .test_gradients import loss
from .test_multitask import surgery
from .test_random_programs import several


def normalized():
    return nn.Sequential(
        mlp(), nn.BatchNorm1d(WIDTH), nn.Tanh(), mlp(), nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 2)
    )


def wrapped_and_twin(device, sync=True):
    model, twin = build(normalized)
    return ddpnorm.DistributedDataParallel(ddpnorm.convert(model.to(device), sync=sync)), twin


def on_joined_batch(twin, shards):
    return twin(torch.cat(shards)).split([len(x) for x in shards])


def buffer_sync(rank, device):
    net, twin = wrapped_and_twin(device, sync=False)
    others = [build(normalized)[0] for _ in ranks()]
    for other, x in zip(others, map(shard, ranks()), strict=True):
        other(x)
    held = net.module.state_dict()
    loss(net(shard(rank).to(device))).backward()
    for name in ("1.running_mean", "4.running_var"):
        assert_same(held[name], sum(other.state_dict()[name] for other in others) / len(others))
    ddpnorm.check_replicas(net)

    twin.to(device)(shard(rank).to(device))
    ddpnorm.sync_buffers(twin)
    assert_same(dict(twin.state_dict()), dict(held))


def uneven_inputs(rank, device):
    (net, twin), lengths = wrapped_and_twin(device), (1, 3)
    with net.join():
        for step in range(lengths[rank]):
            net.zero_grad()
            loss(net(shard(rank, step).to(device))).backward()
            descend(net)
    for step in range(max(lengths)):
        twin.zero_grad()
        shards = [shard(r, step) for r in ranks() if step < lengths[r]]
        (sum(map(loss, on_joined_batch(twin, shards))) / len(lengths)).backward()
        descend(twin)
    assert_same(dict(net.module.state_dict()), dict(twin.state_dict()))


def multitask(rank, device):
    def tasks(y):
        return torch.stack([y[:, 0].sin().mean(), (y[:, 1] - y[:, 0]).sin().mean()])

    net, twin = wrapped_and_twin(device)
    ddpnorm.multitask_backward(tasks(net(shard(rank).to(device))), net)
    means = sum(map(tasks, on_joined_batch(twin, list(map(shard, ranks()))))) / len(ranks())
    rows = [torch.autograd.grad(task, twin.parameters(), retain_graph=True) for task in means]
    flat = nn.utils.parameters_to_vector
    expected = surgery(torch.stack([flat(grad.contiguous() for grad in row) for row in rows]))
    assert_same(flat(parameter.grad for parameter in net.parameters()), expected)


def penalty(rank, device):
    def step(call, real, fake):
        on_fake, on_real = call(fake), call(real.requires_grad_())
        (slope,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
        return on_fake.sin().sum() + on_real.cos().sum() + slope.square().sum()

    net, twin = wrapped_and_twin(device)
    for number in range(4):
        # On one rank the main thread gets ahead of the device's, and on the other behind it.
        run_ahead(main=3000 * rank, device=3000 * (1 - rank), on=device)
        batches = [[shard(r, 2 * number + kind) for r in ranks()] for kind in range(2)]
        for model in (net, twin):
            model.zero_grad()
        step(net, *(shards[rank].to(device) for shards in batches)).backward()
        (step(twin, *map(torch.cat, batches)) / len(ranks())).backward()
        assert_same(gradients(net.module), gradients(twin), 1e-8)


def out_of_step(rank, device):
    layers = ddpnorm.convert(normalized().double().to(device), sync=True)
    x = shard(rank).to(device)
    with pytest.raises(RuntimeError, match="different layer"):
        assert layers[(1, 4)[rank]](x).isnan().all()  # on a GPU, the error comes later
        for _ in range(2 * comm._BATCH):
            layers[1](x)


def on_backend(rank, scenario, backend):
    with backends.use(backend) as device:
        scenario(rank, device)


@pytest.mark.parametrize("backend", backends.ONE_OF_EACH[1:])
@pytest.mark.parametrize("scenario", [buffer_sync, uneven_inputs, multitask, penalty, out_of_step])
def test_two_ranks(scenario, backend):
    run_ranks(2, on_backend, scenario, backend)


def random_programs(rank, device):
    several(rank, range(6), False, device)


@backends.ON_GPU
def test_random_programs(device):
    run_ranks(2, on_backend, random_programs, device)


@backends.ON_GPU
def test_one_rank_may_compile_and_checkpoint_alone(device):
    assert run_ranks(2, in_checkpoints, "inductor", device, group_timeout=300) == [[4] * 6] * 2


def compiled_out_of_step(rank, device):
    layers = ddpnorm.convert(normalized().double().to(device), sync=True)
    first, second = (torch.compile(layers[index], fullgraph=True) for index in (1, 4))
    x = shard(rank).to(device)
    with pytest.raises(RuntimeError, match=r"out of step|device-side assert"):
        (first, second)[rank](x)
        for _ in range(2 * comm._BATCH):
            first(x).tolist()


@backends.ON_GPU
def test_compiled_ranks_that_are_out_of_step_raise(device):
    run_ranks(2, compiled_out_of_step, device, group_timeout=300)
