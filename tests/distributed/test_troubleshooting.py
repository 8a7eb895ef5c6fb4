"""Every error that the troubleshooting page quotes is one that torch really raises."""

import copy
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from ..ranks import run_ranks
from . import test_gradients as scenarios
from .oracle import build, mlp, shard

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"
Torchs = nn.parallel.DistributedDataParallel


def in_place(rank):
    layer = nn.utils.spectral_norm(nn.Linear(3, 3))
    y = layer.eval()(torch.ones(3))
    layer.train()(torch.ones(3))
    y.sum().backward()


def ready_twice(rank):
    scenarios.reentrant_reuse(Torchs(build(scenarios.Blocks)[0]), shard(rank), rank, 0)


def unused(rank):
    net = Torchs(build(scenarios.Blocks)[0])
    for step in range(2):
        scenarios.unused_by_rank_and_step(net, shard(rank), rank, step)


def strides(rank):
    layout = torch.channels_last if rank else torch.contiguous_format
    # Only rank 1 finds out, and rank 0 would wait for it in the broadcast.
    with mock.patch("torch.nn.parallel.distributed._sync_module_states"):
        Torchs(nn.Conv2d(4, 3, 1).to(memory_format=layout))


def copy_after_a_forward(rank):
    layer = nn.utils.spectral_norm(nn.Linear(3, 3))
    layer(torch.ones(3))
    copy.deepcopy(layer)


def other_keys(rank):
    state = nn.utils.spectral_norm(nn.Linear(3, 3)).state_dict()
    nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).load_state_dict(state)


def alone(rank):
    if rank == 0:
        dist.irecv(torch.ones(1), src=1).wait(timedelta(milliseconds=100))


MISTAKES = [
    in_place,
    ready_twice,
    unused,
    lambda rank: Torchs(mlp().requires_grad_(False)),
    strides,
    lambda rank: Torchs(nn.SyncBatchNorm(3)),
    lambda rank: nn.SyncBatchNorm(3)(torch.ones(2, 3)),
    copy_after_a_forward,
    other_keys,
    alone,
]


def collect_errors(rank):
    messages = []
    for mistake in MISTAKES:
        try:
            mistake(rank)
        except (RuntimeError, ValueError) as error:
            messages.append(str(error))
    return "\n".join(messages)


def test_quoted_errors_are_torchs_exact_text():
    raised = "\n".join(run_ranks(2, collect_errors))
    quotes = [line[2:] for line in PAGE.read_text("utf-8").splitlines() if line.startswith("> ")]
    assert len(quotes) >= len(MISTAKES)
    assert [quote for quote in quotes if quote not in raised] == []
