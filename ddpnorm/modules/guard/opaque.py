"""Hand-written checkpoints that don't say which function they will recompute.

Each call of a protected module in such an opaque checkpoint has a snapshot of its own, on the tape.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.checkpoint import find_regions, recomputed_function
from ..._compat.module import all_modules, own_buffers
from ...distributed.sync_layers import GUARD
from ...ops.checkpoint import TapeEntry, has_next_entry, record, record_or_replay
from ...ops.memory import shared_copy, storage_address, unseen
from ..snapshot import Snapshot
from .call import Call
from .late_writes import install
from .mode import StateMode


def record_or_replay_call(call: Call, mode: StateMode | None, stack: contextlib.ExitStack) -> None:
    recording, replaying, _ = call.regions
    opaque = _new_opaque_regions([*recording, replaying], mode)
    key = vars(call.module)[GUARD]._buffers_key
    buffers = [buffer for buffer in own_buffers(call.module).values() if buffer is not None]
    if replaying in opaque:
        # A backward may also call a module without repeating anything, as an adjoint method's does.
        if buffers or has_next_entry(call.regions, key):
            present = TapeEntry(call.module.training, buffers, Snapshot())
            install((record_or_replay(key, present, len(buffers)) or present).options, stack)
    elif opaque:
        snapshot = Snapshot(all_modules(call.module))
        record(opaque, key, TapeEntry(call.module.training, buffers, snapshot))


def check_access(module: nn.Module, name: str, value: Any, mode: StateMode | None) -> None:
    """Raise if an opaque checkpoint's own code, which is no call, recomputes from other state."""
    if isinstance(value, nn.Module) or getattr(value, "requires_grad", False):
        return
    recording, replaying, _ = find_regions()
    with unseen():
        for region in _new_opaque_regions([*recording, replaying], mode):
            first = vars(region).setdefault("_ddpnorm_accessed", {})
            is_tensor = isinstance(value, Tensor) and storage_address(value)
            if region is not replaying:
                first.setdefault((module, name), shared_copy(value) if is_tensor else value)
            elif torch.is_grad_enabled() and not _is_same(first.get((module, name), value), value):
                raise RuntimeError(
                    f"{type(region).__name__} recomputes code that uses {type(module).__name__}."
                    f"{name}, which has changed since its forward. Move that code into a method of "
                    "the module, or use torch.utils.checkpoint."
                )


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old is new or (old.shape == new.shape and bool(old.isclose(new, 0, 0, True).all()))
    return not isinstance(old, int | float) or old == new


def _new_opaque_regions(regions: list[Any], mode: StateMode | None) -> list[Any]:
    """Return those that are opaque, and in which no running call began."""
    opaque = [
        region for region in regions if region is not None and not recomputed_function(region)
    ]
    return [region for region in opaque if not (mode and mode.calls[-1].began_in(region))]
