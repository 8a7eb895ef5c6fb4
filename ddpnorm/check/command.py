"""The command line: runs the script under a Watcher, and reports."""

from __future__ import annotations

import argparse
import functools
import json
import os
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import children
from .outcome import conclude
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
            with watcher.watching(), children.checked_too(wrap, program, options):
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

    conclude(watcher, status != 0, was_stopped, lambda: _print_report(watcher, status))
    if status and watcher.links.latest is not None:
        # A process group with a collective that will never finish can't be destroyed.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status or int(bool(watcher.findings.entries))


def _parse(arguments: list[str]) -> tuple[int | None, list[str], list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m ddpnorm check",
        usage="%(prog)s [--steps N] (script | -m module) [its arguments ...]",
        description="Run a training script, and report faults in its normalisation and gradients.",
        allow_abbrev=False,
    )
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimiser steps")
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
        conclude(watcher, has_failed, was_stopped, leave_findings)


def _add_child(watcher: Watcher, summary: dict[str, Any]) -> None:
    watcher.findings.merge(summary["findings"])
    watcher.steps = max(watcher.steps, summary["steps"])
    watcher.has_seen_a_module |= summary["modules"]
    watcher.has_seen_compiled |= summary["compiled"]
