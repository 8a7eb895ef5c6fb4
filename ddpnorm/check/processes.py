"""Carries the check into the processes that a script starts, and their findings back.

A fork inherits the hooks. A new interpreter finds `startup.py` on its PYTHONPATH. Each child keeps
its findings in a file, and keeps that current, since a pool's workers are killed without warning.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from .ending import Ending
from .report import Findings
from .store import Stores
from .watcher import Watcher


class Process:
    """The check in this process. Its `folder` is shared with all that descend from the script."""

    current: Process | None = None

    def __init__(self, folder: Path, most_steps: int | None, is_child: bool) -> None:
        self.folder, self.watcher = folder, Watcher(most_steps)
        self.ending = Ending(self.watcher, can_print=not is_child)
        self.before_exit: Callable[[int], int] = lambda status: status
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Process:
        if Process.current is not None:  # a checked script has started a check of its own
            Process.current.__exit__()
        Process.current, exit_now = self, os._exit
        self._hooks.enter_context(self.watcher.watching())
        self._hooks.enter_context(self.ending.before_the_group_goes())
        # A fork ends this way, and so do scripts that fear a hang at exit.
        self._hooks.enter_context(
            mock.patch("os._exit", lambda status: exit_now(self.before_exit(status)))
        )
        return self

    def __exit__(self, *_: object) -> None:
        Process.current, self.before_exit = None, lambda status: status
        self._hooks.close()

    def report_to_the_folder(self) -> None:
        findings, file = self.watcher.findings, self.folder / f"{uuid.uuid4().hex}.json"

        def save() -> None:
            # The script may have ended, or another thread may be adding a finding.
            with contextlib.suppress(OSError, RuntimeError):
                draft = file.with_suffix(f".{threading.get_ident()}")
                draft.write_text(json.dumps(findings.data))
                draft.replace(file)

        def conclude(status: int) -> int:
            self.before_exit = lambda status: status
            self.ending.conclude(has_failed=status != 0)
            if findings.seen or findings.remarks:
                save()
            self.ending.finish()
            return status

        findings.on_change, self.before_exit = save, conclude


@contextlib.contextmanager
def watching_children(most_steps: int | None) -> Iterator[Process]:
    """Watch this process, and all that descend from it."""
    # Not a TemporaryDirectory, which a fork would remove at its exit.
    folder, pid = Path(tempfile.mkdtemp(prefix="ddpnorm-check-")), os.getpid()
    shutil.copy(Path(__file__).with_name("startup.py"), folder / "sitecustomize.py")
    (folder / "steps").write_text(json.dumps(most_steps))
    path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), path]))
    try:
        with Process(folder, most_steps, is_child=False) as process:
            yield process
    finally:
        os.environ.pop("PYTHONPATH", None)
        os.environ.update({"PYTHONPATH": path} if path else {})
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)


def collect_from_children(folder: Path, findings: Findings) -> None:
    for file in sorted(folder.glob("*.json")):
        findings.merge(json.loads(file.read_text()))
    for file in folder.glob("unchecked"):
        findings.remark("child", f"a child process could not be checked: {file.read_text()}.")


def watch_this_child(folder: str) -> None:
    """Watch a new interpreter until it exits."""
    most_steps = json.loads(Path(folder, "steps").read_text())
    process = Process(Path(folder), most_steps, is_child=True).__enter__()
    process.report_to_the_folder()
    exit, status = sys.exit, 0  # an exit handler isn't told the status

    def note_and_exit(code: Any = None) -> None:
        nonlocal status
        status = int(bool(code))
        exit(code)

    sys.exit = note_and_exit  # type: ignore[assignment]
    atexit.register(lambda: process.before_exit(status or hasattr(sys, "last_value")))


def _start_over_in_a_fork() -> None:
    if (process := Process.current) is not None:
        process.watcher.start_over(Stores(is_forked=True))
        process.ending.start_over(can_print=False)
        process.report_to_the_folder()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over_in_a_fork)
