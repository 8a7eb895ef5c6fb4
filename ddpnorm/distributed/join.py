"""Uneven inputs: a rank that has run out of data answers the collectives of those that haven't.

Inside `join`, an active rank announces each collective before it makes it. A joined rank follows
the announcements, with an empty batch for a synchronized layer and zeros for gradients. For torch's
Join, one iteration runs from the first announcement to the end of a backward that averages.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.distributed import (
    calling_join,
    join_hooks_of,
    surround_join,
    throws_on_early_termination,
)
from .._compat.dynamo import not_compiled
from .comm import gather
from .sync_layers import group_of

# Those whose block is running.
sessions: list[_Session] = []


class Event(enum.IntEnum):
    LAYER = 1  # with the index of its group, and the size of its record
    BACKWARD = 2  # with the index of the wrapper
    FUNCTION = 3  # one that no joined rank could answer
    BUFFERS = 4  # a forward's broadcast, with the index of the wrapper
    FORWARD = 5  # only under `throw_on_early_termination`, since it may make collectives of its own


class JoinMember(Protocol):
    """One wrapper's side of a session."""

    wrapper: TorchDDP

    def start(self, announce: Callable[[Event], int]) -> None:
        """Begin the block. `announce` tells of this wrapper, and returns the first active rank."""

    def broadcast_as_joined(self, first_active: int) -> None:
        """Take part in a forward's broadcast that the active ranks have announced."""

    def average_as_joined(self, first_active: int) -> None:
        """Take part in an average that the active ranks have announced."""

    def close(self, has_joined: bool) -> None:
        """Catch up with the last rank to finish."""

    def stop(self) -> None:
        """End the block, however it went."""


class _Announcement(NamedTuple):
    event: Event
    which: int
    size: int
    first_active: int


def join_hook_for(member: JoinMember) -> JoinHook:
    """Return a wrapper's hook. All of ours in one Join share a session, as the first's hook."""
    context = calling_join()
    if context is None:
        raise RuntimeError("expected join_hook() to be called by torch's Join")
    session = vars(context).get("_ddpnorm_session")
    is_first = session is None
    if session is None:
        session = vars(context)["_ddpnorm_session"] = _Session(member.wrapper, context)
        surround_join(context, session.scope)
    session.members.append(member)
    return session if is_first else JoinHook()


def announce_layer(group: dist.ProcessGroup, size: int) -> None:
    for session in sessions:
        if group in session.groups:
            session.announce(Event.LAYER, session.groups.index(group), size)


def require_every_rank(group: dist.ProcessGroup | None) -> None:
    for session in sessions:
        if group is session.groups[0]:
            session.announce(Event.FUNCTION)


class _Session(JoinHook):
    """Announces this rank's collectives in one Join, and answers the others' once it has joined."""

    def __init__(self, first: TorchDDP, context: Join) -> None:
        self.members: list[JoinMember] = []
        self.groups: list[dist.ProcessGroup] = []  # The wrappers', then those of their layers.
        self._first, self._join = first, context
        self._in_iteration = self._has_joined = False

    @contextlib.contextmanager
    def scope(self, finish: Callable[[], None]) -> Iterator[None]:
        self._in_iteration = self._has_joined = False
        self._throws = throws_on_early_termination(self._join)
        self.groups = [self._first.process_group]
        for index, member in enumerate(self.members):
            # A place in this list means the same on every rank, unlike the group in it.
            self.groups += filter(None, map(group_of, member.wrapper.modules()))
            member.start(partial(self.announce, which=index))
        sizes = [dist.get_world_size(group) for group in self.groups]
        self._alone_at = sizes.index(1, 1) if 1 in sizes[1:] else -1
        sessions.append(self)
        try:
            yield
            sessions.remove(self)
            if self._in_iteration:  # Torch has counted this rank in, so finish what it started.
                hooks = join_hooks_of(self._join)
                for hook in [self] if self._throws else hooks[hooks.index(self) :]:
                    hook.main_hook()
            finish()
        finally:
            with contextlib.suppress(ValueError):
                sessions.remove(self)
            for member in self.members:
                member.stop()

    @not_compiled
    def announce(self, event: Event, which: int = 0, size: int = 0) -> int:
        """Return the first rank that is still active."""
        if event is Event.FORWARD and not self._throws:
            return 0
        if not self._in_iteration and (notice := Join.notify_join_context(self._first)):
            notice.wait()
        self._in_iteration = event is not Event.BACKWARD
        announcement = self._exchange([event, which, size])
        assert announcement is not None
        return announcement.first_active

    def main_hook(self) -> None:
        self._in_iteration = False
        while announcement := self._exchange(None):
            self._has_joined = True
            if announcement.event is Event.BACKWARD:
                return self.members[announcement.which].average_as_joined(announcement.first_active)
            if announcement.event is Event.BUFFERS:
                self.members[announcement.which].broadcast_as_joined(announcement.first_active)
                continue
            nothing = torch.zeros(announcement.size, dtype=torch.float64, device=self._first.device)
            gather(nothing, self.groups[announcement.which])

    def post_hook(self, is_last_joiner: bool) -> None:
        # Torch's answer misses a rank that joined in the middle of the last iteration.
        for member in self.members:
            member.close(self._has_joined)

    def _exchange(self, own: list[int] | None) -> _Announcement | None:
        """Return what the active ranks are about to do, or None if all have joined."""
        group = self.groups[0]
        row = torch.tensor([*(own or [0, 0, 0]), self._alone_at], device=self._first.device)
        while True:
            rows = gather(row, group).tolist()
            waiting = _waiting(rows)
            if group.rank() not in waiting:
                break
        active = [rank for rank, row in enumerate(rows) if row[0] and rank not in waiting]
        if not active:
            return None
        if self._throws and (joined := [rank for rank, row in enumerate(rows) if not row[0]]):
            raise RuntimeError(f"Ranks {joined} exhausted all inputs. Throwing across all ranks.")
        event, which, size, _ = rows[active[0]]
        if any(rows[rank][::2] != [event, size] for rank in active):
            found = {rank: Event(rows[rank][0]).name.lower() for rank in active}
            raise RuntimeError(f"expected the ranks in join to make the same call, got {found}")
        if event == Event.FUNCTION and len(active) < len(rows):
            raise RuntimeError(
                "sync_buffers, check_replicas, recalibrate and multitask_backward need every rank, "
                f"but inside join only ranks {active} still have data"
            )
        return _Announcement(Event(event), which, size, active[0])


def _waiting(rows: list[list[int]]) -> list[int]:
    """Return the ranks that are ahead, having run a layer unannounced, alone in its group."""
    layers = {which for event, which, _, _ in rows if event == Event.LAYER}
    ahead = {rank: alone_at for rank, (event, _, _, alone_at) in enumerate(rows) if event}
    first = min(layers.intersection(ahead.values()), default=None)
    return [rank for rank, alone_at in ahead.items() if alone_at == first]
