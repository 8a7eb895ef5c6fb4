"""The command line: runs a script as Python would, under a Watcher, and reports."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import importlib.util
import os
import pkgutil
import shutil
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from .processes import collect_from_children, watching_children


def main(arguments: list[str]) -> int:
    # The script may replace or close standard output.
    output = open(os.dup(1), "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    return check(arguments, output, _wind_down, os._exit)


def check(
    arguments: list[str],
    output: TextIO,
    wind_down: Callable[[], None],
    exit_now: Callable[[int], object],
) -> int:
    """Run the script, write the report, and return the exit status."""
    steps, program, rest = _parse(arguments)
    with watching_children(steps) as process:
        watcher, ending = process.watcher, process.ending

        def report(status: int) -> int:
            process.before_exit = lambda status: status
            collect_from_children(process.folder, watcher.findings)
            is_due = ending.conclude(has_failed=status != 0)
            collect_from_children(process.folder, watcher.findings)  # ranks among them have ended
            shutil.rmtree(process.folder, ignore_errors=True)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if is_due:
                with contextlib.suppress(OSError):
                    output.write(f"\n{watcher.findings.report()}\n")
                    output.flush()
            ending.finish()
            is_faulty = bool(watcher.findings.problems) or ending.has_any_failed
            return status or int(is_due and is_faulty)

        process.before_exit = report
        status = _run(program, rest)
        # After a failure or a stop, the script's threads may never end.
        if not (status or watcher.has_had_enough):
            wind_down()
        has_failed, status = status != 0, process.before_exit(status)
    if has_failed and watcher.stores.latest is not None:
        exit_now(status)  # a group with a collective that will never finish can't be destroyed
    return status


def _wind_down() -> None:
    """Do now what Python does at exit, since threads and exit handlers are part of the script."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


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


def _run(program: list[str], arguments: list[str]) -> int:
    """Return the script's exit status. Unlike runpy, leave it as `__main__` for its threads."""
    sys.argv = [program[-1], *arguments]
    script = sys.modules["__main__"] = ModuleType("__main__")
    try:
        spec = _find_module(program[1]) if len(program) == 2 else _find_script(program[0])
        loader: Any = spec.loader
        vars(script).update(__file__=spec.origin, __loader__=loader, __builtins__=builtins)
        if len(program) == 2:
            script.__spec__, script.__package__, sys.argv[0] = spec, spec.parent, str(spec.origin)
        exec(loader.get_code(spec.name), vars(script))
    except SystemExit as exit:
        return _status_of(exit)
    except BaseException as error:
        trace = error.__traceback__ and error.__traceback__.tb_next
        with contextlib.suppress(Exception):
            sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 1
    return 0


def _find_module(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise SystemExit(f"No module named {name}")
    return spec if spec.submodule_search_locations is None else _find_module(f"{name}.__main__")


class _UncachedLoader(SourceFileLoader):
    def get_code(self, name: str | None) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


def _find_script(name: str) -> ModuleSpec:
    path = os.path.abspath(name)
    archive = pkgutil.get_importer(path)  # a folder or a zip file has one
    # As for `python script`, its folder takes the place of the current one.
    folder = path if archive else str(Path(path).resolve().parent)
    sys.path[: int(sys.path[:1] == [os.getcwd()])] = [folder]
    if archive is None:
        return ModuleSpec("__main__", _UncachedLoader("__main__", path), origin=path)
    if (spec := archive.find_spec("__main__")) is None:
        raise SystemExit(f"can't find __main__.py in {name}")
    return spec


def _status_of(exit: SystemExit) -> int:
    if exit.code is None or isinstance(exit.code, int):
        return exit.code or 0
    with contextlib.suppress(Exception):
        sys.stderr.write(f"{exit.code}\n")
    return 1
