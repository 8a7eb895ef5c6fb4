"""Fused models on two ranks equal torch's model on the joined batch."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import ddpnorm
from ddpnorm.distributed import sync_batch_norm

from ..ranks import run_ranks
from ..support import assert_same, images
from ..tools.test_fuse import ALL_FUSED, Written, fusions, network
from ..tools.test_fuse_programs import as_a_later_call


def loss_of(model, input, penalty=False):
    input = input.detach().requires_grad_()
    loss = model(input).sin().sum()
    if penalty:
        loss = loss + torch.autograd.grad(loss, input, create_graph=True)[0].square().sum()
    return loss


def late_shortcut(m, y, x):
    """As in a ResNet, the shortcut's layer runs while the other's output is yet to be written."""
    out = m.bn(y)
    out += m.other(m.last(x))
    return m.act(out)


def used_twice(m, y, x):
    out = m.bn(y)
    return m.last(m.act(out)) * out


def with_more_blocks():
    return nn.Sequential(*network(), Written(late_shortcut), Written(used_twice)).double()


def _compare(rank, model, torchs, wrapped, penalty=False):
    torch.manual_seed(1)
    input = images(5)
    with as_a_later_call(rank == 1):
        loss_of(wrapped, input.split(3)[rank], penalty).backward()
    (loss_of(torchs, input, penalty) / 2).backward()
    for ours, theirs in zip(model.parameters(), torchs.parameters(), strict=True):
        if theirs.grad is not None:
            assert_same(
                getattr(ours.grad, "full_tensor", lambda g=ours.grad: g)(), theirs.grad, 1e-9
            )
    assert_same(dict(model.named_buffers()), dict(torchs.named_buffers()))


def fused(build, recompute=True):
    return ddpnorm.fuse(ddpnorm.convert(build(), sync=True), recompute=recompute), build()


def _synchronized(rank):
    with ddpnorm.use_backend("native"):
        for recompute in (False, True):
            model, torchs = fused(network, recompute)
            spy = mock.patch.object(sync_batch_norm, "gather", wraps=sync_batch_norm.gather)
            with spy as gather:
                _compare(rank, model, torchs, nn.parallel.DistributedDataParallel(model))
            assert fusions(model) == ALL_FUSED and gather.call_count == 2 * len(ALL_FUSED)

            for penalty in (False, True):
                model, torchs = fused(with_more_blocks, recompute)
                if rank == 0:  # so the ranks fuse different layers
                    for module in (model[1], model[3].act, model[6].bn):
                        module.register_forward_hook(lambda *_: None)
                _compare(rank, model, torchs, ddpnorm.DistributedDataParallel(model), penalty)

        model, torchs = fused(network)
        wrapped = ddpnorm.DistributedDataParallel(model)
        _compare(rank, model, torchs, lambda x: checkpoint(wrapped, x, use_reentrant=False))


def test_both_wrappers():
    run_ranks(2, _synchronized)


def _sharded(rank):
    """A block's output is recomputed for the next block, while its own weights are sharded."""
    model, torchs = fused(network)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[3], model[4], model):
        fully_shard(module, mesh=mesh)
    with ddpnorm.use_backend("native"):
        _compare(rank, model, torchs, model)
    assert fusions(model) == ALL_FUSED


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch shards only on GPUs"
)
def test_fully_shard():
    run_ranks(2, _sharded)
