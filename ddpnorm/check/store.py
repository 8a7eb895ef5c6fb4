"""Lets the checks on different ranks talk, through the process group's store.

A collective would have to match the script's own, which is the very thing in doubt.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._compat.distributed import default_store

_numbers = itertools.count()  # groups that follow one another may share a store


class Store:
    """One process group's store, in which each rank has a message on each topic."""

    def __init__(self, source: Any) -> None:
        self.source = source
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"ddpnorm check {restarts} {next(_numbers)}", source)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.put("present", True)

    def close(self) -> None:
        """Let go of the source. Those who still hold this object then find no messages."""
        self.source, self._store = None, dist.PrefixStore("", dist.HashStore())

    def put(self, topic: str, message: Any) -> None:
        self._store.set(f"{topic}/{self.rank}", json.dumps(message))

    def get(self, topic: str, rank: int) -> Any:
        """Return a rank's message, or None if it has sent none yet."""
        key = f"{topic}/{rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def get_all(self, topic: str) -> list[Any]:
        """Return the messages of the ranks that have sent one."""
        messages = (self.get(topic, rank) for rank in range(self.size))
        return [message for message in messages if message is not None]

    def drop(self, topic: str, rank: int) -> None:
        self._store.delete_key(f"{topic}/{rank}")

    def count(self, topic: str, more: int = 1) -> int:
        """Add to a counter that all ranks share, and return its value."""
        return self._store.add(topic, more)


class Stores:
    """Follows the default process group, which a script may start at any time, and again."""

    def __init__(self, is_forked: bool = False) -> None:
        self.latest: Store | None = None
        self._parents = _source() if is_forked else None  # its connection is the parent's

    def current(self) -> Store | None:
        if (source := _source()) is None or source is self._parents or has_lost_its_folder(source):
            return None
        if self.latest is None or self.latest.source is not source:
            self.latest = Store(source)
        return self.latest

    def release(self) -> None:
        """Let go of the store, whose port or file the script may want for its next group."""
        if self.latest is not None:
            self.latest.close()
        self.latest = None


def _source() -> Any:
    has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return default_store() if has_ranks else None


def has_lost_its_folder(store: Any) -> bool:
    """Return whether this is a FileStore that would wait minutes for its folder to come back."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return not Path(getattr(store, "path", "")).parent.exists()


def wait_until(is_done: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 2e-5
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.02)
    return True
