"""Says where something happened: the module's path in its model, and the user's line."""

from __future__ import annotations

import functools
import gc
import linecache
import os
import sys
import sysconfig
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from .._compat.ddp import all_modules

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Name(NamedTuple):
    path: str
    model: str
    structure: int  # equal for models with the same paths


class Names:
    """A module doesn't know its parent, so this looks for the largest model that holds it."""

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
        modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        models = [m for m in modules if "_modules" in vars(m) and not _is_wrapper(m)]
        named = set()
        for model in sorted(models, key=lambda model: -len(all_modules(model))):
            if id(model) not in named:
                paths = dict(_paths(model, "", set()))
                structure = zlib.crc32(repr(list(paths)).encode())
                for path, module in paths.items():
                    if id(module) not in named:
                        named.add(id(module))
                        self._known.setdefault(module, Name(path, type(model).__name__, structure))


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, _WRAPPERS) or type(module).__name__ == "OptimizedModule"


def _paths(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        if id(child) not in seen:
            yield from _paths(
                child, path if _is_wrapper(module) else f"{path}.{name}".lstrip("."), seen
            )


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> str | None:
    """The innermost running line that is in no installed package."""
    for frame in frames():
        if _is_users(file := frame.f_code.co_filename):
            shown = os.path.relpath(file) if file.startswith(os.getcwd()) else file
            return f"{shown}:{frame.f_lineno}: {linecache.getline(file, frame.f_lineno).strip()}"
    return None


@functools.cache
def _is_users(file: str) -> bool:
    libraries = [
        Path(__file__).parents[1],
        Path(torch.__file__).parent,
        Path(sysconfig.get_path("stdlib")),
    ]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return not (file[0] == "<" or is_installed or any(map(Path(file).is_relative_to, libraries)))
