"""The command line: runs a script as Python would, under a Watcher, and reports."""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import importlib.util
import os
import pkgutil
import sys
import threading
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from .processes import watching_children


def main(arguments: list[str]) -> int:
    # The script may replace or close standard output.
    output = open(os.dup(1), "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
    return check(arguments, output)


def check(arguments: list[str], output: TextIO) -> int:
    """Run the script, write the report, and return the exit status."""
    given = _parse(arguments)
    with watching_children(given.steps, output) as process:
        scripts_status = _run(given.command, given.is_module)
        # After a failure or a stop, the script's threads may never end.
        if not (scripts_status or process.watcher.has_had_enough):
            _wind_down()
        status = process.end(scripts_status)
    if scripts_status and process.watcher.stores.latest is not None:
        os._exit(status)  # a group with a collective that will never finish can't be destroyed
    return status


def _wind_down() -> None:
    """Do now what Python does at exit, since threads and exit handlers are part of the script."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def _parse(arguments: list[str]) -> argparse.Namespace:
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
    if not given.is_module and not os.path.exists(given.command[0]):
        parser.error(f"can't find {given.command[0]}")
    return given


def _run(command: list[str], is_module: bool) -> int:
    """Return the script's exit status. Unlike runpy, leave it as `__main__` for its threads."""
    sys.argv = list(command)
    script = sys.modules["__main__"] = ModuleType("__main__")
    try:
        spec = _find_module(command[0]) if is_module else _find_script(command[0])
        loader: Any = spec.loader
        vars(script).update(__file__=spec.origin, __loader__=loader, __builtins__=builtins)
        if is_module:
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
    if sys.path[:1] == [os.getcwd()]:
        del sys.path[0]
    sys.path.insert(0, folder)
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
