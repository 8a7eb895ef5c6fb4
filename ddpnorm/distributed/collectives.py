"""The one collective that synchronised layers use."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.collectives import all_gather_flat


def group_to_sync(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """The group to talk to, or None when this process is on its own."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(f"expected a process_group that includes this rank, {dist.get_rank()}")
    return group if size > 1 else None


def gather(record: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's 1-D `record`, as rows in rank order.

    Unlike an all-reduce, this leaves the order of additions to us, so all ranks get the same bits.
    """
    ranks = dist.get_world_size(group)
    return all_gather_flat(record, ranks, group).view(ranks, -1)


def sum_over_ranks(record: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum of every rank's `record`, differentiable to any order."""
    return record if group is None else _SumOverRanks.apply(record, group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return gather(record.contiguous(), group).sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(grad, ctx.group), None
