"""Uneven inputs: what the ranks in `join` tell each other, and what each adds to an average.

An active rank announces each collective before it makes it. A rank that has run out of data has
joined, and follows the announcements from the hook in join_hook.py. For torch's Join, one iteration
runs from the first announcement to the end of a backward that averages.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.dynamo import not_compiled
from .._compat.tensor import version
from .comm import count_ranks, gather
from .sync_layers import group_of

# Those whose block is running.
sessions: list[Session] = []


class Event(enum.IntEnum):
    NOTHING = 0  # this rank has joined
    LAYER = 1  # with the index of its group, and the size of its record
    BACKWARD = 2  # with the index of the wrapper
    FUNCTION = 3  # one that no joined rank could answer
    BUFFERS = 4  # a forward's broadcast, with the index of the wrapper
    FORWARD = 5  # only under `throw_on_early_termination`, since it may make collectives of its own


class Announcement(NamedTuple):
    """What one rank is about to do."""

    event: int
    which: int
    size: int
    rank: int
    alone_at: int  # the index of a layers' group that has no other rank, or -1


def announce_layer(group: dist.ProcessGroup, size: int) -> None:
    for session in sessions:
        if group in session.groups:
            session.announce(Event.LAYER, session.groups.index(group), size)


def require_every_rank(group: dist.ProcessGroup | None) -> None:
    for session in sessions:
        if group is session.groups[0]:
            session.announce(Event.FUNCTION)


class Session:
    """The announcements of one `join` block, for all of its wrappers."""

    def __init__(self, wrappers: list[TorchDDP], throws: bool) -> None:
        self._first, self._throws = wrappers[0], throws
        self.in_iteration = False
        # The wrappers' group, then each layer's. An index means the same on every rank, unlike the
        # group there.
        self.groups: list[dist.ProcessGroup] = [self._first.process_group]
        for wrapper in wrappers:
            self.groups += filter(None, map(group_of, wrapper.modules()))
        sizes = [dist.get_world_size(group) for group in self.groups]
        self._alone_at = sizes.index(1, 1) if 1 in sizes[1:] else -1

    @not_compiled
    def announce(self, event: Event, which: int = 0, size: int = 0) -> int:
        """Tell the other ranks of a collective, and return the first rank that is still active."""
        if event is Event.FORWARD and not self._throws:
            return 0
        if not self.in_iteration and (notice := Join.notify_join_context(self._first)):
            notice.wait()
        self.in_iteration = event is not Event.BACKWARD
        return self._exchange(event, which, size)[0].rank

    def listen(self) -> Announcement | None:
        """Return what the first active rank is about to do, or None if all have joined."""
        return next(iter(self._exchange(Event.NOTHING)), None)

    def answer_layer(self, announcement: Announcement) -> None:
        """Send a synchronized layer the record of an empty batch."""
        nothing = torch.zeros(announcement.size, dtype=torch.float64, device=self._first.device)
        gather(nothing, self.groups[announcement.which])

    def _exchange(self, event: Event, which: int = 0, size: int = 0) -> list[Announcement]:
        """Return the active ranks' announcements, or raise if those can't be followed."""
        group = self.groups[0]
        own = Announcement(event, which, size, group.rank(), self._alone_at)
        message = torch.tensor(own, device=self._first.device)
        while True:
            everyone = [Announcement(*row) for row in gather(message, group).tolist()]
            ahead = _ahead(everyone)
            if own not in ahead:
                break
        active = [each for each in everyone if each.event and each not in ahead]
        if not active:
            return []
        if self._throws and (joined := [each.rank for each in everyone if not each.event]):
            raise RuntimeError(f"Ranks {joined} exhausted all inputs. Throwing across all ranks.")
        if len({(each.event, each.size) for each in active}) > 1:
            found = {each.rank: Event(each.event).name.lower() for each in active}
            raise RuntimeError(f"expected the ranks in join to make the same call, got {found}")
        if active[0].event == Event.FUNCTION and len(active) < len(everyone):
            raise RuntimeError(
                "sync_buffers, check_replicas, recalibrate and multitask_backward need every rank, "
                f"but inside join only ranks {[each.rank for each in active]} still have data"
            )
        return active


def _ahead(everyone: list[Announcement]) -> list[Announcement]:
    """Return those of the ranks that must wait, being past a layer that others are announcing.

    A rank that is alone in a layer's group makes no collective there, and so announces none.
    """
    active = [each for each in everyone if each.event]
    layers = {each.which for each in active if each.event == Event.LAYER}
    first = min(layers.intersection(each.alone_at for each in active), default=None)
    return [each for each in active if each.alone_at == first]


class JoinState:
    """What this rank adds to a wrapper's average. Once joined, that is zeros, but for two cases.

    It adds what it accumulated under `no_sync` before it joined. And where the others accumulate on
    top of an earlier average, it keeps its copy of that, or the mean would shrink it.
    """

    def __init__(
        self, wrapper: TorchDDP, divides_by_all: bool, announce: Callable[[Event], int]
    ) -> None:
        self.announce = announce
        self._group, self._device = wrapper.process_group, wrapper.device
        self._divides_by_all = divides_by_all
        self._averages: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}  # By parameter.
        self._kept: list[bool] | None = None

    def note_average(self, parameters: list[Tensor]) -> None:
        grads = {id(p): p.grad for p in parameters if p.grad is not None}
        self._averages = {key: (weakref.ref(grad), version(grad)) for key, grad in grads.items()}
        self._kept = None

    def note_accumulation(self, parameters: list[Tensor]) -> list[bool]:
        """Return which parameters held the last average when a backward first came after it."""
        if self._kept is None:
            self._kept = [self._holds_average(parameter) for parameter in parameters]
        return self._kept

    def prepare(self, parameters: list[Tensor], unfrozen: list[Tensor], joined: bool) -> None:
        """Set this rank's gradients so that their mean over all ranks is the one wanted."""
        has_own = self._kept is not None and any(p.grad is not None for p in parameters)
        contributes = has_own or not joined
        own = [contributes, *self._kept_if_active(parameters, joined)]
        contributors, *kept = count_ranks(own, self._group, self._device)
        if not contributes:
            drop_unused(parameters, kept if self._divides_by_all else [0] * len(kept))
        ranks = self._group.size()
        if contributors < ranks and not self._divides_by_all:
            for parameter in (*parameters, *unfrozen):
                if parameter.grad is not None:
                    parameter.grad.mul_(ranks / contributors)

    def close(self, parameters: list[Tensor], joined: bool) -> None:
        """Drop the gradients of a joined rank that the last one to finish no longer has."""
        kept = count_ranks(self._kept_if_active(parameters, joined), self._group, self._device)
        if joined:
            drop_unused(parameters, kept)

    def _kept_if_active(self, parameters: list[Tensor], joined: bool) -> list[bool]:
        return [is_kept and not joined for is_kept in self.note_accumulation(parameters)]

    def _holds_average(self, parameter: Tensor) -> bool:
        grad, known = parameter.grad, self._averages.get(id(parameter))
        return (
            grad is not None
            and known is not None
            and known[0]() is grad
            and known[1] == version(grad)
        )


def drop_unused(parameters: list[Tensor], counts: Sequence[float]) -> None:
    """Set `.grad` to None for each parameter whose count of ranks is 0."""
    for parameter, ranks in zip(parameters, counts, strict=True):
        if not ranks:
            parameter.grad = None
