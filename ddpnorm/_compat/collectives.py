"""An all-gather into one tensor, for any torch, compiled or not."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .private import find, find_or_warn

# Newer releases deprecate the older name.
_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_start_gather = find("torch.ops._c10d_functional.all_gather_into_tensor")
_wait = find("torch.ops._c10d_functional.wait_tensor")

default_store = find_or_warn(
    "torch.distributed.distributed_c10d._get_default_store",
    lambda: None,
    "check can't compare ranks",
)


def collectives_so_far(group: Any) -> int:
    """Or 0, where the group doesn't count them."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return 0


def all_gather_flat(record: Tensor, ranks: int, group: dist.ProcessGroup) -> Tensor:
    if torch.compiler.is_compiling() and _start_gather is not None and _wait is not None:
        # What Dynamo turns the call below into, but can't inside a backward on 2.6.
        return _wait(_start_gather(record, ranks, group.group_name))
    records = record.new_empty(ranks * record.numel())
    getattr(dist, _NAME)(records, record, group=group)
    return records
