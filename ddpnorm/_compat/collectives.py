"""An all-gather into one tensor, for any torch, compiled or not."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from .compiler import warn_while_tracing
from .private import describe_missing, find, find_or_warn
from .tensors import has_values

# Newer releases deprecate the older name.
_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_start_gather = find("torch.ops._c10d_functional.all_gather_into_tensor")
_wait = find("torch.ops._c10d_functional.wait_tensor")
_RESOLVE_GROUP = "torch.distributed.distributed_c10d._resolve_process_group"
_resolve_group = find(_RESOLVE_GROUP)
_assert_async = find("torch._assert_async")
_NO_ASSERTION = f"{describe_missing('torch._assert_async')}, so ranks out of step only get NaN"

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


def group_named(name: str) -> dist.ProcessGroup:
    """Return the group with this `group_name`. A compiled graph can hold the name, but no group."""
    if _resolve_group is None:
        raise RuntimeError(f"{describe_missing(_RESOLVE_GROUP)}, to compile a synchronized layer")
    return _resolve_group(name)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail without the host reading `condition`. Inductor leaves this out on torch 2.6."""
    if _assert_async is None:
        warn_while_tracing(_NO_ASSERTION)
    else:
        _assert_async(condition, message)


def all_gather_flat(record: Tensor, ranks: int, group: dist.ProcessGroup) -> Tensor:
    if not has_values(record) and _start_gather is not None and _wait is not None:
        # What Dynamo turns the call below into, but can't inside a backward on 2.6.
        return _wait(_start_gather(record, ranks, group.group_name))
    records = record.new_empty(ranks * record.numel())
    getattr(dist, _NAME)(records, record, group=group)
    return records
