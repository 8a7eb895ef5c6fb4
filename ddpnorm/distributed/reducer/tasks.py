"""Runs jobs, in a fixed order, when the outermost backward that reached them ends.

The engine calls each backward a task, and reentrant checkpointing nests them. Each task has its own
record, so backwards on different threads never meet. A nested one hands its jobs outwards.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from functools import partial

from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from ..._compat.autograd import (
    NO_TASK,
    call_when_task_ends,
    callback_of_task,
    current_task,
    enclosing_node,
)
from ..._compat.checkpoint import find_regions
from ..._compat.dynamo import not_compiled


class Job:
    """Work that waits for the end of a backward, and of all those that it is nested in."""

    def __init__(self, priority: tuple[int, ...]) -> None:
        self.priority = priority  # The same on every rank. The highest finishes first.
        self.first_task = current_task()
        self._tasks: weakref.WeakSet[_Task] = weakref.WeakSet()  # running, and have reached it
        self._bridges: list[RemovableHandle] = []

    def finish(self) -> Iterator[None]:
        """Do the job. Each `yield` lets the engine run the callbacks that were queued meanwhile."""
        raise NotImplementedError

    def follow_this_task(self) -> None:
        task = callback_of_task(_Task)
        task.jobs.add(self)
        self._tasks.add(task)

    def is_pending(self) -> bool:
        """Return False once the job has started to finish, or if its backward has raised."""
        if self._tasks:
            return True
        # Between a nested task and the one around it, only that one or its next child can be here.
        task = current_task()
        if self._bridges and task != NO_TASK:
            return task < self.first_task or find_regions().replaying is not None
        return False

    def drop_bridges(self) -> None:
        while self._bridges:
            self._bridges.pop().remove()

    def _bridge_to(self, nodes: list[Node]) -> None:
        """Hook nodes that the outer task has yet to run, since only they can queue its callback."""
        self.drop_bridges()
        self._bridges = [node.register_prehook(self._cross_bridge) for node in nodes]

    @not_compiled
    def _cross_bridge(self, _grads: object) -> None:
        if self._bridges:
            self.drop_bridges()
            self.follow_this_task()


class _Task:
    """A backward's callback, with the jobs that the backward has reached."""

    def __init__(self) -> None:
        self.jobs: set[Job] = set()

    @not_compiled
    def __call__(self) -> None:
        for job in self.jobs:
            job._tasks.discard(self)
        jobs = [job for job in self.jobs if not job._tasks]
        node = enclosing_node()
        if node is None and len(jobs) < len(self.jobs):
            raise RuntimeError(
                "two backwards are running through one ddpnorm.DistributedDataParallel at once, so "
                "their collectives have no order. Give each thread its own wrapper and group."
            )
        following = [] if node is None else [n for n, _ in node.next_functions if n is not None]
        for job in jobs:
            job._bridge_to(following)
        if not following:
            jobs.sort(key=lambda job: job.priority, reverse=True)
            _run_steps(itertools.chain.from_iterable(job.finish() for job in jobs))


@not_compiled
def _run_steps(steps: Iterator[None]) -> None:
    for _ in steps:
        call_when_task_ends(partial(_run_steps, steps))
        return
