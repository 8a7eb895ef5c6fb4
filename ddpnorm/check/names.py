"""Says where something happened: in which module, at which line, and under which trainer."""

from __future__ import annotations

import functools
import gc
import linecache
import os
import sysconfig
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from .._compat.autograd import frames
from .._compat.module import all_modules, children_of, is_wrapper

# A checkout of one of these is no more the user's code than an installed copy is.
_FRAMEWORKS = {
    *("accelerate", "deepspeed", "lightning", "lightning_fabric", "mmengine"),
    *("pytorch_lightning", "transformers", "ultralytics"),
}


class Name(NamedTuple):
    path: str
    model: str
    structure: int  # equal for models with the same paths


class Names:
    """Names each module by its path in the largest model that holds it."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[nn.Module, Name] = weakref.WeakKeyDictionary()

    def of(self, module: nn.Module) -> Name:
        if module not in self._known:
            self._survey()
        return self._known.setdefault(module, Name("", type(module).__name__, 0))

    def describe(self, module: nn.Module) -> str:
        path, model, _ = self.of(module)
        return f"{path} ({type(module).__name__}) in {model}" if path else model

    def _survey(self) -> None:
        """Name every module that is alive, since a module doesn't know its parent."""
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        models = [m for m in modules if "_modules" in vars(m) and not is_wrapper(m)]
        named = set()
        for model in sorted(models, key=lambda model: -len(all_modules(model))):
            if id(model) not in named:
                paths = dict(_paths(model, "", set()))
                structure = zlib.crc32(repr(list(paths)).encode())
                for path, module in paths.items():
                    if id(module) not in named and type(module).__hash__ is not None:
                        named.add(id(module))
                        self._known.setdefault(module, Name(path, type(model).__name__, structure))


def _paths(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    for name, child in children_of(module).items():
        if child is not None and id(child) not in seen:
            inner = path if is_wrapper(module) else f"{path}.{name}".lstrip(".")
            yield from _paths(child, inner, seen)


def outermost_running(modules: Iterable[str]) -> str | None:
    """Return which of these Python modules or packages is furthest out on the stack."""
    running = [str(frame.f_globals.get("__name__")) for frame in frames()]
    return next((m for name in running[::-1] for m in modules if name.startswith(m)), None)


def is_running(*functions: str) -> bool:
    """Return whether a function with one of these names is on the stack."""
    return any(frame.f_code.co_name in functions for frame in frames())


def is_rehearsal() -> bool:
    """Return whether outputs are being discarded, by `recalibrate` or Lightning's sanity check."""
    return is_running("recalibrate", "_run_sanity_check")


def users_line() -> str | None:
    """Return the innermost running line that is in no library."""
    for frame in frames():
        if _is_users(file := frame.f_code.co_filename, str(frame.f_globals.get("__name__"))):
            shown = os.path.relpath(file) if file.startswith(os.getcwd()) else file
            return f"{shown}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}"
    return None


@functools.cache
def _is_users(file: str, module: str) -> bool:
    path, package = Path(file), module.partition(".")[0]
    stdlib = Path(sysconfig.get_path("stdlib"))
    libraries = [Path(__file__).parents[1], Path(torch.__file__).parent]
    if file.startswith("<") or package in _FRAMEWORKS or any(map(path.is_relative_to, libraries)):
        return False
    if module in ("__main__", "__mp_main__"):
        return True
    if path.is_relative_to(stdlib) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        return False
    # Wherever pip puts a package, it leaves a record next to it.
    homes = [folder.parent for folder in path.parents if folder.name == package]
    return not any(any(home.glob("*.dist-info")) for home in homes)
