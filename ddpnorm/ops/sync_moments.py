"""The collective in a synchronized layer's forward, which a checkpoint must not repeat."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .._compat.checkpoints import find_regions, may_be_in_checkpoint
from .._compat.tracers import without_dispatch_modes
from ..distributed import backward_order
from ..distributed.sync_batch_norm import SyncGroup
from . import replay


def gather_once(group: SyncGroup, channels: int, make_record: Callable[[], Tensor]) -> Tensor:
    """Return every rank's record. A recomputation gets its first run's, compiled or not."""
    if not may_be_in_checkpoint():
        return group.gather(make_record())
    assert group.key is not None
    regions = find_regions()
    with without_dispatch_modes():  # selective checkpointing expects the same operators twice
        records = replay.once(
            regions, group.key, group.running_mean, channels, lambda: group.gather(make_record())
        )
    for region in regions.recording:
        if isinstance(region, BackwardCFunction):  # reentrant, so it runs this layer's backward
            backward_order.register(region, records)
    return records
