"""`check_replicas` raises the same report on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpnorm

from ..ranks import run_ranks
from .oracle import WIDTH, build, mlp, shard


def normalized():
    return nn.Sequential(*mlp(), ddpnorm.BatchNorm1d(WIDTH))


def report(rank, spoil):
    model, _ = build(normalized)
    spoil(model, rank)
    before = [tensor.clone() for tensor in (model[0].weight, model[3].running_mean)]
    with pytest.raises(RuntimeError) as raised:
        ddpnorm.check_replicas(model)
    assert all(map(torch.equal, before, (model[0].weight, model[3].running_mean)))
    return str(raised.value)


def shared_report(world_size, spoil):
    first, *others = run_ranks(world_size, report, spoil)
    assert others == [first] * (world_size - 1)
    return first


def spoil_values(model, rank):
    model[0].bias.grad = torch.full_like(model[0].bias, 2.0)
    model[2].bias.grad = torch.zeros_like(model[2].bias)
    if rank == 1:
        model[0].bias.grad[:] = 2.5
        model[3].num_batches_tracked += 3
        model[2].bias.grad = None
    if rank == dist.get_world_size() - 1:
        model[0].weight.data[1, 2] += 0.25
        model[3].running_var[0] = torch.nan


@pytest.mark.parametrize("world_size", [2, 3])
def test_names_what_differs_where_and_by_how_much(world_size):
    text, last = shared_report(world_size, spoil_values), world_size - 1
    _, rest = text.split("Parameters that differ from rank 0's:")
    parameters, rest = rest.split("Gradients that differ from rank 0's:")
    gradients, buffers = rest.split("Buffers that differ from rank 0's:")
    assert f"0.weight: rank {last} by up to 0.25 in 1 of 24 values" in parameters
    assert "0.bias: rank 1 by up to 0.5 in 6 of 6 values (relative L2 0.25)\n" in gradients
    assert "2.bias: float64 [4] on rank" in gradients
    assert "missing on rank 1" in gradients
    assert "no_sync" in gradients
    assert "3.num_batches_tracked: rank 1 by up to 3 in 1 of 1 values\n" in buffers
    assert f"3.running_var: rank {last} in 1 of 4 values, some of them non-finite" in buffers
    assert "sync_buffers" in buffers
    for innocent in ("2.weight", "running_mean", "Structure"):
        assert innocent not in text


def spoil_structure(model, rank):
    model[0].bias.data += rank
    if rank == 1:
        model.append(nn.LazyLinear(2))
        model[2].weight = nn.Parameter(torch.zeros(2, 2))
        model[3].weight.requires_grad_(False)
    if rank == 2:
        model[3].running_var = model[3].running_var.half()


def test_copes_with_different_structures():
    text = shared_report(3, spoil_structure)
    assert "parameter 2.weight: float64 [4, 6] on ranks 0, 2; float32 [2, 2] on rank 1" in text
    assert "parameter 3.weight: float64 [4] on ranks 0, 2; float64 [4] frozen on rank 1" in text
    assert "parameter 4.weight: missing on ranks 0, 2; uninitialized on rank 1" in text
    assert "buffer 3.running_var: float64 [4] on ranks 0, 1; float16 [4] on rank 2" in text
    assert "0.bias: rank 1 by up to 1 in 6 of 6" in text
    assert "; rank 2 by up to 2 in 6 of 6" in text


def spoil_order(model, rank):
    for name in ("ab", "ba")[rank]:
        model.register_buffer(name, torch.zeros(1))


def test_notices_a_different_order():
    assert "registered in another order on rank 1" in shared_report(2, spoil_order)


def spoil_many(model, rank):
    for index in range(40):
        model.register_buffer(f"b{index}", torch.tensor(rank))


def test_a_long_report_is_short_but_names_everything():
    text = shared_report(2, spoil_many)
    assert len(text.splitlines()) < 20
    assert all(f"b{index}" in text for index in range(40))


def equal_replicas(rank):
    model, _ = build(normalized)
    model.register_buffer("special", torch.tensor([torch.nan, torch.inf]))
    model.register_buffer("mask", torch.tensor([True, False]))
    net = ddpnorm.DistributedDataParallel(model)
    model.register_buffer("complex", torch.ones(2, dtype=torch.complex64))
    net(shard(rank)).sin().sum().backward()
    with torch.inference_mode():
        ddpnorm.check_replicas(net)
    ddpnorm.check_replicas(nn.Identity())

    group = dist.new_group([1, 2])
    model[0].bias.data += rank == 0
    if rank:
        ddpnorm.check_replicas(model, group)
        model[0].bias.data += rank
        with pytest.raises(RuntimeError, match=r"from rank 1's:\n  0\.bias: rank 2 by up to 1 "):
            ddpnorm.check_replicas(model, group)


def test_equal_replicas_pass_and_subgroups_use_global_ranks():
    run_ranks(3, equal_replicas)


def test_without_a_process_group_only_the_argument_is_checked():
    assert ddpnorm.check_replicas(mlp()) is None
    with pytest.raises(TypeError, match=r"nn\.Module, got list"):
        ddpnorm.check_replicas([mlp()])
