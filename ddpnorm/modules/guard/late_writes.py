"""Installs a snapshot for a recomputation, and raises if the backward then writes its copies."""

from __future__ import annotations

import contextlib

from ..._compat import found
from ..._compat.autograd import ENGINE, NO_TASK, call_when_task_ends, current_task
from ..._compat.tensor import version
from ...ops.memory import SMALL
from ..snapshot import Copies, Snapshot


def install(snapshot: Snapshot, stack: contextlib.ExitStack) -> Copies:
    copies = stack.enter_context(snapshot.installed())
    if current_task() != NO_TASK and found[ENGINE]:
        stack.callback(_refuse_later_writes, copies)
    return copies


def _refuse_later_writes(copies: Copies) -> None:
    """A hook or a Function may keep a copy in order to write to it, and that would be lost."""
    small = [copy for copy in copies.by_id.values() if copy.numel() <= SMALL]
    versions = list(map(version, small))

    def check() -> None:
        if list(map(version, small)) != versions:
            raise RuntimeError(
                "a backward wrote to a protected module's tensor that it had kept from a "
                "checkpoint's recomputation, which runs on copies. Keep the module instead, and "
                "look the tensor up in the backward."
            )

    call_when_task_ends(check)
