"""Brings the findings of all ranks together, so that one of them reports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from .link import Link, wait_until
from .watcher import Watcher

# How long a rank waits for the others to end. After a failure they may be stuck in a collective.
_SECONDS, _SECONDS_AFTER_FAILURE = 60, 3


def conclude(
    watcher: Watcher, has_failed: bool, was_stopped: bool, report: Callable[[], None]
) -> None:
    """Merge the other ranks' findings into the watcher's, and call `report` on one rank."""
    link, is_due = watcher.links.latest, True
    if link is None:
        return report()
    with contextlib.suppress(RuntimeError):  # the store may have gone with its rank
        link.put("ended", {"has_failed": has_failed, "was_cut_short": has_failed or was_stopped})
        wait_until(lambda: _have_all(link, "ended") or _has_any_failed(link), _SECONDS)
        wait_until(lambda: _have_all(link, "ended"), _SECONDS_AFTER_FAILURE)
        watcher.finish()
        is_late = link.count("reports", 0) > 0 and bool(watcher.findings.entries)
        link.put("findings", watcher.findings.entries)
        wait_until(lambda: _have_all(link, "findings"), _SECONDS_AFTER_FAILURE)
        for rank in range(link.size):
            watcher.findings.merge(link.get("findings", rank) or {})
        is_due = link.count("reports") == 1 or is_late
    if is_due:
        report()
    # A launcher ends every rank when one fails, and the first rank may hold the store.
    with contextlib.suppress(RuntimeError):
        link.put("done", True)
        wait_until(lambda: _have_all(link, "done"), _SECONDS_AFTER_FAILURE)
        link.count("gone")
        if link.rank == 0:
            wait_until(lambda: link.count("gone", 0) == link.size, 1)


def _have_all(link: Link, topic: str) -> bool:
    return all(link.get(topic, rank) is not None for rank in range(link.size))


def _has_any_failed(link: Link) -> bool:
    return any((link.get("ended", rank) or {}).get("has_failed") for rank in range(link.size))
