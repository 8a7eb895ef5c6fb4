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
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO
from unittest import mock

from .ending import Ending
from .report import Findings
from .store import Stores
from .watcher import Watcher


class Process:
    """The check in this process. Its `folder` is shared with all that descend from the script.

    The script's own process writes the report to `output`. A child has none.
    """

    current: Process | None = None

    def __init__(self, folder: Path, most_steps: int | None, output: TextIO | None) -> None:
        self.watcher = Watcher(most_steps)
        self._folder, self._output = folder, output
        self._ending = Ending(self.watcher, can_print=output is not None)
        self._has_ended = False
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Process:
        if Process.current is not None:  # a checked script has started a check of its own
            Process.current.__exit__()
        Process.current, exit_now = self, os._exit
        self._hooks.enter_context(self.watcher.watching())
        self._hooks.enter_context(self._ending.before_the_group_goes())
        # A fork ends this way, and so do scripts that fear a hang at exit.
        self._hooks.enter_context(mock.patch("os._exit", lambda status: exit_now(self.end(status))))
        return self

    def __exit__(self, *_: object) -> None:
        Process.current, self._has_ended = None, True
        self._hooks.close()

    def start_over_as_child(self, is_forked: bool) -> None:
        self.watcher.start_over(Stores(is_forked))
        self._ending.start_over(can_print=False)
        self._output, self._has_ended = None, False
        self._file = self._folder / f"{uuid.uuid4().hex}.json"
        self.watcher.findings.on_change = self._save

    def end(self, status: int) -> int:
        """Report or save the findings, once. Given the script's exit status, return the check's."""
        if self._has_ended:
            return status
        self._has_ended = True
        if self._output is not None:
            return self._report(self._output, status)
        self._ending.conclude(has_failed=status != 0)
        if self.watcher.findings.seen or self.watcher.findings.remarks:
            self._save()
        self._ending.finish()
        return status

    def _save(self) -> None:
        # The script may have ended, or another thread may be adding a finding.
        with contextlib.suppress(OSError, RuntimeError):
            draft = self._file.with_suffix(f".{threading.get_ident()}")
            draft.write_text(json.dumps(self.watcher.findings.data))
            draft.replace(self._file)

    def _report(self, output: TextIO, status: int) -> int:
        findings = self.watcher.findings
        _collect_from_children(self._folder, findings)
        is_due = self._ending.conclude(has_failed=status != 0)
        _collect_from_children(self._folder, findings)  # ranks among them have ended
        shutil.rmtree(self._folder, ignore_errors=True)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if is_due:
            with contextlib.suppress(OSError):
                output.write(f"\n{findings.report()}\n")
                output.flush()
        self._ending.finish()
        is_faulty = bool(findings.problems) or self._ending.has_any_failed
        return status or int(is_due and is_faulty)


@contextlib.contextmanager
def watching_children(most_steps: int | None, output: TextIO) -> Iterator[Process]:
    """Watch this process, and all that descend from it."""
    # Not a TemporaryDirectory, which a fork would remove at its exit.
    folder, pid = Path(tempfile.mkdtemp(prefix="ddpnorm-check-")), os.getpid()
    shutil.copy(Path(__file__).with_name("startup.py"), folder / "sitecustomize.py")
    (folder / "steps").write_text(json.dumps(most_steps))
    path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), path]))
    try:
        with Process(folder, most_steps, output) as process:
            yield process
    finally:
        os.environ.pop("PYTHONPATH", None)
        os.environ.update({"PYTHONPATH": path} if path else {})
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)


def _collect_from_children(folder: Path, findings: Findings) -> None:
    for file in sorted(folder.glob("*.json")):
        findings.merge(json.loads(file.read_text()))
    for file in folder.glob("unchecked"):
        findings.remark("child", f"a child process could not be checked: {file.read_text()}.")


def watch_this_child(folder: str) -> None:
    """Watch a new interpreter until it exits."""
    most_steps = json.loads(Path(folder, "steps").read_text())
    process = Process(Path(folder), most_steps, None).__enter__()
    process.start_over_as_child(is_forked=False)
    exit, status = sys.exit, 0  # an exit handler isn't told the status

    def note_and_exit(code: Any = None) -> None:
        nonlocal status
        status = int(bool(code))
        exit(code)

    sys.exit = note_and_exit  # type: ignore[assignment]
    atexit.register(lambda: process.end(status or hasattr(sys, "last_value")))


def _start_over_in_a_fork() -> None:
    if Process.current is not None:
        Process.current.start_over_as_child(is_forked=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over_in_a_fork)
