"""The all-gather that most of the talk between ranks is made of."""

from __future__ import annotations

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
