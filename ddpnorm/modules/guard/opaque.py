"""Hand-written checkpoints that don't say which function they will recompute.

Each call of a protected module in such an opaque checkpoint has a snapshot of its own, on the tape.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from ..._compat.checkpoint import Regions, call_if_freed, find_regions, recomputed_function
from ..._compat.module import own_buffers
from ...distributed.sync_layers import GUARD
from ...ops.checkpoint import TapeEntry, has_next_entry, record, record_or_replay, replace_entries
from ..snapshot import FreedSnapshot, Snapshot
from .call import Call
from .late_writes import install
from .mode import StateMode
from .stale_reads import StaleReads


def record_or_replay_call(call: Call, mode: StateMode | None) -> None:
    replaying, opaque = call.regions.replaying, _new_opaque_regions(call.regions, call.module, mode)
    key = vars(call.module)[GUARD]._buffers_key
    buffers = [buffer for buffer in own_buffers(call.module).values() if buffer is not None]
    if replaying in opaque:
        reads = StaleReads.of(replaying)
        call.cleanup.enter_context(reads.allowing(call.modules))
        # A backward may also call a module without repeating anything, as an adjoint method's does.
        if buffers or has_next_entry(call.regions, key):
            call.cleanup.enter_context(reads.recomputing(call.modules))
            present = TapeEntry(call.module.training, buffers, Snapshot())
            first = record_or_replay(key, present, len(buffers)) or present
            install(first.options, call.cleanup)
            freed = present._replace(options=FreedSnapshot())
            call_if_freed(replaying, partial(replace_entries, replaying, key, freed))
    elif opaque:
        in_reach = mode.calls[-1].modules_in_reach() if mode else {}
        for region in opaque:  # the call may read these through a reference to its parent
            StaleReads.of(region).watch(in_reach)
        snapshot = Snapshot(call.modules)
        record(opaque, key, TapeEntry(call.module.training, buffers, snapshot))


def check_access(module: nn.Module, name: str, value: Any, mode: StateMode | None) -> None:
    """Handle a use of state in an opaque checkpoint, outside the calls that replay that state."""
    regions = find_regions()
    for region in _new_opaque_regions(regions, module, mode):
        reads = StaleReads.of(region)
        (reads.check if region is regions.replaying else reads.note)((module, name), value)


def _new_opaque_regions(regions: Regions, module: nn.Module, mode: StateMode | None) -> list[Any]:
    """Return those that are opaque, and in which no running call has `module` in its snapshot."""
    opaque = [region for region in regions.of_both_kinds() if not recomputed_function(region)]
    calls = mode.calls if mode else ()
    return [
        region
        for region in opaque
        if not any(call.began_in(region) and module in call.modules for call in calls)
    ]
