"""Raises if a backward writes to a copy of the state, where that write would be lost.

A recomputation runs on copies, and a Function gets one of a saved tensor that has changed since.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ..._compat import found
from ..._compat.autograd import ENGINE, NO_TASK, callback_of_task, current_task
from ..._compat.storage import is_copy_on_write, lazy_clone
from ..._compat.tensor import may_be_saved, version
from ...ops.memory import bytes_of, plain_address, unseen
from ..snapshot import Copies, Snapshot


def install(snapshot: Snapshot, stack: contextlib.ExitStack) -> Copies:
    copies = stack.enter_context(snapshot.installed())
    stack.callback(refuse_writes, copies.by_id.values())
    return copies


class _Watched:
    """The copies of one backward that something may still hold, each with a test for a write."""

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Callable[[], bool]]] = []

    def __call__(self) -> None:
        if any(was_written() for _, was_written in self.copies):
            raise RuntimeError(
                "a backward wrote to a copy of a protected module's tensor. It gets one from a "
                "checkpoint's recomputation, or if the tensor has changed since it was saved. "
                "Keep the module instead, and look the tensor up in the backward."
            )
        self.copies = [each for each in self.copies if _may_be_held(each[0])]


def refuse_writes(copies: Collection[Tensor]) -> None:
    if not copies or current_task() == NO_TASK or not found[ENGINE]:
        return
    watched = callback_of_task(_Watched)
    with unseen():
        watched()  # which frees those of earlier recomputations
        distinct = {plain_address(copy) or id(copy): copy for copy in copies}
        watched.copies += map(_with_test, distinct.values())


def _with_test(copy: Tensor) -> tuple[Tensor, Callable[[], bool]]:
    if not plain_address(copy):
        old_version = version(copy)
        return copy, lambda: version(copy) != old_version
    live = bytes_of(copy)  # compared by value, since no version counter sees `.data`
    old = lazy if (lazy := lazy_clone(live)) is not None else live.clone()
    return live, lambda: not (is_copy_on_write(live) or torch.equal(live, old))


def _may_be_held(copy: Tensor) -> bool:
    return not plain_address(copy) or may_be_saved(copy)
