"""Follows the outermost backward, and runs work in a fixed order when it ends."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch.utils.hooks import RemovableHandle

from .._compat import compiler, engine


class Job(Protocol):
    @property
    def priority(self) -> tuple[int, ...]:
        """The same on every rank. The highest finishes first."""

    def finish(self) -> Iterator[None]:
        """Each `yield` lets the engine run the callbacks that were queued meanwhile."""


class Backward:
    """One call of `backward()`, with the reentrant tasks that checkpointing runs inside it.

    All wrappers share it, so that they finish one at a time and their collectives keep one order.
    """

    def __init__(self) -> None:
        self.jobs: dict[object, Any] = {}
        # By task. Only the engine holds a callback, so if all are gone the backward has raised.
        self._callbacks: WeakValueDictionary[int, Callable[..., None]] = WeakValueDictionary()
        self._bridges: list[RemovableHandle] = []

    def _follow(self, task: int) -> None:
        if task not in self._callbacks:
            # Unlike a Python function, a `partial` leaves no frame for a traceback to hold.
            self._callbacks[task] = callback = partial(self._task_ended, task)
            engine.call_when_task_ends(callback)

    @compiler.not_compiled
    def _task_ended(self, task: int) -> None:
        del self._callbacks[task]
        if self._callbacks or self._bridge_to_enclosing_task():
            return
        jobs: list[Job] = sorted(self.jobs.values(), key=lambda job: job.priority, reverse=True)
        _start_afresh()
        _run_steps(itertools.chain.from_iterable(job.finish() for job in jobs))

    def _bridge_to_enclosing_task(self) -> bool:
        """A callback can only be queued from within its task, so hook a node it has yet to run."""
        node = engine.enclosing_node()
        nodes = [] if node is None else [n for n, _ in node.next_functions if n is not None]
        if nodes:
            self._callbacks[engine.NO_TASK] = cross = partial(self._cross_bridge)
            self._bridges = [n.register_prehook(cross) for n in nodes]
        return bool(nodes)

    @compiler.not_compiled
    def _cross_bridge(self, _grads: object) -> None:
        self._remove_bridges()
        self._follow(engine.current_task())

    def _remove_bridges(self) -> None:
        self._callbacks.pop(engine.NO_TASK, None)
        while self._bridges:
            self._bridges.pop().remove()


_running = Backward()


def running_backward() -> Backward:
    """The backward whose hook is calling."""
    task = engine.current_task()
    if task not in _running._callbacks:
        if not _running._callbacks:
            _start_afresh()
        _running._follow(task)
    return _running


def forget_failed_backward() -> None:
    """A backward that raised before it crossed a bridge looks alive for as long as its graph is."""
    if _running._bridges and engine.current_task() == engine.NO_TASK:
        _running._remove_bridges()


def _start_afresh() -> None:
    global _running
    _running = Backward()


@compiler.not_compiled
def _run_steps(steps: Iterator[None]) -> None:
    for _ in steps:
        engine.call_when_task_ends(partial(_run_steps, steps))
        return
