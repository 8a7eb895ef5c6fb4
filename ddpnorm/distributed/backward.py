"""Runs jobs, in a fixed order, when the outermost backward that reached them ends.

The engine calls each backward a task, and reentrant checkpointing nests them. Each task has its own
record, so backwards on different threads never meet. A nested one hands its jobs outwards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from .._compat import checkpoints, compiler, engine


class Job:
    priority: tuple[int, ...]  # The same on every rank. The highest finishes first.

    def __init__(self) -> None:
        self.first_task = engine.current_task()
        self._tasks: WeakSet[_Task] = WeakSet()  # Those that are running, and have reached it.
        self._bridges: list[RemovableHandle] = []

    def finish(self) -> Iterator[None]:
        """Each `yield` lets the engine run the callbacks that were queued meanwhile."""
        raise NotImplementedError

    def follow_this_task(self) -> None:
        number = engine.current_task()
        task = _tasks.get(number)
        if task is None:
            task = _tasks[number] = _Task(number)
            engine.call_when_task_ends(task)
        task.jobs.add(self)
        self._tasks.add(task)

    def is_pending(self) -> bool:
        """False once it has started to finish, and if its backward has raised."""
        if self._tasks:
            return True
        # Between a nested task and the one around it, only that one or its next child can be here.
        task = engine.current_task()
        if self._bridges and task != engine.NO_TASK:
            return task < self.first_task or checkpoints.find_regions().replaying is not None
        return False

    def drop_bridges(self) -> None:
        while self._bridges:
            self._bridges.pop().remove()

    def _bridge_to(self, nodes: list[Node]) -> None:
        """A callback can only be queued from within its task, so hook nodes it has yet to run."""
        self.drop_bridges()
        self._bridges = [node.register_prehook(self._cross_bridge) for node in nodes]

    @compiler.not_compiled
    def _cross_bridge(self, _grads: object) -> None:
        if self._bridges:
            self.drop_bridges()
            self.follow_this_task()


class _Task:
    """Only the engine holds one, so it vanishes if its backward raises."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.jobs: set[Job] = set()

    @compiler.not_compiled
    def __call__(self) -> None:
        del _tasks[self.number]
        for job in self.jobs:
            job._tasks.discard(self)
        jobs = [job for job in self.jobs if not job._tasks]
        node = engine.enclosing_node()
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


_tasks: WeakValueDictionary[int, _Task] = WeakValueDictionary()


@compiler.not_compiled
def _run_steps(steps: Iterator[None]) -> None:
    for _ in steps:
        engine.call_when_task_ends(partial(_run_steps, steps))
        return
