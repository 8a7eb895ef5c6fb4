"""Lets the checks on different ranks talk, through the process group's store.

A collective would have to match the script's own, which is the very thing in doubt.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._compat.distributed import default_store


class Store:
    """One process group's store, in which each rank has a message on each topic."""

    def __init__(self, source: Any, number: int) -> None:
        self.source = source
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"ddpnorm check {restarts} {number}", source)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.put("present", True)

    def put(self, topic: str, message: Any) -> None:
        self._store.set(f"{topic}/{self.rank}", json.dumps(message))

    def get(self, topic: str, rank: int) -> Any:
        """Return a rank's message, or None if it has sent none yet."""
        key = f"{topic}/{rank}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def drop(self, topic: str, rank: int) -> None:
        self._store.delete_key(f"{topic}/{rank}")

    def count(self, topic: str, more: int = 1) -> int:
        return self._store.add(topic, more)


class Stores:
    """Follows the default process group, which a script may start at any time, and again."""

    def __init__(self) -> None:
        self.latest: Store | None = None
        self._made = 0

    def current(self) -> Store | None:
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
            return None
        store = default_store()
        if store is not None and (self.latest is None or self.latest.source is not store):
            self._made += 1
            self.latest = Store(store, self._made)
        return self.latest


def wait_until(is_done: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 2e-5
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.02)
    return True
