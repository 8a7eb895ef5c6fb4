"""The command line: runs the script and any ranks that it starts under a Watcher, and reports."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

from .store import Store, wait_until
from .watcher import Enough, Watcher

# Those of this process, and any that a fork has brought along.
_watchers: list[Watcher] = []


def main(arguments: list[str]) -> int:
    steps, program, rest = _parse(arguments)
    watcher, status, was_stopped = Watcher(steps), 0, False
    _watchers.append(watcher)
    with tempfile.TemporaryDirectory(prefix="ddpnorm-check-") as folder:
        options = [] if steps is None else ["--steps", str(steps)]
        wrap = functools.partial(functools.partial, _run_child, steps, folder)
        try:
            with watcher.watching(), _checked_too(wrap, program, options):
                _run(program, rest)
        except Enough:
            was_stopped = True
        except SystemExit as exit:
            status = _status_of(exit)
        except BaseException as error:
            _print_traceback(error)
            status = 1
        for file in sorted(Path(folder).glob("*.json")):
            _add_child(watcher, json.loads(file.read_text()))

    _conclude(watcher, status != 0, was_stopped, lambda: _print_report(watcher, status))
    if status and watcher.stores.latest is not None:
        # A process group with a collective that will never finish can't be destroyed.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status or int(bool(watcher.findings.entries))


def _parse(arguments: list[str]) -> tuple[int | None, list[str], list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m ddpnorm check",
        usage="%(prog)s [--steps N] (script | -m module) [its arguments ...]",
        description="Run a training script, and report faults in its normalization and gradients.",
        allow_abbrev=False,
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    if not given.command:
        parser.error("expected a script, or -m and a module")
    if given.steps is not None and given.steps < 1:
        parser.error(f"expected --steps to be positive, but got {given.steps}")
    name, *rest = given.command
    if not given.is_module and not os.path.exists(name):
        parser.error(f"can't find {name}")
    return given.steps, ["-m", name] if given.is_module else [name], rest


def _run(program: list[str], arguments: list[str]) -> None:
    sys.argv = [program[-1], *arguments]
    if len(program) == 2:
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        # As for `python script`, its folder takes the place of the current one.
        sys.path[: int(sys.path[:1] == [os.getcwd()])] = [str(Path(program[0]).resolve().parent)]
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def _status_of(exit: SystemExit) -> int:
    if exit.code is None or isinstance(exit.code, int):
        return exit.code or 0
    print(exit.code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)


def _print_report(watcher: Watcher, status: int) -> None:
    notes = {
        "the script failed, so only what ran before that was checked.": status != 0,
        "no module was called, so nothing was checked.": not watcher.has_seen_a_module,
        "compiled code is not checked. TORCHDYNAMO_DISABLE=1 runs it uncompiled.": (
            watcher.has_seen_compiled
        ),
    }
    report = watcher.findings.report(
        watcher.steps, [note for note, holds in notes.items() if holds]
    )
    print(f"\n{report}", flush=True)


def _run_child(
    steps: int | None, folder: str, target: Callable[..., Any], /, *args: Any, **named: Any
) -> None:
    """In a process that the script has started. It leaves its findings for the parent."""
    while _watchers:
        _watchers.pop().hooks.close()
    watcher, has_failed, was_stopped = Watcher(steps), True, False

    def leave_findings() -> None:
        seen = {"modules": watcher.has_seen_a_module, "compiled": watcher.has_seen_compiled}
        summary = {"findings": watcher.findings.entries, "steps": watcher.steps, **seen}
        draft = Path(folder, f"{os.getpid()}.draft")
        if draft.parent.exists():
            draft.write_text(json.dumps(summary))
            draft.rename(draft.with_suffix(".json"))

    try:
        with watcher.watching():
            target(*args, **named)
        has_failed = False
    except Enough:
        has_failed, was_stopped = False, True
    finally:
        _conclude(watcher, has_failed, was_stopped, leave_findings)


def _add_child(watcher: Watcher, summary: dict[str, Any]) -> None:
    watcher.findings.merge(summary["findings"])
    watcher.steps = max(watcher.steps, summary["steps"])
    watcher.has_seen_a_module |= summary["modules"]
    watcher.has_seen_compiled |= summary["compiled"]


# These start workers, which don't train.
_HELPERS = ("torch.utils.data", "torch._inductor", "multiprocessing", "concurrent")


@contextlib.contextmanager
def _checked_too(
    wrap: Callable[[Any], Any], program: list[str], options: list[str]
) -> Iterator[None]:
    """Carry the check into the ranks that the script starts.

    `wrap` is given each new process's target. `program` is the script, or -m and the module.
    """
    start, construct = BaseProcess.start, subprocess.Popen.__init__

    def start_checked(process: Any) -> None:
        target = getattr(process, "_target", None)
        if target is not None and not str(getattr(target, "__module__", "")).startswith(_HELPERS):
            process._target = wrap(target)
        start(process)

    def construct_checked(process: Any, args: Any, *rest: Any, **named: Any) -> None:
        """Add the check to a command with which Lightning runs the script for a further rank."""
        is_a_rank = "LOCAL_RANK" in (named.get("env") or {})
        again = [[sys.executable, *program], [sys.executable, os.path.abspath(program[0])]]
        if is_a_rank and isinstance(args, list) and args[: 1 + len(program)] in again:
            args = [sys.executable, "-m", "ddpnorm", "check", *options, *args[1:]]
        construct(process, args, *rest, **named)

    with (
        mock.patch.object(BaseProcess, "start", start_checked),
        mock.patch.object(subprocess.Popen, "__init__", construct_checked),
    ):
        yield


# How long a rank waits for the others to end. After a failure they may be stuck in a collective.
_SECONDS, _SECONDS_AFTER_FAILURE = 60, 3


def _conclude(
    watcher: Watcher, has_failed: bool, was_stopped: bool, report: Callable[[], None]
) -> None:
    """Merge the other ranks' findings into the watcher's, and call `report` on one rank."""
    store, is_due = watcher.stores.latest, True
    if store is None:
        return report()
    with contextlib.suppress(RuntimeError):  # the store may have gone with its rank
        store.put("ended", {"has_failed": has_failed, "was_cut_short": has_failed or was_stopped})
        wait_until(lambda: _have_all(store, "ended") or _has_any_failed(store), _SECONDS)
        wait_until(lambda: _have_all(store, "ended"), _SECONDS_AFTER_FAILURE)
        watcher.finish()
        is_late = store.count("reports", 0) > 0 and bool(watcher.findings.entries)
        store.put("findings", watcher.findings.entries)
        wait_until(lambda: _have_all(store, "findings"), _SECONDS_AFTER_FAILURE)
        for rank in range(store.size):
            watcher.findings.merge(store.get("findings", rank) or {})
        is_due = store.count("reports") == 1 or is_late
    if is_due:
        report()
    # A launcher ends every rank when one fails, and the first rank may hold the store.
    with contextlib.suppress(RuntimeError):
        store.put("done", True)
        wait_until(lambda: _have_all(store, "done"), _SECONDS_AFTER_FAILURE)
        store.count("gone")
        if store.rank == 0:
            wait_until(lambda: store.count("gone", 0) == store.size, 1)


def _have_all(store: Store, topic: str) -> bool:
    return all(store.get(topic, rank) is not None for rank in range(store.size))


def _has_any_failed(store: Store) -> bool:
    return any((store.get("ended", rank) or {}).get("has_failed") for rank in range(store.size))
