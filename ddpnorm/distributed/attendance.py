"""What each rank adds to one wrapper's average, when some may have run out of data."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat import ddp as compat
from .._compat.tensors import version
from .synchronised import group_of, is_synchronised


class Attendance:
    """A joined rank adds zeros, with two exceptions.

    It adds what it accumulated under `no_sync` before it joined. And where the others accumulate on
    top of an earlier average, it keeps its copy of that, or the mean would shrink it.
    """

    def __init__(self, wrapper: Any, divides_by_all: bool, announce: Callable[[], int]) -> None:
        self.announce = announce
        self._wrapper, self._divides_by_all = wrapper, divides_by_all
        self._averages: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}  # By parameter.
        self._kept: list[bool] | None = None  # As the first backward since then found them.

    def note_accumulation(self, parameters: list[Tensor]) -> None:
        if self._kept is None:
            self._kept = [self._holds_average(parameter) for parameter in parameters]

    def note_average(self, parameters: list[Tensor]) -> None:
        grads = {id(p): p.grad for p in parameters if p.grad is not None}
        self._averages = {key: (weakref.ref(grad), version(grad)) for key, grad in grads.items()}
        self._kept = None

    def prepare(self, parameters: list[Tensor], thawed: list[Tensor], joined: bool) -> None:
        """Set this rank's gradients so that their mean over all ranks is the one wanted."""
        has_own = self._kept is not None and any(p.grad is not None for p in parameters)
        self.note_accumulation(parameters)
        assert self._kept is not None
        contributes = has_own or not joined
        contributors, *kept = self._sum([contributes, *(k and not joined for k in self._kept)])
        if not contributes:
            self._drop(parameters, kept if self._divides_by_all else [0] * len(kept))
        ranks = self._wrapper.process_group.size()
        if contributors < ranks and not self._divides_by_all:
            for parameter in (*parameters, *thawed):
                if parameter.grad is not None:
                    parameter.grad.mul_(ranks / contributors)

    def close(self, parameters: list[Tensor], joined: bool) -> None:
        """Bring a joined rank up to date with the last one to finish."""
        self.note_accumulation(parameters)
        assert self._kept is not None
        _, *kept = self._sum([False, *(k and not joined for k in self._kept)])
        if joined:
            self._drop(parameters, kept)
        wrapper, group = self._wrapper, self._wrapper.process_group
        last = wrapper._broadcast_from_last(is_candidate=not joined)
        for layer in () if wrapper.broadcast_buffers else wrapper.modules():
            if group_of(layer) is group and is_synchronised(layer):
                for buffer in compat.own_buffers(layer).values():
                    if buffer is not None:
                        dist.broadcast(buffer, group=group, group_src=last)

    def _holds_average(self, parameter: Tensor) -> bool:
        grad, known = parameter.grad, self._averages.get(id(parameter))
        return (
            grad is not None
            and known is not None
            and known[0]() is grad
            and known[1] == version(grad)
        )

    def _sum(self, flags: list[bool]) -> list[int]:
        counts = torch.tensor(flags, dtype=torch.int32, device=self._wrapper.device)
        dist.all_reduce(counts, group=self._wrapper.process_group)
        return counts.tolist()

    @staticmethod
    def _drop(parameters: list[Tensor], kept: list[int]) -> None:
        for parameter, ranks in zip(parameters, kept, strict=True):
            if not ranks:
                parameter.grad = None
