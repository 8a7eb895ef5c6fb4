"""Brings the findings of all ranks together on one, when the script or its process group ends.

A rank posts on these topics of the store, in this order:

    present    It is being checked.
    findings   What it has found, and the messages of its inspections.
    ended      It has got this far, and whether it failed.
    collected  Whose findings it took. Only the reporter posts this: the first to count itself.
    gone       It needs the store no longer.
    reported   The report has been printed, so ranks that failed may exit.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist

from .inspection import Inspection
from .report import RANKS
from .store import Store, has_lost_its_folder, wait_until
from .watcher import Watcher

# How long rank 0 waits for the others to end. After a failure they may be stuck in a collective.
_SECONDS, _GRACE_SECONDS = 60, 3
_UNREACHABLE = "rank {} could not reach the others at the end, so their findings are missing here."
_FAILED = "the script failed{}, so only what ran before that was checked."


class Ending:
    """Rank 0 reports for all. Another rank does only if rank 0 is stuck or has gone."""

    def __init__(self, watcher: Watcher, can_print: bool) -> None:
        self._watcher = watcher
        self.start_over(can_print)

    def start_over(self, can_print: bool) -> None:
        self._can_print = can_print
        self._rank: int | None = None
        self._handed_over: set[tuple[str, str]] | None = None  # the news that another reports
        self._waiting: list[int] = []  # the ranks that wait for this one's report

    @property
    def has_any_failed(self) -> bool:
        return any(topic.startswith("failed") for topic in self._watcher.findings.remarks)

    @contextlib.contextmanager
    def before_the_group_goes(self) -> Iterator[None]:
        destroy = dist.destroy_process_group

        @functools.wraps(destroy)
        def part_and_destroy(group: Any = None) -> None:
            if group is None or group is dist.group.WORLD:
                self._part(has_failed=False, was_cut_short=sys.exc_info()[1] is not None)
                self._watcher.stores.release()
            destroy(group)

        with (
            mock.patch.object(dist, "destroy_process_group", part_and_destroy),
            mock.patch.object(dist.distributed_c10d, "destroy_process_group", part_and_destroy),
        ):
            yield

    def conclude(self, has_failed: bool) -> bool:
        """Return whether this process has a report to give. Call `finish` once it has."""
        # Whether the failure of a child that is no rank matters is for the script to say.
        if has_failed and (self._store() or self._rank is not None or self._can_print):
            where = "" if self._rank is None else f" on rank {self._rank}"
            self._watcher.findings.remark(f"failed{where}", _FAILED.format(where))
        self._part(has_failed, was_cut_short=has_failed or self._watcher.has_had_enough)
        return self._handed_over is None or not self._news() <= self._handed_over

    def finish(self) -> None:
        """Let the ranks that failed know that they may exit."""
        if self._waiting and (store := self._store()):
            with contextlib.suppress(Exception):
                store.put("reported", True)
                _wait_until_gone(store, self._waiting)

    def _news(self) -> set[tuple[str, str]]:
        """Return the findings and failures so far. Any that come after a handover need a report."""
        findings = self._watcher.findings
        news = {(kind, place) for kind, e in findings.entries.items() for place in e["places"]}
        return news | {(topic, "") for topic in findings.remarks if topic.startswith("failed")}

    def _part(self, has_failed: bool, was_cut_short: bool) -> None:
        self._watcher.tell(lambda inspection: inspection.finish())
        if store := self._store():
            with contextlib.suppress(Exception):  # the store may have gone with its rank
                self._exchange(store, has_failed, was_cut_short)
                return store.put("gone", True)
        if self._watcher.stores.latest is not None:
            self._watcher.findings.remark("unreachable", _UNREACHABLE.format(self._rank))

    def _store(self) -> Store | None:
        stores = self._watcher.stores
        with contextlib.suppress(Exception):
            stores.current()
        if store := stores.latest:
            self._rank, self._watcher.findings.seen[RANKS] = store.rank, store.size
        return None if store is None or has_lost_its_folder(store.source) else store

    def _exchange(self, store: Store, has_failed: bool, was_cut_short: bool) -> None:
        watcher, messages = self._watcher, {}
        watcher.tell(lambda each: messages.update({each.subject: each.message()}))
        post = {"data": watcher.findings.data, "messages": messages, "has_failed": has_failed}
        store.put("findings", post)
        store.put("ended", {"has_failed": has_failed, "was_cut_short": was_cut_short})

        # A launcher ends every rank when one exits with an error, so that one waits for the report.
        must_wait = has_failed and self._can_print
        if store.rank == 0:
            self._wait_for_the_others(store)
        elif wait_until(lambda: store.get("ended" if must_wait else "present", 0), _GRACE_SECONDS):
            return self._hand_over(store, must_wait)
        if store.count("reporters") == 1:
            self._collect(store)
        else:
            self._hand_over(store, must_wait)

    def _hand_over(self, store: Store, must_wait: bool) -> None:
        """Leave the report to another rank, unless that has missed this one or doesn't finish."""
        if store.count("reporters", 0):
            wait_until(lambda: store.get_all("collected"), _GRACE_SECONDS)
            if not any(store.rank in ranks for ranks in store.get_all("collected")):
                self._handed_over = set()  # it came too late
                return
        if not must_wait or wait_until(lambda: store.get_all("reported"), 2 * _GRACE_SECONDS):
            self._handed_over = self._news()

    def _wait_for_the_others(self, store: Store) -> None:
        def have_ended(ranks: range | list[int]) -> bool:
            return all(store.get("ended", rank) for rank in ranks)

        def has_any_failed() -> bool:
            return any(ending["has_failed"] for ending in store.get_all("ended"))

        # A rank that has never been present may be running without the check.
        checked = [rank for rank in range(store.size) if store.get("present", rank)]
        wait_until(lambda: have_ended(checked) or has_any_failed(), _SECONDS)
        wait_until(lambda: have_ended(range(store.size)), _GRACE_SECONDS)

    def _collect(self, store: Store) -> None:
        watcher, others = self._watcher, [r for r in range(store.size) if r != store.rank]
        posts = {rank: post for rank in others if (post := store.get("findings", rank))}
        store.put("collected", list(posts))
        for post in posts.values():
            watcher.findings.merge(post["data"])
        if silent := ", ".join(str(rank) for rank in others if rank not in posts):
            text = f"rank {silent} failed or had not ended, so its findings are missing here."
            watcher.findings.remark("silent", text)

        def compare(inspection: Inspection) -> None:
            inspection.finish()
            theirs = {r: post["messages"].get(inspection.subject) for r, post in posts.items()}
            inspection.compare({rank: each for rank, each in theirs.items() if each is not None})

        watcher.tell(compare)
        self._waiting = [rank for rank, post in posts.items() if post["has_failed"]]
        _wait_until_gone(store, [rank for rank in posts if rank not in self._waiting])


def _wait_until_gone(store: Store, ranks: list[int]) -> None:
    """Keep the store alive for them, since it may be this process that serves it."""
    wait_until(lambda: all(store.get("gone", rank) for rank in ranks), _GRACE_SECONDS)
